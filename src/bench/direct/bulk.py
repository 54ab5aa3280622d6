"""Read a whole matrix once, on all cores and without changing a value, as a conversion does."""

from collections.abc import Generator, Iterable
from contextlib import closing
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bench.allocation import limits
from bench.cells.anndata_source import AnnDataSource
from bench.cells.matrix import Rows
from bench.direct.fill.buffers import FLOAT32, Buffers
from bench.direct.fill.collection import Collection
from bench.direct.fill.pipeline import X, read_batches
from bench.direct.order.block_shuffle import Fill
from bench.direct.order.sizes import MOST_THREADS


def read_buffers(
    source: AnnDataSource, columns: NDArray[np.intp] | None, buffers: Iterable[Rows], piece_rows: int
) -> Generator[Any]:
    """Each buffer's rows in the order given, in pieces. A piece is an array, or has the arrays of SciPy's CSR."""
    dtype = FLOAT32 if np.can_cast(source.dtype, FLOAT32) else source.dtype
    collection = Collection(source, columns, dtype=dtype)
    matrices = {X: (collection, Buffers(source, collection.width, dtype, narrow_indices=True))}
    fills = (Fill(rows, [*range(0, len(rows), piece_rows), len(rows)], ends_batch=True) for rows in buffers)
    with closing(read_batches(matrices, fills, min(limits().cpus, MOST_THREADS))) as batches:
        for batch in batches:
            yield batch.x
