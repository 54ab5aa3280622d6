"""A pass over all of a source's values, for the formats that must know them before they write any."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bench.cells.matrix import Block
from bench.cells.source import Source
from bench.stores.contents import pieces

_NARROWEST_FIRST = ("uint8", "int8", "uint16", "int16", "uint32", "int32", "float32")  # SciPy has no float16.


@dataclass(frozen=True)
class Survey:
    """`dtype` is the narrowest that loses nothing, and `row_lengths` counts each row's stored values."""

    dtype: np.dtype[Any]
    row_lengths: NDArray[np.int32]


def survey(source: Source) -> Survey:
    """Read the whole source, and find the narrowest type for its values and the length of each row."""
    lengths = np.full(source.shape[0], source.shape[1], np.int32)

    def blocks() -> Iterator[Block]:
        for rows in pieces(source):
            block = source.take(rows)
            if source.sparse:
                lengths[rows] = np.diff(block.indptr)
            yield block

    return Survey(narrowest_dtype(source, blocks()), lengths)


def narrowest_dtype(source: Source, blocks: Iterable[Block]) -> np.dtype[Any]:
    """The narrowest type that holds all values of these blocks, which are the source's rows."""
    candidates = [np.dtype(name) for name in _NARROWEST_FIRST if np.dtype(name).itemsize <= source.dtype.itemsize]
    for block in blocks:
        values = block.data if source.sparse else block
        if values.size and candidates:
            candidates = _lossless(values, candidates)
    return candidates[0] if candidates else source.dtype


def _lossless(values: NDArray[Any], dtypes: list[np.dtype[Any]]) -> list[np.dtype[Any]]:
    """Those of `dtypes` that hold every one of the values exactly."""
    low, high = values.min().item(), values.max().item()
    are_integers = values.dtype.kind != "f" or np.array_equal(np.trunc(values), values)

    def holds(dtype: np.dtype[Any]) -> bool:
        if dtype.kind != "f":
            return bool(are_integers and np.iinfo(dtype).min <= low and high <= np.iinfo(dtype).max)
        if dtype == values.dtype:
            return True
        with np.errstate(all="ignore"):
            return np.array_equal(values.astype(dtype).astype(values.dtype), values, equal_nan=True)

    return [dtype for dtype in dtypes if holds(dtype)]
