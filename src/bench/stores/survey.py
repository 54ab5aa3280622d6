"""A pass over all of a source's values, for the formats that must know them before they write any."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bench.cells.source import Source
from bench.stores.contents import pieces
from bench.writers.narrowing import narrowest_dtype


@dataclass(frozen=True)
class Survey:
    """`dtype` is the narrowest that loses nothing, and `row_lengths` counts each row's stored values."""

    dtype: np.dtype[Any]
    row_lengths: NDArray[np.int32]


def survey(source: Source) -> Survey:
    """Read the whole source, and find the narrowest type for its values and the length of each row."""
    lengths = np.full(source.shape[0], source.shape[1], np.int32)

    def values() -> Iterator[NDArray[Any]]:
        for rows in pieces(source):
            block = source.take(rows)
            if source.sparse:
                lengths[rows] = np.diff(block.indptr)
            yield block.data if source.sparse else block

    return Survey(narrowest_dtype(source.dtype, values()), lengths)
