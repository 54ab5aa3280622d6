"""What is done with stored values once they are in memory. Each kind holds the last arguments of a compiled loop."""

from typing import Any, NamedTuple

import numpy as np
from numba.extending import overload
from numpy.typing import NDArray

from bench.direct.kernels.cutting import find_genes, pick_columns, pick_values
from bench.direct.kernels.gather import Segments, Spans, cut_at_chunks, gather

_NO_FLAG = np.zeros(1, bool)


class Copy(NamedTuple):
    out: NDArray[Any]
    limit: int = 0
    unsorted: NDArray[np.bool_] = _NO_FLAG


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


class PickColumns(NamedTuple):
    wanted: NDArray[np.int64]
    new_columns: NDArray[np.int64]
    out: NDArray[Any]


type Destination = Copy | FindGenes | PickValues | PickColumns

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


class Room:
    """Where one thread puts its rows, and what the compiled loops note meanwhile. `find_genes` explains `origins`."""

    def __init__(self, values: NDArray[Any], indices: NDArray[Any], origins: NDArray[Any] | None = None) -> None:
        self.values, self.indices, self.origins = values, indices, origins
        self.unsorted = np.zeros(1, bool)
        self.counts = np.zeros(2, np.int64)
