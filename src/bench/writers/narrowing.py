"""The narrowest type that holds some values without loss."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

_NARROWEST_FIRST = ("uint8", "int8", "uint16", "int16", "uint32", "int32", "float32")  # SciPy has no float16.


def narrowest_dtype(widest: np.dtype[Any], arrays: Iterable[NDArray[Any]]) -> np.dtype[Any]:
    """`widest` is known to hold them all."""
    candidates = [np.dtype(name) for name in _NARROWEST_FIRST if np.dtype(name).itemsize <= widest.itemsize]
    for values in arrays:
        if values.size and candidates:
            candidates = _lossless(values, candidates)
    return candidates[0] if candidates else widest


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
