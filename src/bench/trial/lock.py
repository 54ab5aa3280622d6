"""One measurement at a time on a host, or in a scheduler's allocation."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from bench.console import say


@contextmanager
def measuring_alone() -> Iterator[None]:
    """filelock will not do here: it opens for writing, which Linux refuses for another user's file in /tmp."""
    job = os.environ.get("SLURM_JOB_ID")
    path = Path(os.environ.get("BENCH_LOCK_DIR", "/tmp"), f"loaderbench-{job}.lock" if job else "loaderbench.lock")
    with suppress(FileExistsError):
        path.touch(exist_ok=False)
        path.chmod(0o444)
    with path.open("rb") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            say("(waiting for another measurement on this host) ", end="")
            fcntl.flock(file, fcntl.LOCK_EX)
        yield
