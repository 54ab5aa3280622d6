"""The compiled steps on memory that several threads and processes change at once. They take no lock, so a process that
is killed can hold none.
"""

from typing import Any

import numba
import numpy as np
from numba.extending import intrinsic
from numpy.typing import NDArray

from bench.direct.kernels.gather import Numbers


@intrinsic  # type: ignore[untyped-decorator]
def _add_atomically(_: Any, counter: Any, amount: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        address = context.make_array(counter)(context, builder, arguments[0]).data
        return builder.atomic_rmw("add", address, arguments[1], "seq_cst")

    return numba.int64(counter, numba.int64), generate


@numba.njit(cache=True)  # type: ignore[untyped-decorator]
def add_to(counter: Numbers, amount: int) -> int:
    """Add to `counter[0]`, and return what it was before."""
    return int(_add_atomically(counter, amount))


@numba.njit(cache=True)  # type: ignore[untyped-decorator]
def claim_rows(rows: Numbers, offsets: Numbers, owners: NDArray[np.int32], process: int) -> Numbers:
    """Become the owner of those rows that have neither an owner nor an offset, and return them.

    Two processes may both get a row, if they ask within the same nanoseconds. It is then only read twice.
    """
    claimed, count = np.empty_like(rows), 0
    for row in rows:
        if not owners[row] and not offsets[row]:
            owners[row], claimed[count] = process, row
            count += 1
    return claimed[:count]
