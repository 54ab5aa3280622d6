"""The sizes and fingerprints of files, which may be remote."""

import hashlib
import json
import os
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import accumulate
from pathlib import Path
from typing import Any, cast

from bench.cells.remote import file_system, is_folder, is_remote, is_web, listing, reaching

DIGEST_LENGTH = 16
_PIECES, _PIECE_BYTES = 256, 4096
_LITTER = (".DS_Store", "._", "Thumbs.db")  # What a desktop adds to a folder that it copies.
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


def quick_stamp(path: Path) -> object:
    """Quicker than `stamp`. It misses a change deep inside a folder, and is None for a remote one or a missing file."""
    if not is_remote(path):
        with suppress(FileNotFoundError):
            stat = path.stat()
            return stat.st_ino, stat.st_size, stat.st_mtime_ns
        return None
    with reaching(path):
        if is_folder(path):
            return None
        file_system(path).invalidate_cache()
        facts = file_system(path).info(cast("Any", path).path)
    return facts["size"], str(remote_version(path, facts))


def version_of(path: Path) -> str | None:
    """As `stamp`, and it also notices a new file that was given the old one's time. None if a change may not show."""
    if not is_remote(path):
        stats = {str(file): file.stat() for file in files_under([path])}
        return digest({name: (own.st_size, own.st_mtime_ns, own.st_ctime_ns) for name, own in stats.items()})
    files = {name: (facts["size"], remote_version(path, facts)) for name, facts in listing(path).items()}
    is_known = all(any(version) for _, version in files.values()) and not (is_web(path) and is_folder(path))
    return digest(files) if is_known else None


def remote_version(url: Path, facts: Mapping[str, Any]) -> list[Any]:
    """Those of fsspec's facts on a file that change with its content. Any may be None."""
    return [facts.get(key) for key in (_WEB_VERSION_KEYS if is_web(url) else _REMOTE_VERSION_KEYS)]


def content_digest(paths: Sequence[Path], *facts: object) -> str | None:
    """A digest of `facts`, and of the files' sizes and a sample of their bytes. A copy has the same, under any name.

    Remote files have none: they have one address for everybody, so their `stamp` serves.
    """
    if any(map(is_remote, paths)):
        return None
    files = [file for path in paths for file in sorted(files_under([path])) if not file.name.startswith(_LITTER)]
    sizes = [file.stat().st_size for file in files]
    ends, sampled = list(accumulate(sizes)), hashlib.sha256()
    for offset in range(0, sum(sizes), max(_PIECE_BYTES, sum(sizes) // _PIECES)):
        index = bisect_right(ends, offset)
        with files[index].open("rb", buffering=0) as file:
            file.seek(offset - ends[index] + sizes[index])
            sampled.update(file.read(_PIECE_BYTES))
    return digest(sizes, sampled.hexdigest(), facts)


def _inventory(path: Path) -> list[tuple[str, int, object]]:
    """The name, size and version of each file at or below a path."""
    files: list[tuple[str, int, object]] = []
    if is_remote(path):
        for name, facts in listing(path).items():
            files.append((name, facts["size"], str(remote_version(path, facts))))
    else:
        for file in files_under([path]):
            stat = file.stat()
            files.append((str(file), stat.st_size, stat.st_mtime_ns))
    return files


def digest(*facts: object) -> str:
    """A short hash of the arguments, which is the same in every process."""
    return hashlib.sha256(json.dumps(facts, sort_keys=True, default=str).encode()).hexdigest()[:DIGEST_LENGTH]
