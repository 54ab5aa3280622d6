"""What a case gets of the machine where it runs: GPUs, CPUs, a copy of its store, and the page cache."""

from dataclasses import replace

from bench import allocation
from bench.cells.errors import InputError
from bench.plan.case import Case
from bench.stores.prepare import Prepared
from bench.stores.staging import staged, uploaded
from bench.trial import page_cache
from bench.trial.cuda import probe_cuda
from bench.trial.tasks import Tasks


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
