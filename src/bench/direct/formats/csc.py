"""Read stretches of a CSC matrix's values. It has no rows to read: `fill/transposing.py` makes those."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bench.cells.part import Part
from bench.direct.formats.chunked_array import Fetch
from bench.direct.formats.routes import stored_arrays
from bench.direct.kernels.gather import Spans
from bench.direct.kernels.sending import Copy, send_from
from bench.direct.storage.base import ReadStep


class OpenColumns:
    """A file's matrix, for as long as it is transposed. For thousands of files, their indptr would take gigabytes.

    `chunk_values` is how many values must be decoded to get at one.
    """

    def __init__(self, part: Part) -> None:
        self._matrix, self._n_obs = part.matrix(), part.n_obs
        self.indptr = self._matrix.checked_indptr()
        stored = stored_arrays(part)
        self._arrays = [bands.arrays[0] for bands in stored.bands] if stored else []
        self.chunk_values = max((array.chunk_length for array in self._arrays if array.codec), default=1)

    def steps(
        self, start: int, stop: int, values: NDArray[Any], rows: NDArray[np.int32], fetch: Fetch
    ) -> Iterator[ReadStep]:
        """The steps that copy these values and their rows, and check that the rows exist."""
        destinations = Copy(values, used_soon=True), Copy(rows, self._n_obs, np.zeros(1, bool), used_soon=True)
        if not self._arrays:
            yield ReadStep(partial(self._read_slowly, start, stop, destinations))
            return
        for array, destination in zip(self._arrays, destinations, strict=True):
            yield from array.steps(_span(start, stop), destination, fetch)

    def _read_slowly(self, start: int, stop: int, destinations: tuple[Copy, Copy]) -> None:
        for array, destination in zip(self._matrix.stored_between(start, stop), destinations, strict=True):
            send_from(array, _span(0, stop - start), destination)


def _span(start: int, stop: int) -> Spans:
    return Spans(np.array([start]), np.array([stop]), np.array([0]))
