"""What a loader yields."""

from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from dataclasses import dataclass, fields
from itertools import chain, islice
from typing import Any

from bench.cells.errors import InputError


@dataclass(slots=True)  # Not frozen, since Lightning sets the fields of a batch that it moves.
class Batch:
    """One batch, as the library gave it.

    Attributes
    ----------
    x
        Two or more dimensions: NumPy, SciPy, torch, CuPy or anything with DLPack, on the host or the device.
    rows
        The int64 number of each row in the source, counted through its files in order. A loader must give them.
    labels
        The int64 position of each row's label in `Stored.categories`, or -1 where it is missing.
    extras
        Further arrays, delivered to the device like `x`. Those whose names start with "obs/" keep their dtypes.
    """

    x: Any
    rows: Any = None  # So that `checked_epoch` can say what is missing, and why.
    labels: Any = None
    extras: Mapping[str, Any] | None = None


def checked_epoch(epochs: Callable[[int], Iterable[Batch]], epoch: int) -> Iterator[Batch]:
    """A loader's batches, of which the first must be a `Batch` with rows. The rest pass unseen, since they are timed.

    It is a generator, so that starting the epoch counts towards fetching the first.
    """
    batches = epochs(epoch)
    if not isinstance(batches, Generator):
        batches = chain(batches)  # Some iterables would start over in the second of the loops below.
    yield from map(_checked, islice(batches, 1))
    yield from batches


def _checked(batch: Batch) -> Batch:
    if not all(hasattr(batch, field.name) for field in fields(Batch)):
        fault = f"The loader's batch is of type {type(batch).__name__}"
    elif batch.rows is None:
        fault = "The loader's Batch has no rows"
    else:
        return batch
    raise InputError(
        f"{fault}. Yield bench.Batch(x, rows), where rows has each row's number in the dataset. "
        "The audit needs these numbers to check what was delivered."
    )
