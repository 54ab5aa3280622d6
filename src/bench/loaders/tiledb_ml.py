"""TileDB-ML: reads slabs of an x and a y array in order, and shuffles single rows in a buffer."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Literal, Self

import numpy as np

from bench.contracts import Batch, Epochs, Footprint, Request, Stored, Unsupported
from bench.io.anndata.frames import label_text
from bench.io.tiledb import COLUMNS, KeyedArray, context
from bench.loaders.base import Loader
from bench.loaders.frameworks import Framework, from_tensorflow, tensorflow_on_the_host
from bench.schema import Count, Positive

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
        sparse, torch = stored.details.get("sparse", stored.sparse), self.framework == "pytorch"
        has_csr = torch and len(stored.item_shape) < 2
        kind = self.tensor_kind or (("csr" if has_csr else "coo") if sparse else "dense")
        if kind != "dense" and not sparse:
            raise Unsupported("TileDB-ML makes sparse batches only from a sparse array. Use loader.tensor_kind=dense.")
        if kind == "csr" and not has_csr:
            raise Unsupported("TileDB-ML makes CSR batches only of a matrix, for PyTorch. Use loader.tensor_kind=coo.")
        if torch and self.num_workers and kind != "dense":
            raise Unsupported("TileDB-ML has torch workers only for dense batches. Use loader.tensor_kind=dense.")
        return replace(self, tensor_kind=kind, shuffle_buffer_size=self.shuffle_buffer_size or _BUFFER_ROWS)

    def footprint(self, stored: Stored, request: Request) -> Footprint:
        row_bytes = stored.row_bytes if self.tensor_kind != "dense" else max(stored.row_bytes, 4 * stored.shape[1])
        buffer = min(stored.shape[0], request.shuffle * (self.shuffle_buffer_size or 0)) * row_bytes
        each = buffer + 2**21 * self.total_budget_mb
        return Footprint(workers=self.num_workers, memory_bytes=max(1, self.num_workers) * each, row_bytes=row_bytes)

    @contextmanager
    def open(self, stored: Stored, request: Request) -> Iterator[Epochs]:
        import tiledb
        from tiledb.ml.readers.types import ArrayParams, TensorKind

        ctx = context(
            {"sm.mem.total_budget": self.total_budget_mb * 2**20, "py.init_buffer_bytes": self.init_buffer_mb * 2**20}
        )
        x, y = (
            KeyedArray(path, stored.details[key], ctx)
            for path, key in zip(stored.paths, ("x_key_dim", "y_key_dim"), strict=True)
        )
        attribute, to_codes = _label_of(y, stored)
        first, stop = (
            x.origin[0] + rank * x.shape[0] // request.world_size for rank in (request.rank, request.rank + 1)
        )
        shard = slice(first, stop - 1)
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
        loader = self._torch(arrays, request) if self.framework == "pytorch" else self._tensorflow(arrays, request)

        def batches(epoch: int) -> Iterator[Batch]:
            for xs, (keys, values) in loader():
                matrix, *others = xs if stored.extras else [xs]
                rows = np.asarray(keys).reshape(len(keys), -1)[:, 0].astype(np.int64) - y.origin[0]
                extras = dict(zip(stored.extras, others, strict=True)) | ({"y": values} if len(y.shape) > 1 else {})
                yield Batch(matrix, rows, to_codes(np.asarray(values)) if stored.label else None, extras)

        tiledb.stats_enable()
        with x.array, y.array:
            yield batches
        (request.artifacts / "tiledb-stats.json").write_text(tiledb.stats_dump(print_out=False, json=True))

    def _torch(self, arrays: tuple[Any, Any], request: Request) -> Callable[[], Iterable[Any]]:
        from tiledb.ml.readers.pytorch import PyTorchTileDBDataLoader

        import bench.loaders.flatmap  # noqa: F401

        # A forked child would wait for TileDB's threads, which it does not have.
        workers = {"prefetch_factor": self.prefetch, "persistent_workers": True, "multiprocessing_context": "spawn"}
        loader = PyTorchTileDBDataLoader(
            *arrays,
            shuffle_buffer_size=self.shuffle_buffer_size if request.shuffle else 0,
            batch_size=request.batch_size,
            drop_last=request.drop_last,
            num_workers=self.num_workers,
            **(workers if self.num_workers else {}),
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


def _label_of(y: KeyedArray, stored: Stored) -> tuple[str, Callable[[Any], Any]]:
    """The attribute of y to read. A store's holds codes, and a user's holds the labels themselves."""
    if COLUMNS in y.array.meta:
        return f"c{y.array.meta[COLUMNS].splitlines().index(stored.label) if stored.label else 0}", np.asarray
    codes = {None: -1} | {name: code for code, name in enumerate(stored.categories)}

    def to_codes(values: Any) -> Any:
        distinct, positions = np.unique(values, return_inverse=True)
        return np.array([codes[label_text(value)] for value in distinct])[positions]

    return next(iter(y.dtypes)), to_codes
