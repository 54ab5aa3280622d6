"""Listing, sizing, fingerprinting and safely writing files."""

import hashlib
import json
import os
import shutil
import uuid
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from bench.io.remote import is_remote, is_web, listing

# A wheel has conf/ inside the package, and a checkout has it at the top.
_PACKAGE = Path(__file__).parents[1]
CONF = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parents[1] / "conf"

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


def free_bytes(path: Path) -> int:
    """The free space on a path's disk. The path need not exist yet."""
    existing = next(folder for folder in (path, *path.parents) if os.access(folder, os.F_OK))
    return shutil.disk_usage(existing).free


def flush(folder: Path) -> None:
    """Wait until a folder's files are on disk.

    Write-back belongs to the time of writing, and must not run on under a later measurement.
    """
    for path in files_under([folder]):
        with path.open("rb") as file:
            os.fsync(file.fileno())


def write_atomically(path: Path, text: str) -> None:
    """Replace a file so that readers see the old text or the new, even if this process or its machine dies."""
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex}")
    try:
        with draft.open("w", encoding="utf-8") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def digest(*facts: object) -> str:
    """A short hash of the arguments, which is the same in every process."""
    return hashlib.sha256(json.dumps(facts, sort_keys=True, default=str).encode()).hexdigest()[:DIGEST_LENGTH]


def human_size(n_bytes: float) -> str:
    """A size as text, such as "4.9 MB", "560 MB" or "2.2 GB"."""
    if n_bytes >= 1e9:
        return f"{n_bytes / 1e9:,.1f} GB"
    if n_bytes >= 1e7:
        return f"{n_bytes / 1e6:,.0f} MB"
    return f"{n_bytes / 1e6:,.1f} MB"
