"""Questions about the GPUs. Each is asked in a child, since a process that has touched CUDA holds GPU memory."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.connection import Connection

from bench.system.console import warn
from bench.trial.server import CONTEXT, SERVER, ServerDied, last_error

_MOST_SECONDS = 300


@dataclass(frozen=True)
class Cuda:
    """The names of the GPUs that work, or why none does."""

    gpus: tuple[str, ...]
    problem: str = ""


class _NoAnswer(Exception):
    """The message is the reason, without a full stop."""


def probe_cuda() -> Cuda:
    return _probe_cuda(frozenset(SERVER.variables.items()))


@functools.cache
def _probe_cuda(server_variables: object) -> Cuda:
    """Asked once for each environment, since `hydra.job.env_set` may hide GPUs."""
    try:
        return Cuda(_ask(_gpu_names))
    except _NoAnswer as problem:
        return Cuda((), str(problem))


@functools.cache
def bus_bytes_per_sec(device: str) -> float | None:
    """The speed of copying from pinned memory to this GPU, or None with a warning if it cannot be measured."""
    try:
        return _ask(functools.partial(_measure_bus, device))
    except _NoAnswer as problem:
        warn(f"The bus to {device} could not be measured: {problem}.")
        return None


def _gpu_names() -> tuple[str, ...]:
    import torch

    if not torch.backends.cuda.is_built():  # type: ignore[no-untyped-call]
        raise RuntimeError(f"torch {torch.__version__} was built without CUDA")
    torch.ones(1, device="cuda").add(1).item()  # A GPU that is too old for this torch fails only on a kernel.
    return tuple(torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count()))


def _measure_bus(device: str) -> float:
    from bench.delivery.device import time_copies

    return time_copies(device)


def _ask[T](question: Callable[[], T]) -> T:
    """Call `question` in a child, and return its answer. Raises `_NoAnswer` if there is none."""
    ours, theirs = CONTEXT.Pipe(duplex=False)
    try:
        with theirs:
            process = SERVER.fork(_answer, question, theirs)
    except ServerDied as error:
        raise _NoAnswer(f"torch cannot be imported ({last_error(str(error)) or 'its process died'})") from None
    try:
        answer: T | _NoAnswer = ours.recv() if ours.poll(_MOST_SECONDS) else _NoAnswer("CUDA hung for 5 minutes")
    except EOFError:
        answer = _NoAnswer(last_error(SERVER.take_output()) or "torch crashed while it used the GPU")
    finally:
        process.kill()
        process.join()
    if isinstance(answer, _NoAnswer):
        raise answer
    return answer


def _answer(question: Callable[[], object], parent: Connection) -> None:
    try:
        parent.send(question())
    except Exception as error:
        first_line = str(error).strip().partition("\n")[0]
        first_sentence = first_line.partition(". ")[0]
        parent.send(_NoAnswer(first_sentence.rstrip(".")))
