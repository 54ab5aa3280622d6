"""What one rank of a trial leaves behind, and a trial's figures of time, which follow from that alone.

Most loaders deliver in bursts: a slow refill, then many quick batches. A window that starts or ends inside such a
cycle counts rows whose cost fell outside it, or the reverse. So the rate is taken over whole cycles.
docs/methodology.md has a worked example.
"""

import json
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from bench.contracts import Chosen

_LEAST_COVERAGE = 0.4  # The share of the window's time that the whole cycles must span.
_SLOW_SHARE = 0.2
_ENOUGH_REFILLS = 3
_PERCENTILES = (50, 95, 99)


class Sampled(NamedTuple):
    """The non-zero values of some delivered rows.

    Attributes
    ----------
    rows
        The number in the source that each sampled row came with.
    where
        Two arrays with an item for each value: the position of its row in `rows`, and its column.
    widths
        The number of columns in each batch that was sampled.
    """

    rows: NDArray[np.int64]
    where: NDArray[np.int64]
    values: NDArray[np.float32]
    widths: NDArray[np.int64]


@dataclass(frozen=True)
class Record:
    """The times, row numbers, labels and sampled values of all that one rank delivered."""

    # For each batch, warm-up included.
    epochs: NDArray[np.int64]
    sizes: NDArray[np.int64]  # Rows of x.
    numbered: NDArray[np.int64]  # Row numbers that came with it.
    # For each batch of the timed window, which starts with batch number `window_start`.
    window_start: int
    ends: NDArray[np.float64]  # Seconds since the clock started.
    fetch: NDArray[np.float64]  # This and the next three are the seconds spent in each phase.
    transfer: NDArray[np.float64]
    densify: NDArray[np.float64]
    step: NDArray[np.float64]
    # For each row.
    rows: NDArray[np.int64]
    labels: NDArray[np.int64]
    samples: dict[str, Sampled]  # For x, and for each of the extras.

    finished_epochs: NDArray[np.int64]
    starts_with_epoch: bool  # Whether the window's first batch is the first of an epoch.
    layout: str
    first_batch_seconds: float
    open_seconds: float = 0.0
    first_epoch_seconds: float = 0.0  # From the end of opening. It is 0 if that epoch did not end in the trial.
    keeps_rows: bool = False  # Whether the first epoch was timed apart, since it has another rate.
    compiled: bool = False  # Whether numba compiled a function that was not in its cache.
    model_limit: float = 0.0  # The samples a second of the training step alone, or 0 without one.
    chosen: Chosen = field(default_factory=Chosen)
    # How the batches reached the device, as in `Delivery` and `Finish`.
    passed_through: bool = True
    copied_bytes: int = 0
    densifier: str = ""

    @property
    def window(self) -> slice:
        """Which of all the batches were timed."""
        return slice(self.window_start, self.window_start + len(self.ends))

    def batches_of(self, epoch: int) -> slice:
        """Which of all the batches belong to an epoch."""
        return slice(*np.searchsorted(self.epochs, [epoch, epoch + 1]))

    def rows_of(self, epoch: int) -> NDArray[np.int64]:
        """The row numbers that were delivered in an epoch, in order."""
        batches = self.batches_of(epoch)
        return self.rows[self.sizes[: batches.start].sum() : self.sizes[: batches.stop].sum()]

    def save(self, path: Path) -> None:
        """Write an .npz with an array for each field. A sample's arrays have keys such as "rows:x"."""
        arrays: dict[str, Any] = vars(self) | {"chosen": json.dumps(asdict(self.chosen))}
        for name, sample in arrays.pop("samples").items():
            for part, array in sample._asdict().items():
                arrays[f"{part}:{name}"] = array
        np.savez(path, **arrays)

    @classmethod
    def load(cls, path: Path) -> Self:
        """Read what `save` wrote."""
        values: dict[str, Any] = {}
        sample_parts: defaultdict[str, dict[str, Any]] = defaultdict(dict)
        with np.load(path) as saved:
            for key, array in saved.items():
                if ":" in key:
                    part, name = key.split(":", 1)
                    sample_parts[name][part] = array
                else:
                    values[key] = array if array.ndim else array.item()
        values["chosen"] = Chosen(**json.loads(values["chosen"]))
        return cls(samples={name: Sampled(**parts) for name, parts in sample_parts.items()}, **values)


@dataclass(frozen=True)
class Steady:
    """The batches `start:stop` of a window, over which the rate is taken.

    They are `cycles` whole epochs or refills, as `basis` says. With the basis "window" they are all its batches.
    """

    start: int
    stop: int
    basis: Literal["epochs", "refills", "window"]
    cycles: int

    def is_too_short(self, window_seconds: float, first_batch_seconds: float) -> bool:
        """Whether the window held too few cycles for its rate to be trusted."""
        if self.basis == "epochs":
            return False
        # A window that lies wholly inside one buffer looks even. The wait for the first batch gives it away.
        return self.cycles < _ENOUGH_REFILLS or bool(window_seconds < first_batch_seconds)


def cuts_between(epochs: NDArray[np.int64], *, at_start: bool, at_end: bool) -> NDArray[np.int64]:
    """The cuts between epochs, given each batch's. The window's start and end count if an epoch did so there."""
    cuts = [0] * at_start + (np.flatnonzero(np.diff(epochs)) + 1).tolist() + [len(epochs)] * at_end
    return np.array(cuts, np.int64)


def find_steady(ends: NDArray[np.float64], epoch_cuts: NDArray[np.int64]) -> Steady:
    """Choose whole epochs if they span enough of the window, or else whole refills, or else the whole window.

    `ends` is when each batch was done. A cut `i` is the moment between batch `i - 1` and batch `i`.
    """
    moments = np.r_[0, ends]
    candidates: list[tuple[Literal["epochs", "refills"], NDArray[np.int64]]] = [
        ("epochs", epoch_cuts),
        ("refills", _refill_cuts(np.diff(moments))),
    ]
    for basis, cuts in candidates:
        if len(cuts) > 1 and moments[cuts[-1]] - moments[cuts[0]] >= _LEAST_COVERAGE * moments[-1]:
            return Steady(int(cuts[0]), int(cuts[-1]), basis, len(cuts) - 1)
    return Steady(0, len(ends), "window", 0)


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


def _refill_cuts(latencies: NDArray[np.float64]) -> NDArray[np.int64]:
    """The cuts just after each batch that had to be waited for, when nothing fetched earlier is left in the loader.

    A batch was waited for if it took at least half as long as a yardstick.
    The yardstick is the latency above which a fifth of the time was spent. It is a refill's in a bursty loader and
    about any batch's in an even one, and batches drained from a full queue fall far below it in both.
    """
    slowest_first = np.sort(latencies)[::-1]
    time_so_far = np.cumsum(slowest_first)
    yardstick = slowest_first[np.searchsorted(time_so_far, _SLOW_SHARE * latencies.sum())]
    return np.flatnonzero(latencies >= yardstick / 2) + 1


def _steady(record: Record) -> Steady:
    epochs = record.epochs[record.window]
    ends_with_epoch = epochs[-1] in record.finished_epochs and record.batches_of(epochs[-1]).stop == record.window.stop
    cuts = cuts_between(epochs, at_start=bool(record.starts_with_epoch), at_end=bool(ends_with_epoch))
    return find_steady(record.ends, cuts)


def _too_short(record: Record, steady: Steady) -> bool:
    return steady.is_too_short(record.ends[-1], record.first_batch_seconds)
