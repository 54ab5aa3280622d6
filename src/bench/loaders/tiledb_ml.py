"""TileDB-ML: reads slabs of an x and a y array in order, and shuffles single rows in a buffer."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Literal, Self

import numpy as np

from bench.cells.batch import Batch
from bench.config import Count, Positive
from bench.contracts import Epochs, Footprint, Request, Stored, Unsupported
from bench.loaders.base import Loader
from bench.loaders.frameworks import Framework, from_tensorflow, tensorflow_on_the_host, worker_arguments
from bench.loaders.rows import LabelCodes, dense_row_bytes, rank_range
from bench.writers.tiledb import COLUMNS, KeyedArray, context

_MIB = 2**20
_BUFFER_ROWS = 16_384
_KINDS = {"dense": "DENSE", "csr": "SPARSE_CSR", "coo": "SPARSE_COO"}


@dataclass(frozen=True)
class TileDBML(Loader):
    framework: Framework = "pytorch"
    tensor_kind: Literal["dense", "csr", "coo"] | None = None
    shuffle_buffer_size: Positive | None = None
    prefetch: Positive = 2
    num_workers: Count = 0
    total_budget_mb: Positive = 256
    init_buffer_mb: Positive = 32

    formats: ClassVar[tuple[str, ...]] = ("tiledb",)
    streams: ClassVar[bool] = True

    @property
    def requires(self) -> tuple[str, ...]:  # type: ignore[override]
        return "tiledb-ml", "tiledb", "torchdata" if self.framework == "pytorch" else "tensorflow"

    @property
    def extra(self) -> str:  # type: ignore[override]
        return "tiledb" if self.framework == "pytorch" else "tiledb,tensorflow"

    def resolve(self, stored: Stored, request: Request) -> Self:
        sparse = stored.details.get("sparse", stored.sparse)
        uses_torch = self.framework == "pytorch"
        has_csr = uses_torch and len(stored.item_shape) < 2
        if self.tensor_kind:
            kind = self.tensor_kind
        elif sparse:
            kind = "csr" if has_csr else "coo"
        else:
            kind = "dense"
        if kind != "dense" and not sparse:
            raise Unsupported("TileDB-ML makes sparse batches only from a sparse array. Use loader.tensor_kind=dense.")
        if kind == "csr" and not has_csr:
            raise Unsupported("TileDB-ML makes CSR batches only of a matrix, for PyTorch. Use loader.tensor_kind=coo.")
        if uses_torch and self.num_workers and kind != "dense":
            raise Unsupported("TileDB-ML has torch workers only for dense batches. Use loader.tensor_kind=dense.")
        return replace(self, tensor_kind=kind, shuffle_buffer_size=self.shuffle_buffer_size or _BUFFER_ROWS)

    def footprint(self, stored: Stored, request: Request) -> Footprint:
        row_bytes = stored.row_bytes if self.tensor_kind != "dense" else max(stored.row_bytes, dense_row_bytes(stored))
        buffer_rows = min(stored.shape[0], self.shuffle_buffer_size or 0) if request.shuffle else 0
        process_bytes = buffer_rows * row_bytes + 2 * self.total_budget_mb * _MIB
        return Footprint(
            workers=self.num_workers, memory_bytes=max(1, self.num_workers) * process_bytes, row_bytes=row_bytes
        )

    @contextmanager
    def open(self, stored: Stored, request: Request) -> Iterator[Epochs]:
        import tiledb
        from tiledb.ml.readers.types import ArrayParams, TensorKind

        ctx = context(
            {"sm.mem.total_budget": self.total_budget_mb * _MIB, "py.init_buffer_bytes": self.init_buffer_mb * _MIB}
        )
        x_path, y_path = stored.paths
        x = KeyedArray(x_path, stored.details["x_key_dim"], ctx)
        y = KeyedArray(y_path, stored.details["y_key_dim"], ctx)
        attribute, to_codes = _label_attribute(y, stored)
        rank_rows = rank_range(x.shape[0], request)
        shard = slice(x.origin[0] + rank_rows.start, x.origin[0] + rank_rows.stop - 1)  # TileDB includes the end.
        arrays = (
            ArrayParams(
                x.array,
                x.key_dim,
                dim_selectors={x.dims[0]: shard},
                tensor_kind=TensorKind[_KINDS[self.tensor_kind or "dense"]],
            ),
            # y's coordinates are the row numbers, which the library does not otherwise return.
            ArrayParams(y.array, y.key_dim, (y.dims[0], attribute), {y.dims[0]: shard}),
        )
        one_pass = self._torch(arrays, request) if self.framework == "pytorch" else self._tensorflow(arrays, request)

        def batches(epoch: int) -> Iterator[Batch]:
            for x_attributes, (keys, y_values) in one_pass():
                matrix, *others = x_attributes if stored.extras else [x_attributes]
                # If y has several dimensions, each row's key is repeated for every value of the row.
                row_keys = np.asarray(keys).reshape(len(keys), -1)[:, 0]
                rows = row_keys.astype(np.int64) - y.origin[0]
                labels = to_codes(np.asarray(y_values)) if stored.label else None
                extras = dict(zip(stored.extras, others, strict=True))
                if len(y.shape) > 1:
                    extras["y"] = y_values
                yield Batch(matrix, rows, labels, extras)

        tiledb.stats_enable()
        with x.array, y.array:
            yield batches
        (request.artifacts / "tiledb-stats.json").write_text(tiledb.stats_dump(print_out=False, json=True))

    def _torch(self, arrays: tuple[Any, Any], request: Request) -> Callable[[], Iterable[Any]]:
        from tiledb.ml.readers.pytorch import PyTorchTileDBDataLoader

        import bench.loaders.flatmap  # noqa: F401 (registers a datapipe that TileDB-ML needs)

        loader = PyTorchTileDBDataLoader(
            *arrays,
            shuffle_buffer_size=self.shuffle_buffer_size if request.shuffle else 0,
            batch_size=request.batch_size,
            drop_last=request.drop_last,
            # A forked child would wait for TileDB's threads, which it does not have.
            **worker_arguments(self.num_workers, prefetch_factor=self.prefetch, multiprocessing_context="spawn"),
        )
        return lambda: loader

    def _tensorflow(self, arrays: tuple[Any, Any], request: Request) -> Callable[[], Iterable[Any]]:
        tf = tensorflow_on_the_host()
        from tiledb.ml.readers.tensorflow import TensorflowTileDBDataset

        dataset = TensorflowTileDBDataset(*arrays, num_workers=self.num_workers)
        if request.shuffle:
            dataset = dataset.shuffle(self.shuffle_buffer_size, request.seed)
        dataset = dataset.batch(request.batch_size, request.drop_last).prefetch(self.prefetch)
        return lambda: (tf.nest.map_structure(from_tensorflow, batch) for batch in dataset)


def _label_attribute(y: KeyedArray, stored: Stored) -> tuple[str, Callable[[Any], Any]]:
    """The attribute of y to read, and a function that turns its values into label codes.

    In a store that this project wrote, the values are codes already. In a user's array they are the labels themselves.
    """
    if COLUMNS in y.array.meta:
        index = y.array.meta[COLUMNS].splitlines().index(stored.label) if stored.label else 0
        return f"c{index}", np.asarray
    codes = LabelCodes(stored)

    def to_codes(values: Any) -> Any:
        distinct, positions = np.unique(values, return_inverse=True)
        return np.array([codes.of(value) for value in distinct])[positions]

    return next(iter(y.dtypes)), to_codes
