"""What one rank of a trial leaves behind. The timed process writes it, and everything else is computed from it."""

from collections import defaultdict
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray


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
        arrays: dict[str, Any] = {field.name: getattr(self, field.name) for field in fields(self)}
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
        return cls(samples={name: Sampled(**parts) for name, parts in sample_parts.items()}, **values)
