"""A TileDB-SOMA experiment, written a piece at a time: tiledbsoma 2.3's own ingest fails on anndata 0.13."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa
import scipy.sparse as sp

from bench.cells.batch import Batch
from bench.cells.source import Source
from bench.config import Positive
from bench.contracts import Stored
from bench.stores.base import Read, Store
from bench.stores.contents import code_column, csr_pieces
from bench.system.console import Advance

MEASUREMENT, LAYER = "RNA", "data"


@dataclass(frozen=True)
class Soma(Store):
    chunk_size: Positive = 64

    format: ClassVar[str] = "soma"
    requires: ClassVar[tuple[str, ...]] = ("tiledbsoma",)
    extra: ClassVar[str] = "soma"
    stands_in_for: ClassVar[str] = "TileDB-SOMA"

    def write(self, source: Source, columns: Sequence[str], folder: Path, advance: Advance) -> list[Path]:
        import tiledbsoma as soma

        def add_frame(owner: Any, name: str, length: int, values: dict[str, Any]) -> None:
            table = pa.table({"soma_joinid": np.arange(length), **values})
            owner.add_new_dataframe(name, schema=table.schema, domain=[(0, length - 1)]).write(table)

        path = folder / "experiment"
        n_obs, n_vars = source.shape
        # Tiles of whole rows. By default they are 2,048 genes wide, so that a read decodes many rows that it discards.
        layout = {
            "dims": {"soma_dim_1": {"tile": n_vars}},
            "capacity": max(1, round(self.chunk_size * source.values_per_row)),
        }
        with soma.Experiment.create(str(path)) as experiment:
            add_frame(experiment, "obs", n_obs, {code_column(name): source.column(name).codes for name in columns})
            measurement = experiment.add_new_collection("ms").add_new_collection(MEASUREMENT, soma.Measurement)
            add_frame(measurement, "var", n_vars, {"var_id": list(source.genes)})
            x = measurement.add_new_collection("X").add_new_sparse_ndarray(
                LAYER, type=pa.float32(), shape=source.shape, platform_config={"tiledb": {"create": layout}}
            )
            for rows, block in csr_pieces(source, np.float32, advance):
                if block.nnz:
                    cells, genes = np.repeat(rows, np.diff(block.indptr)), block.indices.astype(np.int64)
                    x.write(pa.table({"soma_dim_0": cells, "soma_dim_1": genes, "soma_data": block.data}))
        return [path]

    @contextmanager
    def reader(self, stored: Stored) -> Iterator[Read]:
        import tiledbsoma as soma

        def read(start: int, stop: int) -> Batch:
            table = experiment.ms[MEASUREMENT].X[LAYER].read((slice(start, stop - 1),)).tables().concat()
            cells, genes, values = (column.to_numpy() for column in table.columns)
            x = sp.csr_matrix((values, (cells - start, genes)), shape=(stop - start, stored.shape[1]))
            return Batch(x, np.arange(start, stop))

        with soma.Experiment.open(str(stored.paths[0])) as experiment:
            yield read
