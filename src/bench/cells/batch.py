"""What a loader yields."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(slots=True)  # Not frozen, since Lightning sets the fields of a batch that it moves.
class Batch:
    """One batch, as the library gave it.

    Attributes
    ----------
    x
        Two or more dimensions: NumPy, SciPy, torch, CuPy or anything with DLPack, on the host or the device.
    rows
        The int64 number of each row in the source, counted through its files in order.
    labels
        The int64 position of each row's label in `Stored.categories`, or -1 where it is missing.
    extras
        Further arrays, delivered to the device like `x`. Those whose names start with "obs/" keep their dtypes.
    """

    x: Any
    rows: Any
    labels: Any = None
    extras: Mapping[str, Any] | None = None
