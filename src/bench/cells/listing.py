"""The sizes and fingerprints of files, which may be remote."""

import hashlib
import json
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from bench.cells.remote import is_remote, is_web, listing

DIGEST_LENGTH = 16
_REMOTE_VERSION_KEYS = ("ETag", "etag", "LastModified", "mtime", "updated")  # Each file system has some of these.
_WEB_VERSION_KEYS = ("ETag", "Last-Modified")


def files_under(paths: Iterable[Path]) -> Iterator[Path]:
    """Each path that is a file, and every file below each that is a folder."""
    for path in paths:
        if path.is_file():
            yield path
        for folder, _, names in os.walk(path, followlinks=True):
            yield from (Path(folder, name) for name in names)


def size_on_disk(paths: Iterable[Path]) -> int:
    """The bytes in all files at or below these paths, which may be remote."""
    return sum(size for path in paths for _, size, _ in _inventory(path))


def file_sizes(folder: Path) -> dict[str, int] | None:
    """The size of every file below a local or remote folder, by its path within it. None if some cannot be listed."""
    if is_web(folder):
        return None
    if is_remote(folder):
        sizes = {name: facts["size"] for name, facts in listing(folder).items()}
    else:
        errors: list[OSError] = []
        walk = os.walk(folder, onerror=errors.append, followlinks=True)
        files = [Path(parent, name) for parent, _, names in walk for name in names]
        if errors:
            return None
        sizes = {str(file.relative_to(folder)): file.stat().st_size for file in files}
    return sizes


def stamp(paths: Sequence[Path]) -> str:
    """A digest that changes when any file at or below these paths changes in name, size or modification time."""
    return digest(paths, sorted(file for path in paths for file in _inventory(path)))


def _inventory(path: Path) -> list[tuple[str, int, object]]:
    """The name, size and version of each file at or below a path."""
    files: list[tuple[str, int, object]] = []
    if is_remote(path):
        for name, facts in listing(path).items():
            version = str([facts.get(key) for key in (_WEB_VERSION_KEYS if is_web(path) else _REMOTE_VERSION_KEYS)])
            files.append((name, facts["size"], version))
    else:
        for file in files_under([path]):
            stat = file.stat()
            files.append((str(file), stat.st_size, stat.st_mtime_ns))
    return files


def digest(*facts: object) -> str:
    """A short hash of the arguments, which is the same in every process."""
    return hashlib.sha256(json.dumps(facts, sort_keys=True, default=str).encode()).hexdigest()[:DIGEST_LENGTH]
