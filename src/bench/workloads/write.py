"""Write the dataset, from memory and in order, to a new store. An epoch is one whole store, flushed to disk."""

import copy
import json
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import ClassVar, Self

import numpy as np
import scipy.sparse as sp

from bench.contracts import Batch, Epochs, Footprint, Invalid, Request, Stored, Unsupported
from bench.datasets.source import Source
from bench.io.anndata.matrix import Block
from bench.io.disk import flush, size_on_disk
from bench.stores.contents import pieces
from bench.stores.prepare import Data
from bench.workloads.stand_in import StoreAsLoader


@dataclass(frozen=True)
class Write:
    warmup_seconds: ClassVar[float] = 0
    model: ClassVar[None] = None
    reads_store: ClassVar[bool] = False

    def as_loader(self, data: Data) -> "_Writer":
        return _Writer(data)


@dataclass(frozen=True)
class _Writer(StoreAsLoader):
    streams: ClassVar[bool] = True

    def resolve(self, stored: Stored, request: Request) -> Self:
        if request.world_size > 1:
            raise Unsupported("workload=write has one writer. Use hardware.ranks=1.")
        return self

    def footprint(self, stored: Stored, request: Request) -> Footprint:
        return Footprint(memory_bytes=3 * stored.shape[0] * stored.row_bytes)

    @contextmanager
    def open(self, stored: Stored, request: Request) -> Iterator[Epochs]:
        data, store, rows = self.data, self.data.store, np.arange(stored.shape[0])
        held = _in_memory(data.dataset.source(data.cache))
        scratch = data.cache.draft(f"write-{uuid.uuid4().hex[:16]}")
        written: list[tuple[Path, ...]] = []

        def write(epoch: int) -> Iterator[Batch]:
            (folder := scratch / str(epoch)).mkdir(parents=True)
            written.append(tuple(store.write(held, data.outline.columns, folder, lambda amount: None)))
            flush(folder)
            yield Batch(held.take(rows), rows)

        try:
            yield write
            details = getattr(store, "details", {})
            self._read_back(held, replace(stored, paths=written[-1], row_column=store.row_column, details=details))
            metrics = {"store_size_mb": size_on_disk(written[-1]) / 1e6}
            (request.artifacts / "metrics.json").write_text(json.dumps(metrics))
        finally:
            shutil.rmtree(scratch, ignore_errors=True)

    def _read_back(self, held: Source, stored: Stored) -> None:
        seen = np.zeros(stored.shape[0], bool)
        with self.data.store.reader(stored) as read:
            for span in pieces(held, dense=True):
                batch = read(int(span[0]), int(span[-1]) + 1)
                order = np.argsort(batch.rows)
                seen[batch.rows] = True
                for name, x in {"x": batch.x, **(batch.extras or {})}.items():
                    expected = held.extras.get(name, held).take(batch.rows[order])
                    if not np.array_equal(_flat(x)[order], _flat(expected), equal_nan=True):
                        raise Invalid(
                            f"Wrong values: rows {span[0]} to {span[-1]} of {name} did not read back as written."
                        )
        if not seen.all():
            raise Invalid(f"Dropped rows: row {seen.argmin()} was not written.")


def _in_memory(source: Source) -> Source:
    held, x = copy.copy(source), source.take(np.arange(source.shape[0]))
    held.take = lambda rows: x if len(rows) == x.shape[0] else x[rows]  # type: ignore[method-assign]
    held.extras = {name: _in_memory(extra) for name, extra in source.extras.items()}
    return held


def _flat(x: Block) -> Block:
    return x.toarray() if sp.issparse(x) else x.reshape(len(x), -1)
