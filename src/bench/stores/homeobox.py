"""A homeobox atlas, written by its own ingest: counts in bit-packed zarr, and a Lance table that points into them."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import pandas as pd
import pydantic
import scipy.sparse as sp
import zarr

from bench.cells.batch import Batch
from bench.cells.errors import InputError
from bench.cells.groups import ROW_COLUMN
from bench.cells.source import Source
from bench.cells.zarr_files import PYTHON_PIPELINE
from bench.contracts import Stored
from bench.datasets.base import Outline
from bench.stores.base import Read, Store
from bench.stores.contents import csr_pieces, plain_column, write_labels
from bench.system.console import Advance

SPACE, LAYER = "gene_expression", "counts"


@dataclass(frozen=True)
class Homeobox(Store):
    format: ClassVar[str] = "homeobox"
    version: ClassVar[int] = 2
    requires: ClassVar[tuple[str, ...]] = ("homeobox",)
    extra: ClassVar[str] = "homeobox"

    def row_bytes(self, outline: Outline) -> int:
        return outline.row_bytes // 2  # Bit-packing at least halves the size.

    def write(self, source: Source, columns: Sequence[str], folder: Path, advance: Advance) -> list[Path]:
        # zarr leaves out a chunk that is all zeros, and homeobox 0.2's own reader fails on a chunk that is missing.
        with _library() as hox, zarr.config.set({"array.write_empty_chunks": True}):
            self._ingest(hox, source, columns, folder / "atlas", advance)
        return [folder / "atlas", write_labels(source, columns, folder)]

    def _ingest(self, hox: Any, source: Source, columns: Sequence[str], path: Path, advance: Advance) -> None:
        import polars as pl
        from homeobox.ingestion import ingest_dataset

        codes = {plain_column(name): source.column(name).codes.astype(np.int64) for name in columns}
        obs = pd.DataFrame({ROW_COLUMN: np.arange(source.shape[0]), **codes})
        var = pd.DataFrame({"uid": gene_uids(np.arange(source.shape[1])), "name": list(source.genes)})
        fields: dict[str, Any] = dict.fromkeys(obs.columns, int)
        fields[SPACE] = (hox.SparseZarrPointer | None, hox.PointerField.declare(feature_space=SPACE))
        atlas = hox.create_or_open_atlas(
            atlas_path=str(path),
            obs_schemas={"cells": pydantic.create_model("Cell", __base__=hox.HoxBaseSchema, **fields)},
            dataset_table_name="datasets",
            dataset_schema=hox.DatasetSchema,
            registry_schemas={SPACE: pydantic.create_model("Gene", __base__=hox.FeatureBaseSchema, name=str)},
        )
        atlas.register_features(SPACE, pl.from_pandas(var))
        ingest_dataset(
            atlas,
            _Counts(source, advance),
            obs_df=obs,
            field_name=SPACE,
            layer_mapping={"X": LAYER},
            dataset_record=hox.DatasetSchema(zarr_group="cells", feature_space=SPACE, n_rows=len(obs)),
            n_vars=len(var),
            var_df=var,
        )
        atlas.optimize()
        atlas.snapshot()

    @contextmanager
    def reader(self, stored: Stored) -> Iterator[Read]:
        with opened_atlas(stored) as atlas:
            dataset = atlas.query().to_unimodal_dataset(SPACE)
            yield lambda start, stop: Batch(as_csr(dataset.__getitems__(range(start, stop))), np.arange(start, stop))


@dataclass(frozen=True)
class _Counts:
    """The source as one of homeobox's readers."""

    source: Source
    advance: Advance

    def iter_layer_batches(self, batch_size: int, layer_mapping: dict[str, str]) -> Iterator[dict[str, Any]]:
        for _, block in csr_pieces(self.source, self.source.dtype, self.advance):
            with np.errstate(invalid="ignore"):
                counts = block.astype(np.uint32)
            if not np.array_equal(counts.data, block.data):
                raise InputError("homeobox keeps whole counts only. Name their layer in dataset.layer, such as raw.")
            yield {LAYER: counts}


@contextmanager
def opened_atlas(stored: Stored) -> Iterator[Any]:
    with _library() as hox:
        yield hox.RaggedAtlas.checkout_latest(str(stored.paths[0]))


def as_csr(batch: Any) -> sp.csr_matrix:
    """One of homeobox's sparse batches."""
    parts = batch.layers[LAYER], batch.indices, batch.offsets.astype(np.int32)
    return sp.csr_matrix(parts, shape=(len(batch), batch.n_features))


def gene_uids(columns: Sequence[int] | np.ndarray) -> list[str]:
    """homeobox orders an atlas's genes by these, so they sort as the source's columns do."""
    return [f"{column:010}" for column in columns]


@contextmanager
def _library() -> Iterator[Any]:
    """homeobox, with zarr's own pipeline. zarrs does not know its codec."""
    os.environ.setdefault("LANCE_LOG", "error")  # Lance warns of each table that it creates.
    import homeobox

    with zarr.config.set(PYTHON_PIPELINE):
        yield homeobox
