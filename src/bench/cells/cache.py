"""The folder in which `cache=` keeps what was learned of some files, and their decoded rows.

    DIR/loaderbench-UID/FILES/STATE/

FILES stands for the files' addresses, and STATE for their sizes and times. So nothing is found once any has changed.
"""

import os
import pickle
import shutil
import stat
import uuid
import zlib
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar, cast

from bench.cells.errors import InputError, one_line
from bench.cells.listing import digest, version_of
from bench.cells.remote import for_each, is_remote

Fact = TypeVar("Fact")

_FORMAT = 1  # Raise it when a class that is remembered changes, or the form of packed rows does.
_CHECKSUM_BYTES = 4


@dataclass(frozen=True)
class Cache:
    """Without a `folder`, it remembers nothing."""

    folder: Path | None = None

    def remembered(self, name: object, learn: Callable[[], Fact]) -> Fact:
        """What `learn` returns, or returned to an earlier job. It must hold no URL's path, which has credentials."""
        if self.folder is None:
            return learn()
        note = self.folder / f"{digest(name)}.note"
        with suppress(Exception):  # It is not there, or a job with other versions of NumPy or pandas wrote it.
            content = note.read_bytes()
            pickled = memoryview(content)[_CHECKSUM_BYTES:]
            if _checksum(pickled) == content[:_CHECKSUM_BYTES]:
                return cast("Fact", pickle.loads(pickled))
        fact = learn()
        written, pickled = note.with_suffix(f".{uuid.uuid4().hex}"), memoryview(pickle.dumps(fact))
        with suppress(OSError):  # A full disk must not stop the job.
            try:
                written.write_bytes(_checksum(pickled) + pickled)
                written.replace(note)
            finally:
                written.unlink(missing_ok=True)
        return fact


def open_cache(root: str | os.PathLike[str] | None, files: Sequence[Path]) -> Cache:
    """The cache of these files as they are now. That of any earlier state of them is removed."""
    if root is None:
        return Cache()
    root = cache_root(root)
    if inside := next((file for file in files if not is_remote(file) and root.is_relative_to(file)), None):
        raise InputError(f"cache={root} lies in {inside}, which is only ever read. Choose another folder.")
    versions = for_each(version_of, files)
    if None in versions:
        raise InputError(
            f"The server of {files[versions.index(None)]} does not tell when it changes, so it cannot be cached. "
            "Download it, or leave out cache."
        )
    folder = _own_folder(root) / digest(files) / digest(_FORMAT, versions)
    for earlier in set(folder.parent.glob("*")) - {folder}:
        shutil.rmtree(earlier, ignore_errors=True)
    with suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
    return Cache(folder)


def cache_root(given: str | os.PathLike[str]) -> Path:
    if isinstance(given, str | os.PathLike) and str(given) and not is_remote(given):
        with suppress(RuntimeError, ValueError):  # As for "~cache", which is the home of a user of that name.
            return Path(given).expanduser().resolve()
    raise InputError(f"cache= should be a folder on a disk, not {given!r}.")


def _own_folder(root: Path) -> Path:
    """Notes are pickles, which can run code. So nobody else may be able to write there."""
    folder = root / f"loaderbench-{os.geteuid()}"
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"Cannot write to cache={root} ({one_line(error)}). Choose another folder.") from None
    found = folder.lstat()
    if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.geteuid() or found.st_mode & 0o077:
        raise InputError(f"{folder} is open to other users. Remove it, or choose another folder as cache.")
    return folder


def _checksum(content: memoryview) -> bytes:
    return zlib.crc32(content).to_bytes(_CHECKSUM_BYTES)
