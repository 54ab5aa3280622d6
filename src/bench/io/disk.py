"""Small facts and acts on files, which several layers need."""

import hashlib
import json
import os
import uuid
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from bench.io.remote import is_remote, listing

# A wheel has conf/ inside the package, and a checkout has it at the top.
_PACKAGE = Path(__file__).parents[1]
CONF = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parents[1] / "conf"


def files_under(paths: Iterable[Path]) -> Iterator[Path]:
    """Each path that is a file, and every file below each that is a folder."""
    for path in paths:
        if path.is_file():
            yield path
        for folder, _, names in os.walk(path, followlinks=True):
            yield from (Path(folder, name) for name in names)


def size_on_disk(paths: Iterable[Path]) -> int:
    return sum(size for path in paths for _, size, _ in _inventory(path))


def stamp(paths: Sequence[Path]) -> str:
    """Changes when any file at or below these does."""
    return digest(paths, sorted(file for path in paths for file in _inventory(path)))


def _inventory(path: Path) -> list[tuple[str, int, object]]:
    if is_remote(path):
        times = ("ETag", "etag", "LastModified", "mtime", "updated")
        return [(name, facts["size"], str([facts.get(key) for key in times])) for name, facts in listing(path).items()]
    return [(str(file), (stat := file.stat()).st_size, stat.st_mtime_ns) for file in files_under([path])]


def flush(folder: Path) -> None:
    """Write-back belongs to the time of writing, and must not run on under a later measurement."""
    for path in files_under([folder]):
        with path.open("rb") as file:
            os.fsync(file.fileno())


def write_atomically(path: Path, text: str) -> None:
    """Readers see the old file or the new one, even if this process or its machine dies."""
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
    return hashlib.sha256(json.dumps(facts, sort_keys=True, default=str).encode()).hexdigest()[:16]


def human_size(n_bytes: float) -> str:
    return f"{n_bytes / 1e9:,.1f} GB" if n_bytes >= 1e9 else f"{n_bytes / 1e6:,.{0 if n_bytes >= 1e7 else 1}f} MB"
