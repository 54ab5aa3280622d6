"""A pass over all of a source's values, for the formats that must know them before they write any."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bench.datasets.source import Source
from bench.stores.contents import pieces

_NARROWEST_FIRST = ("uint8", "int8", "uint16", "int16", "uint32", "int32", "float32")  # SciPy has no float16.


@dataclass(frozen=True)
class Survey:
    """`dtype` is the narrowest that loses nothing, and `row_lengths` counts each row's stored values."""

    dtype: np.dtype[Any]
    row_lengths: NDArray[np.int32]


def survey(source: Source) -> Survey:
    fitting = [np.dtype(name) for name in _NARROWEST_FIRST if np.dtype(name).itemsize <= source.dtype.itemsize]
    lengths = np.full(source.shape[0], source.shape[1], np.int32)
    for rows in pieces(source):
        block = source.take(rows)
        if source.sparse:
            lengths[rows] = np.diff(block.indptr)
        values = block.data if source.sparse else block
        if values.size and fitting:
            fitting = _lossless(values, fitting)
    return Survey(fitting[0] if fitting else source.dtype, lengths)


def _lossless(values: NDArray[Any], dtypes: list[np.dtype[Any]]) -> list[np.dtype[Any]]:
    low, high = values.min().item(), values.max().item()
    whole = values.dtype.kind != "f" or np.array_equal(np.trunc(values), values)

    def holds(dtype: np.dtype[Any]) -> bool:
        if dtype.kind != "f":
            return bool(whole and np.iinfo(dtype).min <= low and high <= np.iinfo(dtype).max)
        with np.errstate(all="ignore"):
            return dtype == values.dtype or np.array_equal(values.astype(dtype).astype(values.dtype), values, True)

    return list(filter(holds, dtypes))
