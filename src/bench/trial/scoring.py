"""Fill in a case's result from what its trials recorded."""

import json
import math
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from bench.datasets.source import Source
from bench.metrics import warnings as doubts
from bench.metrics.audit import audit
from bench.metrics.record import Record
from bench.metrics.shuffle import shuffle_metrics
from bench.metrics.timing import time_trial
from bench.results.schema import Result, Trial
from bench.results.stats import summarise
from bench.trial import ceilings, cuda, page_cache
from bench.trial.setup import Setup


def note_conditions(result: Result, setup: Setup) -> None:
    conditions, loader = result.conditions, setup.fit.loader
    conditions.in_place, conditions.staged = setup.case.data.in_place, bool(setup.case.hardware.stage_dir)
    conditions.streamed = setup.case.streams
    conditions.device = "cuda" if setup.gpus else "cpu"
    if setup.gpus:
        result.host["gpu"] = setup.gpus[0]
    settings = {key: getattr(loader, key) for key in result.config["loader"] if hasattr(loader, key)}
    conditions.loader_settings = {
        key: own for key, own in settings.items() if isinstance(own, int | float | str | None)
    }


def add_trial(result: Result, setup: Setup, records: Sequence[Record], usages: Sequence[dict[str, float]]) -> None:
    """From each rank's record and each task's use of resources. Raises `Invalid` if the audit fails."""
    case, source, batch_size = setup.case, setup.prepared.source, setup.case.settings.batch_size
    # Each worker of each rank may drop a short batch of its own.
    may_drop = case.settings.drop_last * (batch_size - 1) * max(1, setup.fit.workers) * len(records)
    for name, count in audit(records, source, may_drop).items():
        result.audit[name] = result.audit.get(name, 0) + count
    timing = time_trial(
        records,
        has_step=bool(case.settings.step_ms or case.workload.model),
        fixed_work=case.settings.n_samples is not None,
    )
    if case.uses_loader:
        codes = None if source.labels is None else source.labels.codes
        own = shuffle_metrics(records, source.shape[0], codes)
        found = doubts.of_batches(records, batch_size, source)
    else:
        own, found = {"mb_per_sec": timing.metrics["samples_per_sec"] * source.row_bytes / 1e6}, []
    trial = Trial(
        samples=timing.samples,
        seconds=timing.seconds,
        seed=case.trial_seed(len(result.trials)),
        basis=timing.basis,
        cycles=timing.cycles,
        metrics=timing.metrics | own | _combined(usages),
    )
    result.trials.append(trial)
    result.conditions.layout, result.conditions.densifier = records[0].layout, records[0].densifier or None
    if setup.gpus:
        result.conditions.transfer = "loader" if records[0].passed_through else case.hardware.transfer
        trial.metrics["bus_bytes_per_sample"] = _bytes_on_bus(records, source)
    result.warnings = list(dict.fromkeys(result.warnings + doubts.of_timing(timing) + found))


def add_reported(result: Result, artifacts: Path) -> None:
    """What only the loader can know, such as the size of what it wrote, or settings that follow from the files."""
    if (file := artifacts / "conditions.json").exists():
        conditions, found = result.conditions, json.loads(file.read_text())
        conditions.loader_settings |= {key: found[key] for key in conditions.loader_settings if key in found}
        conditions.route = str(found["route"]) if "route" in found else None
    if (file := artifacts / "metrics.json").exists():
        reported = {name: float(value) for name, value in json.loads(file.read_text()).items() if math.isfinite(value)}
        result.trials[-1].metrics = reported | result.trials[-1].metrics


def add_ceilings(result: Result, setup: Setup) -> None:
    """The host's limits, and the rates at which this case's rows would meet them."""
    case, prepared, source = setup.case, setup.prepared, setup.prepared.source
    if prepared.epoch_bytes < ceilings.LEAST_STORE_BYTES or not case.uses_loader or case.hardware.nodes > 1:
        return
    copy = ceilings.copy_bytes_per_sec(setup.fit.request.cpus * len(setup.ranks))
    result.metrics["host_copy_mb_per_sec"] = copy / 1e6
    if len(setup.ranks) == case.hardware.ranks:  # A task among several can measure only its own share.
        if setup.gpus:  # A GPU widens and densifies in its own memory.
            row_bytes = statistics.median(trial.metrics["bus_bytes_per_sample"] for trial in result.trials)
            _add_bus_limit(result, setup, row_bytes)
        else:
            row_bytes = 4 * source.shape[1] if result.conditions.layout == "dense" else 8 * source.values_per_row
        result.metrics["copy_limit_samples_per_sec"] = copy / max(8, row_bytes)
    if not case.streams and (disk := ceilings.disk_bytes_per_sec(prepared.stored.paths)):
        result.metrics["host_disk_mb_per_sec"] = disk / 1e6
        result.metrics["disk_limit_samples_per_sec"] = disk * source.shape[0] / prepared.epoch_bytes


def _add_bus_limit(result: Result, setup: Setup, row_bytes: float) -> None:
    """Each GPU is measured alone. GPUs that share a switch get less together, so the sum is still a limit."""
    speeds = [cuda.bus_bytes_per_sec(setup.device(rank)) for rank in setup.ranks]
    if all(speeds):
        bus = sum(filter(None, speeds))
        result.metrics |= {"host_bus_mb_per_sec": bus / 1e6, "bus_limit_samples_per_sec": bus / max(8, row_bytes)}


def conclude(result: Result, setup: Setup) -> None:
    prepared = setup.prepared
    result.metrics |= {"store_size_mb": prepared.size_bytes / 1e6} | summarise(result.trials)
    if prepared.conversion_seconds is not None:
        result.metrics["conversion_seconds"] = prepared.conversion_seconds
    row_mb = max(1, prepared.epoch_bytes) / prepared.source.shape[0] / 1e6
    shares = [t.metrics["disk_read_mb"] / t.samples / row_mb for t in result.trials if "disk_read_mb" in t.metrics]
    read_share = float(np.median(shares)) if shares else None
    reached = page_cache.reached(setup.cache, read_share, prepared.stored.paths[0])
    result.conditions.page_cache = "remote" if setup.case.streams else reached
    if setup.case.streams:
        result.warnings += doubts.of_streaming(result, row_mb)
    result.warnings += doubts.of_case(result, setup.case.settings.page_cache, setup.cache)


def save_arrays(path: Path, records: Sequence[Record], series: dict[str, list[float]]) -> None:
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
    arrays |= {f"monitor_{name}": column for name, column in series.items()}
    np.savez(path, **arrays)


def _bytes_on_bus(records: Sequence[Record], source: Source) -> float:
    """For one row. A loader's own copies cannot be seen, and are taken to carry the rows as the source has them."""
    if records[0].passed_through:
        return source.row_bytes
    return sum(record.copied_bytes for record in records) / sum(int(record.sizes.sum()) for record in records)


def _combined(usages: Sequence[dict[str, float]]) -> dict[str, float]:
    """The tasks' resources as one. To a task, its peers are other work, and they may share its network card."""
    if len(usages) == 1:
        return usages[0]
    rules: dict[str, Any] = {"host_network_mb": max, "gpu_utilization_percent": np.mean}
    names = set(usages[0]).intersection(*usages) - {"other_cpus"}
    return {name: float(rules.get(name, sum)([usage[name] for usage in usages])) for name in sorted(names)}
