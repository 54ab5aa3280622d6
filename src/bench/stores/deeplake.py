"""A Deep Lake dataset. It has no sparse type, so a sparse row is two columns of varying length.

The functions at the end open one and make batches of its columns, for its loader too.
"""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import scipy.sparse as sp

from bench.cells.batch import Batch
from bench.cells.source import Source
from bench.contracts import Stored
from bench.datasets.base import Outline
from bench.stores.base import Read, Store
from bench.stores.contents import pieces
from bench.system.console import Advance

_CREDENTIALS = {
    "aws_access_key_id": "AWS_ACCESS_KEY_ID",
    "aws_secret_access_key": "AWS_SECRET_ACCESS_KEY",
    "aws_session_token": "AWS_SESSION_TOKEN",
    "endpoint_url": "AWS_ENDPOINT_URL",
}


@dataclass(frozen=True)
class DeepLake(Store):
    format: ClassVar[str] = "deeplake"
    requires: ClassVar[tuple[str, ...]] = ("deeplake",)
    extra: ClassVar[str] = "deeplake"
    packs: ClassVar[bool] = True  # Whether images are stored as PNG, and sparse rows stay sparse.

    def row_bytes(self, outline: Outline) -> int:
        if self.packs or not outline.sparse:
            return outline.row_bytes
        n_matrices = 1 + len(outline.extras)
        return n_matrices * outline.shape[1] * np.dtype(np.float32).itemsize

    def write(self, source: Source, columns: Sequence[str], folder: Path, advance: Advance) -> list[Path]:
        import deeplake
        from deeplake import types

        dataset = deeplake.create(str(folder / "dataset"))
        item_shape = source.item_shape or source.shape[1:]
        matrices = {"x": source, **source.extras}
        ragged = source.sparse and self.packs
        # Promoting with uint8 turns booleans into numbers.
        dtypes = {name: np.result_type(matrix.dtype, np.uint8) for name, matrix in matrices.items()}
        codes = {f"obs{index}": source.column(name).codes.astype(np.int32) for index, name in enumerate(columns)}
        dataset.add_column("row", types.Int64())
        for name in codes:
            dataset.add_column(name, types.Int32())
        for name, dtype in dtypes.items():
            if source.images and self.packs:
                dataset.add_column(name, types.Image(sample_compression="png"))
            elif ragged:
                dataset.add_column(name, types.Array(dtype.name, dimensions=1))
                dataset.add_column(f"{name}_indices", types.Array("int32", dimensions=1))
            else:
                dataset.add_column(name, types.Array(dtype.name, shape=list(item_shape)))
        dataset.metadata["columns"] = "\n".join(columns) + "\n"

        for rows in pieces(source, dense=not ragged):
            values: dict[str, Any] = {"row": rows, **{name: column[rows] for name, column in codes.items()}}
            for name, matrix in matrices.items():
                block = matrix.take(rows).astype(dtypes[name], copy=False)
                if ragged:
                    values[name] = np.split(block.data, block.indptr[1:-1])
                    values[f"{name}_indices"] = np.split(block.indices.astype(np.int32), block.indptr[1:-1])
                else:
                    values[name] = (block.toarray() if source.sparse else block).reshape(-1, *item_shape)
            dataset.append(values)
            advance(len(rows))
        dataset.commit()
        return [folder / "dataset"]

    @contextmanager
    def reader(self, stored: Stored) -> Iterator[Read]:
        dataset = open_dataset(stored.paths[0])

        def read(start: int, stop: int) -> Batch:
            columns = {name: dataset[name][start:stop] for name in ("row", *matrix_columns(stored))}
            return assemble(columns, stored)

        yield read


@dataclass(frozen=True)
class DeepLakeDense(DeepLake):
    """Plain arrays of one shape, which is all that Deep Lake's TensorFlow dataset reads."""

    format: ClassVar[str] = "deeplake_dense"
    packs: ClassVar[bool] = False


def open_dataset(path: Path) -> Any:
    """Open a dataset read-only. For S3, it gets the credentials and the endpoint from the environment."""
    import deeplake

    credentials = {key: os.environ[name] for key, name in _CREDENTIALS.items() if name in os.environ}
    use_credentials = credentials and str(path).startswith("s3://")
    return deeplake.open_read_only(str(path), creds=credentials if use_credentials else None)


def matrix_columns(stored: Stored) -> list[str]:
    """The names of the columns that hold `x` and the extras."""
    columns = []
    for name in ("x", *stored.extras):
        columns.append(name)
        if _is_ragged(stored):
            columns.append(f"{name}_indices")
    return columns


def assemble(columns: Mapping[str, Any], stored: Stored, label: str | None = None) -> Batch:
    """Make a batch of Deep Lake's columns, each of which has an item for each row."""

    def matrix(name: str) -> Any:
        if not _is_ragged(stored):
            return np.stack(columns[name]) if isinstance(columns[name], list) else columns[name]
        indptr = np.r_[0, np.cumsum([len(row) for row in columns[name]])]
        values = np.concatenate(list(columns[name]))
        indices = np.concatenate(list(columns[f"{name}_indices"]))
        return sp.csr_matrix((values, indices, indptr), shape=(len(indptr) - 1, stored.shape[1]))

    labels = np.asarray(columns[label], np.int64) if label else None
    return Batch(matrix("x"), np.asarray(columns["row"]), labels, {name: matrix(name) for name in stored.extras})


def _is_ragged(stored: Stored) -> bool:
    """Whether each row is stored as its non-zero values, with their indices in a second column."""
    return stored.sparse and stored.format == "deeplake"
