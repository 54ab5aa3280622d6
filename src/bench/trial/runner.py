"""Measure one case on this machine, and write its result."""

import dataclasses
import resource
import shutil
import time
import traceback
from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from bench.case import Case
from bench.console import one_line
from bench.contracts import InputError, Unsupported
from bench.measure import host, page_cache
from bench.measure.audit import Invalid, audit
from bench.measure.record import Record
from bench.measure.shuffle import shuffle_metrics
from bench.measure.timing import time_trial
from bench.results.folder import CaseFolder
from bench.results.schema import Result, Trial
from bench.results.stats import summarise
from bench.stores.prepare import staged
from bench.trial import doubts, server
from bench.trial.lock import measuring_alone
from bench.trial.parent import Usage, run_ranks
from bench.trial.spec import Spec, TrialFailed, record_path
from bench.trial.team import Team


def run_case(build: Callable[[], Case], folder: CaseFolder, team: Team, on_trial: Callable[[], None]) -> None:
    """Whatever goes wrong becomes the result's status and reason."""
    result = folder.read()
    team.folder.mkdir(exist_ok=True)
    try:
        runner = _Runner(build(), result, folder, team)
        with measuring_alone() if team.leads else nullcontext():
            runner.run(on_trial)
        result.status, result.reason = "ok", None
    except Exception as error:
        failure = team.fail(_as_failure(error, folder))
        result.status, result.reason = failure.status, failure.reason
    finally:
        if team.n_tasks == 1:  # Other tasks may still be reading it, so theirs is removed when the job is collected.
            shutil.rmtree(team.folder, ignore_errors=True)
    if team.leads:
        result.ended = time.time()
        folder.save(result)


def _as_failure(error: Exception, folder: CaseFolder) -> TrialFailed:
    match error:
        case TrialFailed():
            return error
        case Unsupported():
            return TrialFailed("skipped", str(error))
        case Invalid():
            return TrialFailed("invalid", str(error))
        case InputError():
            return TrialFailed("failed", str(error))
    with folder.log.open("a") as log:
        traceback.print_exception(error, file=log)
    return TrialFailed("failed", one_line(error))


def usable_gpus(case: Case, needed: int) -> tuple[str, ...]:
    """No GPUs means the CPU. Raises if the hardware asks for more than there is."""
    if case.hardware.device == "cpu":
        return ()
    cuda = server.probe_cuda()
    if case.hardware.device == "cuda" and not cuda.gpus:
        raise InputError(
            f"A GPU was asked for, and none works here: {cuda.problem}. Use hardware=cpu, or see `bench doctor`."
        )
    if 0 < len(cuda.gpus) < needed:
        raise InputError(f"Each of {needed} ranks needs a GPU, and there are {len(cuda.gpus)}. Lower hardware.ranks.")
    return cuda.gpus


class _Runner:
    def __init__(self, case: Case, result: Result, folder: CaseFolder, team: Team) -> None:
        self.case, self.result, self.folder, self.team = case, result, folder, team
        self.ranks = range(case.hardware.ranks) if team.n_tasks == 1 else [team.task]
        node, self.cpus = host.limits(), host.allowed_cpus()
        if team.n_tasks > 1:  # The affinity mask is this task's alone, and `fit` shares out a node.
            node = replace(node, cpus=node.cpus * case.hardware.ranks_per_node)
        result.host, result.versions, result.commit = (
            host.describe(node),
            host.versions(case.loader.requires),
            host.commit(),
        )
        result.trials, result.audit, result.warnings = [], {}, []  # A requeued job starts afresh.

        server.start(getattr(case.loader, "preload", ()))
        self.gpus = usable_gpus(case, len(self.ranks))
        self.fit = case.fit(node, gpu=bool(self.gpus))
        if case.data.outline.fingerprint != result.dataset.fingerprint:
            raise InputError("The dataset's files changed after this case was planned. Run the command again.")
        if missing := case.data.missing():
            raise InputError(
                f"{missing[0].description} is not in {case.data.cache.root}. Either the job that prepares it was ended, or this node does not share that folder."
            )
        self.prepared = case.data.prepare()
        if case.hardware.stage_dir:
            self.prepared = staged(self.prepared, case.hardware.stage_dir)
        self.cache = page_cache.choose(case.settings.page_cache, self.prepared.epoch_bytes, node.memory_bytes)

        conditions = result.conditions
        conditions.in_place, conditions.staged = case.data.in_place, bool(case.hardware.stage_dir)
        conditions.device = "cuda" if self.gpus else "cpu"
        if self.gpus:
            result.host["gpu"] = self.gpus[0]
        if dataclasses.is_dataclass(self.fit.loader):
            conditions.loader_settings = {
                key: getattr(self.fit.loader, key) for key in result.config["loader"] if key != "_target_"
            }

    def run(self, on_trial: Callable[[], None]) -> None:
        with suppress(ValueError, OSError):  # Each open part and each tensor from a worker takes a descriptor.
            resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
        self.result.started = time.time()
        self._save_progress()
        if self.cache == "warm":
            page_cache.warm(self.prepared.stored.paths)
        for trial in range(self.case.settings.repeats):
            self.team.gather(f"start{trial}", patient=True)  # Staging and auditing take as long as they take.
            scratch = self.team.folder / f"trial{trial}"
            scratch.mkdir(exist_ok=True)
            usage = run_ranks([self._spec(trial, rank, scratch) for rank in self.ranks], self.team.check)
            usages = self.team.gather(f"usage{trial}", usage.metrics)
            if self.team.leads:
                records = [Record.load(record_path(scratch, rank)) for rank in range(self.case.hardware.ranks)]
                shutil.rmtree(scratch, ignore_errors=True)
                self._add_trial(trial, records, Usage(_combined(usages), usage.series))
                del records
                self._save_progress()
                on_trial()
        if self.team.leads:
            self._conclude()

    def _spec(self, trial: int, rank: int, scratch: Path) -> Spec:
        case, request = self.case, self.fit.request
        local = rank % case.hardware.ranks_per_node
        cpus = self.cpus
        if (case.hardware.ranks > 1 or case.hardware.cpus) and not self.team.scheduled:
            cpus = (cpus * case.hardware.ranks)[local * request.cpus :][: request.cpus]
        device = f"cuda:{local % len(self.gpus)}" if self.gpus else "cpu"
        return Spec(
            loader=self.fit.loader,
            stored=self.prepared.stored,
            request=replace(request, seed=case.trial_seed(trial), rank=rank, device=device),
            workload=case.workload,
            window=case.window,
            output=self.fit.output,
            step_ms=case.settings.step_ms,
            cold=self.cache == "cold",
            cpus=tuple(cpus),
            one_node=case.hardware.nodes == 1,
            timeout_seconds=case.settings.timeout_seconds,
            scratch=scratch,
            log=self.folder.log,
        )

    def _add_trial(self, trial: int, records: Sequence[Record], usage: Usage) -> None:
        settings, source, result = self.case.settings, self.prepared.source, self.result
        # Each worker of each rank may drop a short batch of its own.
        may_drop = settings.drop_last * (settings.batch_size - 1) * max(1, self.fit.workers) * len(records)
        for name, count in audit(records, source, may_drop).items():
            result.audit[name] = result.audit.get(name, 0) + count
        timing = time_trial(records, has_step=bool(settings.step_ms or self.case.workload.model))
        mixing = shuffle_metrics(records, source.shape[0], None if source.labels is None else source.labels.codes)
        result.trials.append(
            Trial(
                samples=timing.samples,
                seconds=timing.seconds,
                seed=self.case.trial_seed(trial),
                basis=timing.basis,
                cycles=timing.cycles,
                metrics=timing.metrics | mixing | usage.metrics,
            )
        )
        result.conditions.layout = records[0].layout
        found = doubts.of_trial(
            timing, records, settings.batch_size, source.shape[0], labelled=source.labels is not None
        )
        result.warnings = list(dict.fromkeys(result.warnings + found))
        _save_arrays(self.folder, trial, records, usage)

    def _conclude(self) -> None:
        result, prepared = self.result, self.prepared
        result.metrics = summarise(result.trials) | {"store_size_mb": prepared.size_bytes / 1e6}
        if prepared.conversion_seconds is not None:
            result.metrics["conversion_seconds"] = prepared.conversion_seconds
        read_share = None
        if "disk_read_mb" in result.metrics:
            row_mb = max(1, prepared.epoch_bytes) / prepared.source.shape[0] / 1e6
            read_share = float(np.median([t.metrics["disk_read_mb"] / t.samples / row_mb for t in result.trials]))
        result.conditions.page_cache = page_cache.reached(self.cache, read_share, prepared.stored.paths[0])
        result.warnings += doubts.of_case(result, self.case.settings.page_cache, self.cache)

    def _save_progress(self) -> None:
        if self.team.leads:
            self.result.job_id, self.result.ended = self.folder.job_id, None
            self.folder.save_progress(self.result)


def _combined(usages: Sequence[dict[str, float]]) -> dict[str, float]:
    """The tasks' resources as one. To a task, its peers are other work, and they may share its network card."""
    if len(usages) == 1:
        return usages[0]
    rules: dict[str, Any] = {"host_network_mb": max, "gpu_utilization_percent": np.mean}
    names = set(usages[0]).intersection(*usages) - {"other_cpus"}
    return {name: float(rules.get(name, sum)([usage[name] for usage in usages])) for name in sorted(names)}


def _save_arrays(folder: CaseFolder, trial: int, records: Sequence[Record], usage: Usage) -> None:
    batches = [
        {
            "rank": np.full(len(record.ends), rank),
            "epoch": record.epochs[record.window],
            "samples": record.sizes[record.window],
            "end_seconds": record.ends,
            **{f"{name}_seconds": getattr(record, name) for name in ("fetch", "transfer", "densify", "step")},
        }
        for rank, record in enumerate(records)
    ]
    arrays: dict[str, Any] = {f"batch_{name}": np.concatenate([own[name] for own in batches]) for name in batches[0]}
    arrays |= {f"monitor_{name}": column for name, column in usage.series.items()}
    np.savez(folder.trial_arrays(trial), **arrays)
