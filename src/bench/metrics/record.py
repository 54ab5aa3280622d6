"""What one rank of a trial leaves behind. The timed process writes it, and everything else is computed from it."""

from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray


class Sampled(NamedTuple):
    """The non-zeros of some delivered rows: which of `rows` and which column, and the value."""

    rows: NDArray[np.int64]
    where: NDArray[np.int64]
    values: NDArray[np.float32]
    widths: NDArray[np.int64]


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
    samples: dict[str, Sampled]  # For x, and for each of the extras.

    finished_epochs: NDArray[np.int64]
    starts_with_epoch: bool
    layout: str
    first_batch_seconds: float
    open_seconds: float = 0.0
    # How the batches reached the device, as in `Delivery` and `Finish`.
    passed_through: bool = True
    copied_bytes: int = 0
    densifier: str = ""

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
        samples = arrays.pop("samples")
        arrays |= {f"{part}:{name}": array for name, own in samples.items() for part, array in own._asdict().items()}
        np.savez(path, **arrays)

    @classmethod
    def load(cls, path: Path) -> Self:
        with np.load(path) as saved:
            names = [key.removeprefix("rows:") for key in saved if key.startswith("rows:")]
            samples = {name: Sampled(*(saved[f"{part}:{name}"] for part in Sampled._fields)) for name in names}
            plain = {key: array if (array := saved[key]).ndim else array.item() for key in saved if ":" not in key}
        return cls(samples=samples, **plain)
