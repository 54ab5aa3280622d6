"""What one rank of a trial leaves behind. The timed process writes it, and everything else is computed from it."""

from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class Record:
    # For each batch, warm-up included.
    epochs: NDArray[np.int64]
    sizes: NDArray[np.int64]  # Rows of x.
    numbered: NDArray[np.int64]  # Row numbers that came with it.
    # For each batch of the timed window, which starts with batch number `window_start`.
    window_start: int
    ends: NDArray[np.float64]  # Seconds since the clock started.
    fetch: NDArray[np.float64]
    transfer: NDArray[np.float64]
    densify: NDArray[np.float64]
    step: NDArray[np.float64]
    # For each row.
    rows: NDArray[np.int64]
    labels: NDArray[np.int64]
    # The non-zeros of the sampled rows: which of `sampled_rows`, which column, and the value.
    sampled_rows: NDArray[np.int64]
    sampled_where: NDArray[np.int64]
    sampled_values: NDArray[np.float32]
    sampled_widths: NDArray[np.int64]

    finished_epochs: NDArray[np.int64]
    starts_with_epoch: bool
    layout: str
    first_batch_seconds: float
    open_seconds: float = 0.0

    @property
    def window(self) -> slice:
        return slice(self.window_start, self.window_start + len(self.ends))

    def batches_of(self, epoch: int) -> slice:
        return slice(*np.searchsorted(self.epochs, [epoch, epoch + 1]))

    def rows_of(self, epoch: int) -> NDArray[np.int64]:
        batches = self.batches_of(epoch)
        return self.rows[self.sizes[: batches.start].sum() : self.sizes[: batches.stop].sum()]

    def save(self, path: Path) -> None:
        arrays: dict[str, Any] = {field.name: getattr(self, field.name) for field in fields(self)}
        np.savez(path, **arrays)

    @classmethod
    def load(cls, path: Path) -> Self:
        with np.load(path) as saved:
            return cls(**{name: array if array.ndim else array.item() for name, array in saved.items()})
