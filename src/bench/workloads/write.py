"""Write the dataset, from memory and in order, to a new store. An epoch is one whole store, flushed to disk."""

import copy
import json
import shutil
import uuid
from collections.abc import Iterator
from contextlib import chdir, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import ClassVar

import numpy as np
import scipy.sparse as sp

from bench.cells.batch import Batch
from bench.cells.listing import size_on_disk
from bench.cells.matrix import Block
from bench.cells.source import Source
from bench.contracts import Epochs, Footprint, Invalid, Request, Stored, Unsupported
from bench.stores.base import Store
from bench.stores.contents import pieces
from bench.stores.prepare import Data
from bench.system.disk import flush
from bench.workloads.base import StoreWorkload


@dataclass(frozen=True)
class Write(StoreWorkload):
    reads_store: ClassVar[bool] = False

    def check(self, stored: Stored, request: Request) -> None:
        if request.world_size > 1:
            raise Unsupported("workload=write has one writer. Use hardware.ranks=1.")

    def footprint(self, stored: Stored, request: Request) -> Footprint:
        return Footprint(memory_bytes=3 * stored.shape[0] * stored.row_bytes)

    @contextmanager
    def open(self, data: Data, stored: Stored, request: Request) -> Iterator[Epochs]:
        store = data.store
        rows = np.arange(stored.shape[0])
        with chdir(data.working_dir):
            source = _in_memory(data.dataset.source(data.cache))
        scratch = data.cache.draft(f"write-{uuid.uuid4().hex[:16]}")
        written: list[tuple[Path, ...]] = []

        def write(epoch: int) -> Iterator[Batch]:
            folder = scratch / str(epoch)
            folder.mkdir(parents=True)
            written.append(tuple(store.write(source, data.outline.columns, folder, lambda amount: None)))
            flush(folder)
            yield Batch(source.take(rows), rows)

        try:
            yield write
            last = replace(stored, paths=written[-1], row_column=store.row_column, details=store.details)
            _read_back(store, last, source)
            metrics = {"store_size_mb": size_on_disk(last.paths) / 1e6}
            (request.artifacts / "metrics.json").write_text(json.dumps(metrics))
        finally:
            shutil.rmtree(scratch, ignore_errors=True)


def _read_back(store: Store, stored: Stored, source: Source) -> None:
    """Raise `Invalid` unless the store holds every row of the source, with its values."""
    seen = np.zeros(stored.shape[0], bool)
    with store.reader(stored) as read:
        for span in pieces(source, dense=True):
            batch = read(int(span[0]), int(span[-1]) + 1)
            order = np.argsort(batch.rows)
            seen[batch.rows] = True
            for name, x in {"x": batch.x, **(batch.extras or {})}.items():
                expected = source.extras.get(name, source).take(batch.rows[order])
                if not np.array_equal(_flat(x)[order], _flat(expected), equal_nan=True):
                    raise Invalid(f"Wrong values: rows {span[0]} to {span[-1]} of {name} did not read back as written.")
    if not seen.all():
        raise Invalid(f"Dropped rows: row {seen.argmin()} was not written.")


def _in_memory(source: Source) -> Source:
    """A copy that holds all its rows, so that reading them is not timed as writing."""
    x = source.take(np.arange(source.shape[0]))
    loaded = copy.copy(source)
    loaded.take = lambda rows: x if len(rows) == x.shape[0] else x[rows]  # type: ignore[method-assign]
    loaded.extras = {name: _in_memory(extra) for name, extra in source.extras.items()}
    return loaded


def _flat(x: Block) -> Block:
    return x.toarray() if sp.issparse(x) else x.reshape(len(x), -1)
