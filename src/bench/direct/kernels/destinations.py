"""What is done with stored values once they are in memory. Each kind holds the last arguments of a compiled loop."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numba.extending import overload
from numpy.typing import NDArray

from bench.direct.kernels.cutting import find_genes, pick_columns, pick_values
from bench.direct.kernels.gather import Segments, Spans, cut_at_chunks, gather

_NO_FLAG, NO_TOTALS = np.zeros(1, bool), np.zeros(0)


class Copy(NamedTuple):
    out: NDArray[Any]
    limit: int = 0
    unsorted: NDArray[np.bool_] = _NO_FLAG
    totals: NDArray[np.float64] = NO_TOTALS
    used_soon: bool = False


class FindGenes(NamedTuple):
    is_wanted: NDArray[np.uint8]
    new_columns: NDArray[np.int32]
    origins: NDArray[Any]
    columns: NDArray[Any]
    counts: NDArray[np.int64]


class PickValues(NamedTuple):
    origins: NDArray[Any]
    values: NDArray[Any]
    counts: NDArray[np.int64]
    totals: NDArray[np.float64]


class PickColumns(NamedTuple):
    wanted: NDArray[np.int64]
    new_columns: NDArray[np.int64]
    out: NDArray[Any]
    totals: NDArray[np.float64]


Destination: TypeAlias = Copy | FindGenes | PickValues | PickColumns

_LOOPS = {Copy: gather, FindGenes: find_genes, PickValues: pick_values, PickColumns: pick_columns}


def send(
    raw: NDArray[np.uint8], positions: NDArray[np.int64], segments: Segments, fill: NDArray[Any], to: Destination
) -> None:
    """Run the destination's loop on these segments. `gather` explains the other arguments."""
    _LOOPS[type(to)](raw, positions, segments, fill, *to)


@overload(send, strict=False)  # type: ignore[untyped-decorator]
def _send_in_compiled_code(raw: Any, positions: Any, segments: Any, fill: Any, to: Any) -> Any:
    loop = _LOOPS[to.instance_class]
    # numba 0.68 unpacks only plain tuples, which a slice is.
    return lambda raw, positions, segments, fill, to: loop(raw, positions, segments, fill, *to[:])


def send_from(values: NDArray[Any], spans: Spans, to: Destination) -> None:
    """Send spans of an array in memory, which counts as one chunk. So the spans may come in any order."""
    segments = cut_at_chunks(*spans, max(1, len(values)))
    raw = np.frombuffer(values.data.toreadonly(), np.uint8)
    send(raw, segments["start"] * values.itemsize, segments, np.zeros(1, values.dtype), to)


@dataclass(frozen=True)
class Room:
    """Where one thread puts its rows, and what the compiled loops note meanwhile. `find_genes` explains `origins`.

    `totals` has an item for each row, or none if they are not wanted.
    """

    values: NDArray[Any]
    indices: NDArray[Any]
    totals: NDArray[np.float64]
    origins: NDArray[Any] | None = None
    used_soon: bool = False
    unsorted: NDArray[np.bool_] = field(default_factory=lambda: np.zeros(1, bool))
    counts: NDArray[np.int64] = field(default_factory=lambda: np.zeros(2, np.int64))
