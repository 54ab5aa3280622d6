"""Read many rows at once and without changing a value: for a conversion, or as the blocks of a dask array."""

import functools
import importlib.metadata
import threading
import uuid
from collections.abc import Generator, Iterable
from contextlib import closing
from typing import Any

import numpy as np
import scipy.sparse as sp
from packaging.version import Version

from bench.allocation import limits
from bench.cells.atlas import Atlas
from bench.cells.errors import InputError
from bench.cells.matrix import Block, Rows
from bench.direct.fill.buffers import FLOAT32, Buffers
from bench.direct.fill.collection import Collection
from bench.direct.fill.pipeline import X, read_batches
from bench.direct.order.block_shuffle import Fill
from bench.direct.order.sizes import MOST_THREADS

_BLOCK_VALUES = 2**23
_CSC_BLOCK_VALUES = 2**26  # Each block of such a file takes a pass over all of it.
_opening = threading.Lock()


def read_buffers(atlas: Atlas, buffers: Iterable[Rows], piece_rows: int) -> Generator[Any]:
    """Each buffer's rows in the order given, in pieces. A piece is an array, or has the arrays of SciPy's CSR."""
    dtype = FLOAT32 if np.can_cast(atlas.dtype, FLOAT32) else atlas.dtype
    matrices = {X: (Collection(atlas, dtype=dtype), Buffers(atlas, atlas.shape[1], dtype, narrow_indices=True))}
    fills = (Fill(atlas.in_files(rows), [*range(0, len(rows), piece_rows), len(rows)], True) for rows in buffers)
    with closing(read_batches(matrices, fills, min(limits().cpus, MOST_THREADS))) as batches:
        for batch in batches:
            yield batch.x


def as_dask_array(atlas: Atlas) -> Any:
    """Its blocks are whole rows, as scanpy needs them."""
    try:
        import dask
        import dask.array
    except ImportError:
        raise InputError('to_anndata() needs dask. Run: pip install "dask[array]"') from None

    keep_scanpy_out_of_core()
    name = f"atlas-{uuid.uuid4().hex}"
    reader = dask.delayed(_BlockReader(atlas), name=f"open-{name}", traverse=False)  # So a worker gets it once.
    meta = sp.csr_matrix((0, 0), dtype=FLOAT32) if atlas.sparse else np.zeros((0, 0), FLOAT32)
    chunks = _block_lengths(atlas), (atlas.shape[1],)
    return dask.array.map_blocks(_read_block, reader, chunks=chunks, dtype=FLOAT32, meta=meta, name=name)


@functools.cache
def keep_scanpy_out_of_core() -> None:
    """scanpy 1.11 and 1.12 join all the blocks of a dask array to count each gene's cells, and to check for counts.

    1.13 does not, but needs Python 3.13. This gives the earlier ones the same results block by block.
    """
    installed = next(iter(importlib.metadata.distributions(name="scanpy")), None)
    if installed is None or not Version("1.11") <= Version(installed.version) < Version("1.13"):
        return
    import dask.array
    from scanpy._utils import axis_nnz, check_nonnegative_integers

    def count(x: Any, axis: int) -> Any:
        chunks = [(1,) * len(own) if number == axis else own for number, own in enumerate(x.chunks)]
        counts = x.map_blocks(
            lambda block: np.expand_dims(axis_nnz(block, axis=axis), axis),
            chunks=chunks,
            meta=np.zeros((0, 0), np.int64),
        )
        return counts.sum(axis=axis)

    def check(x: Any) -> Any:
        meta = np.zeros((0, 0), bool)
        return x.map_blocks(
            lambda block: np.array([[check_nonnegative_integers(block)]]), chunks=(1, 1), meta=meta
        ).all()

    axis_nnz.register(dask.array.Array, count)
    check_nonnegative_integers.register(dask.array.Array, check)


class _BlockReader:
    """Opens the files once in each process, when it first reads."""

    def __init__(self, atlas: Atlas) -> None:
        self._atlas = atlas
        self._opened: tuple[Collection, Buffers] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return _BlockReader, (self._atlas,)

    def read(self, start: int, stop: int) -> Block:
        atlas = self._atlas
        with _opening:
            self._opened = self._opened or (Collection(atlas), Buffers(atlas, atlas.shape[1], FLOAT32))
        fill = Fill(atlas.in_files(np.arange(start, stop)), [0, stop - start], ends_batch=True)
        [batch] = read_batches({X: self._opened}, [fill], threads=1)
        x = batch.x
        return sp.csr_matrix((x.data, x.indices, x.indptr), shape=x.shape) if atlas.sparse else x


def _read_block(reader: _BlockReader, block_info: Any) -> Block:
    return reader.read(*block_info[None]["array-location"][0])


def _block_lengths(atlas: Atlas) -> tuple[int, ...]:
    """Where the cells are in the files' order, no block has those of two files."""
    files = np.searchsorted(
        np.cumsum([part.n_obs for part in atlas.parts]), atlas.in_files(np.arange(len(atlas))), "right"
    )
    if (np.diff(files) < 0).any():
        runs = [(len(atlas), _BLOCK_VALUES / max(1, atlas.stored_per_row))]
    else:
        runs = []
        for part, length in zip(atlas.parts, np.bincount(files).tolist(), strict=False):
            values_per_row = max(1, part.n_values / part.n_obs, 0 if atlas.sparse else atlas.shape[1])
            runs.append((length, (_CSC_BLOCK_VALUES if part.layout == "csc" else _BLOCK_VALUES) / values_per_row))
    edges = [np.linspace(0, length, 1 + -int(-length // max(1, most))).astype(int) for length, most in runs]
    return tuple(np.concatenate(list(map(np.diff, edges))).tolist())
