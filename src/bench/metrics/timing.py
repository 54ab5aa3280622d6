"""Turn the recorded times of a trial's ranks into its figures."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from bench.metrics.record import Record
from bench.metrics.steady import Steady, find_steady

_ENOUGH_REFILLS = 3


@dataclass(frozen=True)
class Timing:
    samples: int
    seconds: float
    basis: str
    cycles: int
    metrics: dict[str, float]
    too_short: bool


def time_trial(records: Sequence[Record], *, has_step: bool, fixed_work: bool = False) -> Timing:
    """With `fixed_work`, a window of so many rows, a rank that is done early stands idle until the last one is."""
    stretches = [_steady(record) for record in records]
    parts = [(record, slice(steady.start, steady.stop)) for record, steady in zip(records, stretches, strict=True)]
    latencies = [np.diff(record.ends, prepend=0)[part] for record, part in parts]
    rates = [r.sizes[r.window][part].sum() / own.sum() for (r, part), own in zip(parts, latencies, strict=True)]
    seconds = max(record.ends[-1] for record in records)
    total = sum(
        rate * (record.ends[-1] / seconds if fixed_work else 1) for rate, record in zip(rates, records, strict=True)
    )
    pooled = np.concatenate(latencies)
    spent = {
        name: sum(getattr(r, name)[part].sum() for r, part in parts)
        for name in ("fetch", "transfer", "densify", "step")
    }

    metrics = {
        "samples_per_sec": total,
        "us_per_sample": 1e6 / total,
        "open_seconds": max(record.open_seconds for record in records),
        "first_batch_seconds": max(record.first_batch_seconds for record in records),
        **{f"latency_p{percent}_ms": 1000 * np.percentile(pooled, percent) for percent in (50, 95, 99)},
        **{f"{name}_ms": 1000 * spent[name] / len(pooled) for name in ("fetch", "transfer", "densify")},
    }
    if has_step:
        share = min(1.0, spent["step"] / pooled.sum())
        metrics |= {"compute_ms": 1000 * spent["step"] / len(pooled), "compute_share": share, "wait_share": 1 - share}
    if len(records) > 1:
        metrics["slowest_rank_samples_per_sec"] = min(rates)
    weakest = min(stretches, key=lambda steady: (steady.basis == "epochs", steady.cycles))
    return Timing(
        samples=int(sum(record.sizes[record.window].sum() for record in records)),
        seconds=float(seconds),
        basis=weakest.basis,
        cycles=weakest.cycles,
        metrics={name: float(value) for name, value in metrics.items()},
        too_short=any(map(_too_short, records, stretches)),
    )


def _steady(record: Record) -> Steady:
    epochs = record.epochs[record.window]
    cuts = np.flatnonzero(np.diff(epochs)) + 1
    if record.starts_with_epoch:
        cuts = np.r_[0, cuts]
    if epochs[-1] in record.finished_epochs and record.batches_of(epochs[-1]).stop == record.window.stop:
        cuts = np.r_[cuts, len(epochs)]
    return find_steady(record.ends, cuts)


def _too_short(record: Record, steady: Steady) -> bool:
    if steady.basis == "epochs":
        return False
    # A window that lies wholly inside one buffer looks even. The wait for the first batch gives it away.
    return steady.cycles < _ENOUGH_REFILLS or bool(record.ends[-1] < record.first_batch_seconds)
