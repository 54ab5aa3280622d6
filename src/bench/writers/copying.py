"""Copy files and folders between disks and buckets."""

import os
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path

from bench.cells.errors import InputError
from bench.cells.remote import is_folder, is_remote, is_web, listing

_COPY_BUFFER_BYTES = 2**24


def check_copyable(originals: Sequence[Path]) -> None:
    if folder := next((path for path in originals if is_web(path) and is_folder(path)), None):
        raise InputError(
            f"{folder} cannot be copied, since a web server need not list its chunks. "
            "Use dataset.stream=true, without hardware.stage_dir or store_url."
        )


def copy_all(originals: Sequence[Path], folder: Path) -> Iterator[Path]:
    """Copy files and folders, from anywhere to anywhere, and yield each copy when it is whole."""
    check_copyable(originals)
    for index, original in enumerate(originals):
        duplicate = folder / f"{index}-{original.name}"
        for name in _file_names(original) or [""]:
            source = original / name if name else original
            target = duplicate / name if name else duplicate
            if not is_remote(target):
                target.parent.mkdir(parents=True, exist_ok=True)
            with source.open("rb") as reader, target.open("wb") as writer:
                shutil.copyfileobj(reader, writer, _COPY_BUFFER_BYTES)
        yield duplicate


def _file_names(folder: Path) -> list[str]:
    """The relative paths of the files below a local or remote folder."""
    if is_remote(folder):
        return [name for name, facts in listing(folder).items() if facts["type"] == "file"]
    return [os.path.relpath(Path(parent, name), folder) for parent, _, names in os.walk(folder) for name in names]
