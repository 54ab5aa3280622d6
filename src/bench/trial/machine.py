"""What a case gets of the machine where it runs: GPUs, CPUs, a copy of its store, the page cache, and sole use.

Each question about the GPUs is asked in a child, since a process that has touched CUDA holds GPU memory.
"""

import fcntl
import functools
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from multiprocessing.connection import Connection
from pathlib import Path
from typing import BinaryIO

from bench import allocation
from bench.cells.errors import InputError
from bench.plan.case import Case
from bench.stores.prepare import Prepared, staged, uploaded
from bench.system.console import let_ctrl_c_interrupt, say, warn
from bench.trial import page_cache
from bench.trial.protocol import Tasks
from bench.trial.server import CONTEXT, SERVER, ServerDied, last_error

_MOST_CUDA_SECONDS = 300


def node_limits(case: Case, tasks: Tasks) -> allocation.Limits:
    """The whole node's. A task among several sees only the CPUs of its own rank."""
    limits = allocation.limits()
    if tasks.n_tasks == 1:
        return limits
    return replace(limits, cpus=limits.cpus * case.hardware.ranks_per_node)


def usable_gpus(case: Case, needed: int) -> tuple[str, ...]:
    """The names of the GPUs, or none if the case runs on the CPU. Raises if it asks for more than there are."""
    if case.hardware.device == "cpu":
        return ()
    cuda = probe_cuda()
    if case.hardware.device == "cuda" and not cuda.gpus:
        raise InputError(
            f"A GPU was asked for, and none works here: {cuda.problem}. Use hardware=cpu, or see `bench doctor`."
        )
    if 0 < len(cuda.gpus) < needed:
        raise InputError(f"Each of {needed} ranks needs a GPU, and there are {len(cuda.gpus)}. Lower hardware.ranks.")
    return cuda.gpus


def device_of(case: Case, rank: int) -> str:
    if not case.on_gpu:
        return "cpu"
    local_rank = rank % case.hardware.ranks_per_node
    return f"cuda:{local_rank % len(probe_cuda().gpus)}"  # SLURM may show each task only its own GPU.


def cpus_of(case: Case, rank: int, tasks: Tasks) -> tuple[int, ...]:
    """The CPUs that a rank may run on. Ranks get separate ones, as far as there are enough."""
    allowed = allocation.allowed_cpus()
    if tasks.on_slurm or (case.hardware.ranks == 1 and case.hardware.cpus is None):
        return tuple(allowed)
    first = rank * case.request.cpus
    return tuple(allowed[number % len(allowed)] for number in range(first, first + case.request.cpus))


def place_store(case: Case) -> Prepared:
    """The store where the trials will read it: in the data folder, on the node's own disk, or in a bucket."""
    if missing := case.data.missing():
        raise InputError(
            f"{missing[0].description} is not in {case.data.cache.root}. "
            "Either the job that prepares it was ended (see its log in .submitit), or this node does not share that "
            "folder."
        )
    prepared = case.data.prepare()
    if case.hardware.stage_dir:
        prepared = staged(prepared, case.hardware.stage_dir)
    elif case.settings.store_url and case.streams:
        prepared = uploaded(prepared, case.settings.store_url)
    return replace(prepared, stored=replace(prepared.stored, remote=case.streams))


def page_cache_to_attempt(case: Case, prepared: Prepared, node: allocation.Limits) -> str:
    if case.streams or not case.workload.reads_store:
        return "asis"
    if case.request.out_of_core:
        return "out_of_core" if page_cache.CAN_EVICT else "asis"
    return page_cache.choose(case.settings.page_cache, prepared.epoch_bytes, node.memory_bytes)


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
def bus_bytes_per_sec(device: str) -> float | None:
    """The speed of copying from pinned memory to this GPU, or None with a warning if it cannot be measured."""
    try:
        return _ask(functools.partial(_measure_bus, device))
    except _NoAnswer as problem:
        warn(f"The bus to {device} could not be measured: {problem}.")
        return None


def _opened(path: Path) -> BinaryIO:
    """For writing, as a lock on NFS needs. filelock would ask to create it, which Linux refuses for another user's."""
    with suppress(FileExistsError):
        path.touch(exist_ok=False)
        path.chmod(0o666)
    return path.open("r+b")


@functools.cache
def _probe_cuda(server_variables: object) -> Cuda:
    """Asked once for each environment, since `hydra.job.env_set` may hide GPUs."""
    try:
        return Cuda(_ask(_gpu_names))
    except _NoAnswer as problem:
        return Cuda((), str(problem))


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
        answer: T | _NoAnswer = ours.recv() if ours.poll(_MOST_CUDA_SECONDS) else _NoAnswer("CUDA hung for 5 minutes")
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
