"""The fork server: it has imported the libraries and done nothing else, so it starts a fresh process in 40 ms."""

import functools
import multiprocessing
import multiprocessing.forkserver
import os
from collections.abc import Iterable
from dataclasses import dataclass
from multiprocessing.connection import Connection

CONTEXT = multiprocessing.get_context("forkserver")
_ALWAYS = ("bench.trial.child", "bench.libraries.anndata.frames")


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


@dataclass(frozen=True)
class Cuda:
    """The names of the GPUs that work, or why none does."""

    gpus: tuple[str, ...]
    problem: str = ""


@functools.cache
def probe_cuda() -> Cuda:
    """Asked in a child, since a process that has touched CUDA holds GPU memory until it ends."""
    start()
    ours, theirs = CONTEXT.Pipe(duplex=False)
    process = CONTEXT.Process(target=_probe, args=(theirs,))
    process.start()
    theirs.close()
    try:
        return ours.recv() if ours.poll(300) else Cuda((), "CUDA did not start within 5 minutes")
    except EOFError:
        return Cuda((), "torch crashed while it looked for a GPU")
    finally:
        process.kill()
        process.join()


def _probe(answer: Connection) -> None:
    try:
        import torch

        if not torch.backends.cuda.is_built():  # type: ignore[no-untyped-call]
            raise RuntimeError(f"torch {torch.__version__} was built without CUDA")
        torch.ones(1, device="cuda").add(1).item()  # A GPU that is too old for this torch fails only on a kernel.
        answer.send(Cuda(tuple(torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count()))))
    except Exception as error:
        answer.send(Cuda((), str(error).strip().split("\n")[0].split(". ")[0].rstrip(".")))
