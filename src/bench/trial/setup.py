"""A case on the machine where it runs: its device, its CPUs, its data, and what each rank is told."""

from dataclasses import dataclass, replace
from pathlib import Path

from bench import host
from bench.case import Case, Fit
from bench.contracts import InputError
from bench.results.folder import CaseFolder
from bench.stores.prepare import Prepared
from bench.stores.staging import staged, uploaded
from bench.trial import page_cache, server
from bench.trial.cuda import probe_cuda
from bench.trial.spec import Spec
from bench.trial.tasks import Team


@dataclass(frozen=True)
class Setup:
    """`ranks` are those that this task runs. `cache` is the state of the page cache that will be attempted."""

    case: Case
    ranks: tuple[int, ...]
    gpus: tuple[str, ...]
    fit: Fit
    prepared: Prepared
    cache: str
    pins_cpus: bool

    def device(self, rank: int) -> str:
        return f"cuda:{rank % self.case.hardware.ranks_per_node % len(self.gpus)}" if self.gpus else "cpu"

    def spec(self, trial: int, rank: int, scratch: Path, folder: CaseFolder) -> Spec:
        case, request, cpus = self.case, self.fit.request, host.allowed_cpus()
        local = rank % case.hardware.ranks_per_node
        if self.pins_cpus:
            cpus = (cpus * case.hardware.ranks)[local * request.cpus :][: request.cpus]
        return Spec(
            loader=self.fit.loader,
            stored=self.prepared.stored,
            request=replace(
                request,
                seed=case.trial_seed(trial),
                rank=rank,
                device=self.device(rank),
                artifacts=folder.artifacts(trial, rank),
            ),
            workload=case.workload,
            window=case.window,
            output=self.fit.output,
            step_ms=case.settings.step_ms,
            cold=self.cache == "cold",
            cpus=tuple(cpus),
            one_node=case.hardware.nodes == 1,
            timeout_seconds=case.settings.timeout_seconds,
            scratch=scratch,
            log=folder.log,
        )


def node_limits(case: Case, team: Team) -> host.Limits:
    """A task among several sees only its own CPUs, and `Case.fit` shares out a whole node's."""
    limits = host.limits()
    return limits if team.n_tasks == 1 else replace(limits, cpus=limits.cpus * case.hardware.ranks_per_node)


def set_up(case: Case, node: host.Limits, team: Team) -> Setup:
    hardware = case.hardware
    ranks = tuple(range(hardware.ranks)) if team.n_tasks == 1 else (team.task,)
    server.start(getattr(case.loader, "preload", ()))
    gpus = usable_gpus(case, len(ranks))
    fit = case.fit(node, gpu=bool(gpus))
    if missing := case.data.missing():
        raise InputError(
            f"{missing[0].description} is not in {case.data.cache.root}. "
            "Either the job that prepares it was ended (see its log in .submitit), or this node does not share that "
            "folder."
        )
    prepared = case.data.prepare()
    if hardware.stage_dir:
        prepared = staged(prepared, hardware.stage_dir)
    elif case.settings.store_url and case.streams:
        prepared = uploaded(prepared, case.settings.store_url)
    prepared = replace(prepared, stored=replace(prepared.stored, remote=case.streams))
    cache = page_cache.choose(case.settings.page_cache, prepared.epoch_bytes, node.memory_bytes)
    cache = cache if case.workload.reads_store and not case.streams else "asis"
    pins_cpus = (hardware.ranks > 1 or hardware.cpus is not None) and not team.scheduled
    return Setup(case, ranks, gpus, fit, prepared, cache, pins_cpus)


def usable_gpus(case: Case, needed: int) -> tuple[str, ...]:
    """No GPUs means the CPU. Raises if the hardware asks for more than there is."""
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
