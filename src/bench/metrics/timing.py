"""Turn the recorded times of a trial's ranks into its figures."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from bench.metrics.record import Record
from bench.metrics.steady import Steady, cuts_between, find_steady

_PERCENTILES = (50, 95, 99)


@dataclass(frozen=True)
class Timing:
    """A trial's figures of time.

    `samples` and `seconds` cover the whole window. `basis` and `cycles` are as in `Steady`, for the rank whose rate is
    least certain. `too_short` says that some rank's window held too few cycles for its rate to be trusted.
    """

    samples: int
    seconds: float
    basis: str
    cycles: int
    metrics: dict[str, float]
    too_short: bool


def time_trial(records: Sequence[Record], *, fixed_work: bool = False) -> Timing:
    """Compute a trial's figures from one record for each rank, using only the steady stretch of each.

    `fixed_work` says that the window was a number of rows. A rank that is done early then counts as idle until the
    last one is done.
    """
    stretches = [_steady(record) for record in records]
    seconds = max(record.ends[-1] for record in records)
    latencies_by_rank, waits_by_rank = [], []
    rates = []
    total_rate = 0.0
    spent = dict.fromkeys(("fetch", "transfer", "densify", "step"), 0.0)
    for record, steady in zip(records, stretches, strict=True):
        batches = slice(steady.start, steady.stop)
        rank_latencies = np.diff(record.ends, prepend=0)[batches]
        latencies_by_rank.append(rank_latencies)
        waits_by_rank.append(np.maximum(0, rank_latencies - record.step[batches]))
        rate = record.sizes[record.window][batches].sum() / rank_latencies.sum()
        rates.append(rate)
        busy_share = record.ends[-1] / seconds if fixed_work else 1
        total_rate += rate * busy_share
        for phase in spent:
            spent[phase] += getattr(record, phase)[batches].sum()
    latencies = np.concatenate(latencies_by_rank)

    metrics = {
        "samples_per_sec": total_rate,
        "us_per_sample": 1e6 / total_rate,
        "open_seconds": max(record.open_seconds for record in records),
        "first_batch_seconds": max(record.first_batch_seconds for record in records),
    }
    if all(record.first_epoch_seconds for record in records):
        first_seconds = max(record.open_seconds + record.first_epoch_seconds for record in records)
        metrics["first_epoch_seconds"] = first_seconds
        if records[0].keeps_rows:
            metrics["first_epoch_samples_per_sec"] = sum(len(record.rows_of(0)) for record in records) / first_seconds
    for percent in _PERCENTILES:
        metrics[f"latency_p{percent}_ms"] = 1000 * np.percentile(latencies, percent)
    for phase in ("fetch", "transfer", "densify"):
        metrics[f"{phase}_ms"] = 1000 * spent[phase] / len(latencies)
    if alone := sum(record.model_limit for record in records):
        limit = max(alone, total_rate)  # Only noise can make the step slower alone than with a loader.
        metrics["model_limit_samples_per_sec"] = limit
        metrics["compute_ms"] = 1000 * spent["step"] / len(latencies)
        metrics["compute_share"] = total_rate / limit
        metrics["wait_share"] = 1 - metrics["compute_share"]
        for percent in _PERCENTILES:
            metrics[f"wait_p{percent}_ms"] = 1000 * np.percentile(np.concatenate(waits_by_rank), percent)
    if len(records) > 1:
        metrics["slowest_rank_samples_per_sec"] = min(rates)
    least_certain = min(stretches, key=lambda steady: (steady.basis == "epochs", steady.cycles))
    return Timing(
        samples=int(sum(record.sizes[record.window].sum() for record in records)),
        seconds=float(seconds),
        basis=least_certain.basis,
        cycles=least_certain.cycles,
        metrics={name: float(value) for name, value in metrics.items()},
        too_short=any(map(_too_short, records, stretches)),
    )


def _steady(record: Record) -> Steady:
    epochs = record.epochs[record.window]
    ends_with_epoch = epochs[-1] in record.finished_epochs and record.batches_of(epochs[-1]).stop == record.window.stop
    cuts = cuts_between(epochs, at_start=bool(record.starts_with_epoch), at_end=bool(ends_with_epoch))
    return find_steady(record.ends, cuts)


def _too_short(record: Record, steady: Steady) -> bool:
    return steady.is_too_short(record.ends[-1], record.first_batch_seconds)
