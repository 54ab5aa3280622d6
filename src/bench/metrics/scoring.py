"""Fill in a case's result from what its trials recorded."""

import json
import math
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from bench.allocation import Limits
from bench.cells.selection import Selection, continuous_label_warning
from bench.cells.source import Source
from bench.contracts import AFTER_READING, Chosen
from bench.metrics import warnings
from bench.metrics.audit import audit
from bench.metrics.record import Record, time_trial
from bench.metrics.shuffle import ideal_for, shuffle_metrics
from bench.plan.case import Case
from bench.results.metrics import summarised
from bench.results.schema import Conditions, Result, Trial, distinct_share
from bench.stores.prepare import Prepared

type Metrics = dict[str, float]


def add_conditions(result: Result, case: Case, selection: Selection) -> None:
    """Note what is known before the first trial."""
    conditions = result.conditions
    conditions.in_place = case.data.in_place or case.data.only_copies_sample
    conditions.writer_stood_in_for = None if conditions.in_place else case.data.store.stands_in_for
    conditions.holds_dataset = case.loader is not None and case.loader.holds_dataset()
    conditions.changes_values = case.loader is not None and case.loader.changes_values
    conditions.staged = bool(case.hardware.stage_dir)
    conditions.streamed = case.streams
    conditions.device = "cuda" if case.on_gpu else "cpu"
    conditions.job_methods = case.job_methods
    if case.job.where:
        result.dataset.n_selected = selection.n_rows
    resolved = {key: getattr(case.loader, key) for key in result.config["loader"] if hasattr(case.loader, key)}
    conditions.loader_settings = {
        key: value for key, value in resolved.items() if isinstance(value, int | float | str | None)
    }


def add_trial(
    result: Result,
    case: Case,
    selection: Selection,
    records: Sequence[Record],
    usages: Sequence[Metrics],
    artifacts: Path,
) -> None:
    """Score a trial from each rank's record, each task's use of resources, and what the loader left in `artifacts`.

    Raises `Invalid` if the audit fails.
    """
    settings, source, conditions = case.settings, selection.source, result.conditions
    may_drop, block_rows = _rows_that_may_be_dropped(case, selection), records[0].chosen.block_rows
    for name, count in audit(records, selection, may_drop, block_rows, values=not conditions.changes_values).items():
        result.audit[name] = result.audit.get(name, 0) + count
    timing = time_trial(records, fixed_work=settings.n_samples is not None)

    # Every metric of a trial is gathered here. `results/metrics.py` makes the case's from them.
    own_file = artifacts / "metrics.json"
    own_metrics = json.loads(own_file.read_text()).items() if own_file.exists() else ()
    metrics = {name: float(value) for name, value in own_metrics if math.isfinite(value)}
    metrics |= timing.metrics | _combined_usage(usages)
    if selection.job.balance is not None:
        metrics["distinct_share"] = _distinct_share(records)
    if "disk_read_mb" in metrics and not case.streams:
        metrics["bytes_read_per_byte"] = 1e6 * metrics["disk_read_mb"] / (timing.samples * source.row_bytes)
    if case.loader is None:
        metrics["mb_per_sec"] = metrics["samples_per_sec"] * source.row_bytes / 1e6
    else:
        codes = None if source.labels is None else source.labels.codes
        metrics |= shuffle_metrics(records, ideal_for(selection), codes)
    if case.on_gpu:
        metrics["bus_bytes_per_sample"] = _row_bytes_on_bus(records, source)

    found = warnings.of_timing(timing)
    if label_warning := continuous_label_warning(source):
        found.append(label_warning)
    if case.loader is not None:
        found += warnings.of_batches(records, source)
        # Groups may be smaller than a batch, and so is what is left of one after a cut.
        if selection.groups is None and case.job_methods.get("where") != AFTER_READING:
            found += warnings.of_batch_size(records, settings.batch_size, selection.n_rows)

    result.trials.append(
        Trial(
            samples=timing.samples,
            seconds=timing.seconds,
            seed=case.trial_seed(len(result.trials)),
            basis=timing.basis,
            cycles=timing.cycles,
            too_short=timing.too_short,
            metrics=metrics,
            node=str(result.host["name"]),
            warnings=found,
        )
    )
    _add_chosen(conditions, records[0].chosen)
    conditions.layout = records[0].layout
    conditions.densifier = records[0].densifier or None
    if case.on_gpu:
        conditions.transfer = "loader" if records[0].passed_through else case.hardware.transfer


def _add_chosen(conditions: Conditions, chosen: Chosen) -> None:
    """Add what a loader learns only from the files. It counts only for the settings and the parts that the case has."""
    conditions.loader_settings = {key: chosen.settings.get(key, own) for key, own in conditions.loader_settings.items()}
    conditions.job_methods = {part: chosen.job_methods.get(part, own) for part, own in conditions.job_methods.items()}
    conditions.route = chosen.route
    if chosen.in_memory is not None:
        conditions.holds_dataset = chosen.in_memory


def summarise_case(result: Result, case: Case, prepared: Prepared, node: Limits, cache_attempted: str) -> None:
    """Work out the case's figures and warnings anew, from its trials so far."""
    conditions = result.conditions
    out_of_memory = str(conditions.page_cache).startswith(("out_of_core", "remote"))
    holds_in_memory = case.whole_fits(node) if result.dataset.whole_n_obs else case.has_step
    conditions.holds_for_whole = case.loader is not None and (out_of_memory or holds_in_memory)
    conditions.least_n_obs = warnings.least_n_obs(result, _stored_row_mb(prepared), case.rows_held)
    result.metrics = {"store_size_mb": prepared.size_bytes / 1e6}
    if prepared.conversion_seconds is not None and not conditions.in_place:
        result.metrics["conversion_seconds"] = prepared.conversion_seconds
    result.metrics = summarised(result).metrics
    result.warnings = list(dict.fromkeys(warning for trial in result.trials for warning in trial.warnings))
    if case.streams:
        result.warnings += warnings.of_streaming(result, _stored_row_mb(prepared))
    result.warnings += warnings.of_case(result, case.settings.page_cache, cache_attempted)
    if case.request.out_of_core and not conditions.holds_dataset:
        result.warnings += warnings.of_sample_size(result)


def disk_read_share(result: Result, prepared: Prepared) -> float | None:
    """What a trial read from disk, as a share of the stored size of the rows that it delivered."""
    shares = [
        trial.metrics["disk_read_mb"] / (trial.samples * distinct_share(trial) * _stored_row_mb(prepared))
        for trial in result.trials
        if "disk_read_mb" in trial.metrics
    ]
    return statistics.median(shares) if shares else None


def save_arrays(path: Path, records: Sequence[Record], series: dict[str, list[float]]) -> None:
    """Save the size and the times of each batch in the window, and the monitor's series."""
    by_rank = [
        {
            "rank": np.full(len(record.ends), rank),
            "epoch": record.epochs[record.window],
            "samples": record.sizes[record.window],
            "end_seconds": record.ends,
            "fetch_seconds": record.fetch,
            "transfer_seconds": record.transfer,
            "densify_seconds": record.densify,
            "step_seconds": record.step,
        }
        for rank, record in enumerate(records)
    ]
    arrays: dict[str, Any] = {}
    for name in by_rank[0]:
        arrays[f"batch_{name}"] = np.concatenate([columns[name] for columns in by_rank])
    for name, column in series.items():
        arrays[f"monitor_{name}"] = column
    np.savez(path, **arrays)


def _rows_that_may_be_dropped(case: Case, selection: Selection) -> int:
    """With `drop_last`, each worker of each rank may drop a short batch.

    So may each group, and whole batches may then go too, to give the ranks equally many.
    """
    if not case.settings.drop_last:
        return 0
    batch_size, ranks = case.settings.batch_size, case.hardware.ranks
    if selection.groups is None or selection.classes is not None:
        return (batch_size - 1) * max(1, case.workers) * ranks
    groups = selection.groups if selection.mask is None else selection.groups[selection.mask]
    return int((np.bincount(groups) % batch_size).sum()) + batch_size * (ranks - 1)


def _distinct_share(records: Sequence[Record]) -> float:
    distinct = sum(len(np.unique(record.rows_of(epoch))) for record in records for epoch in np.unique(record.epochs))
    return distinct / sum(len(record.rows) for record in records)


def _stored_row_mb(prepared: Prepared) -> float:
    return max(1, prepared.epoch_bytes) / prepared.source.shape[0] / 1e6


def _row_bytes_on_bus(records: Sequence[Record], source: Source) -> float:
    """A loader's own copies cannot be seen, and are taken to carry the rows as the source has them."""
    if records[0].passed_through:
        return source.row_bytes
    return sum(record.copied_bytes for record in records) / sum(int(record.sizes.sum()) for record in records)


def _combined_usage(usages: Sequence[Metrics]) -> Metrics:
    """The use of resources by all tasks together."""
    if len(usages) == 1:
        return usages[0]
    combined = {}
    for name in sorted(set(usages[0]).intersection(*usages)):
        values = [usage[name] for usage in usages]
        if name == "host_network_mb":  # Tasks may share a network card.
            combined[name] = max(values)
        elif name == "gpu_utilization_percent":
            combined[name] = statistics.fmean(values)
        elif name != "other_cpus":  # To a task, the other tasks look like other work.
            combined[name] = sum(values)
    return combined
