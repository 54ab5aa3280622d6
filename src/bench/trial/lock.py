"""One measurement at a time on a host, or in a scheduler's allocation."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from bench.cells.errors import InputError
from bench.system.console import say
from bench.system.interrupts import let_ctrl_c_interrupt


def lock_folder() -> Path:
    folder = Path(os.environ.get("BENCH_LOCK_DIR", "/tmp"))
    if not folder.is_dir():  # It is not created, since a folder that is not shared would lock nobody out.
        raise InputError(f"BENCH_LOCK_DIR={folder} is not a folder. Create it, or unset the variable.")
    return folder


@contextmanager
def measuring_alone() -> Iterator[None]:
    job = os.environ.get("SLURM_JOB_ID")
    path = lock_folder() / (f"loaderbench-{job}.lock" if job else "loaderbench.lock")
    with ExitStack() as stack:
        try:
            file = stack.enter_context(_opened(path))
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                say("(waiting for another measurement on this host) ", end="")
                let_ctrl_c_interrupt()
                fcntl.flock(file, fcntl.LOCK_EX)
        except OSError as error:
            raise InputError(
                f"Cannot lock {path}: {error.strerror}. Remove it, or set BENCH_LOCK_DIR to another folder."
            ) from None
        yield


def _opened(path: Path) -> BinaryIO:
    """For writing, as a lock on NFS needs. filelock would ask to create it, which Linux refuses for another user's."""
    with suppress(FileExistsError):
        path.touch(exist_ok=False)
        path.chmod(0o666)
    return path.open("r+b")
