"""The fork server: it has imported the libraries and done nothing else, so it starts a fresh process in 40 ms."""

import multiprocessing
import multiprocessing.forkserver
import os
from collections.abc import Iterable

CONTEXT = multiprocessing.get_context("forkserver")
_ALWAYS = ("bench.trial.child", "bench.io.anndata.frames")


def start(modules: Iterable[str] = ()) -> None:
    """Start it in the background, unless it is running."""
    CONTEXT.set_forkserver_preload(["bench.trial.preload"])
    os.environ["BENCH_PRELOAD"] = ",".join(dict.fromkeys([*_ALWAYS, *modules]))
    # It and the resource tracker keep the stdout and stderr that they start with, and libraries chat on both.
    saved = {fd: os.dup(fd) for fd in (1, 2)}
    try:
        with open(os.devnull, "w") as nowhere:  # noqa: PTH123
            for fd in saved:
                os.dup2(nowhere.fileno(), fd)
        multiprocessing.forkserver.ensure_running()
    finally:
        del os.environ["BENCH_PRELOAD"]
        for fd, original in saved.items():
            os.dup2(original, fd)
            os.close(original)
