"""Room on a disk, and safely writing files."""

import os
import shutil
import uuid
from pathlib import Path

from bench.cells.listing import files_under

# A wheel has conf/ inside the package, and a checkout has it at the top.
_PACKAGE = Path(__file__).parents[1]
CONF = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parents[1] / "conf"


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


def human_size(n_bytes: float) -> str:
    """A size as text, such as "4.9 MB", "560 MB" or "2.2 GB"."""
    if n_bytes >= 1e9:
        return f"{n_bytes / 1e9:,.1f} GB"
    if n_bytes >= 1e7:
        return f"{n_bytes / 1e6:,.0f} MB"
    return f"{n_bytes / 1e6:,.1f} MB"
