"""Generated N-dimensional data with one or more attributes, each kept as an .h5ad of flattened items."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

import numpy as np
import pandas as pd
import scipy.sparse as sp
from pydantic import Field

from bench.cells.atlas import Atlas
from bench.cells.listing import digest
from bench.cells.matrix import Block
from bench.cells.source import INDEX_BYTES, LEAST_ROW_BYTES, Source
from bench.config import Amount, Count, Duration, Positive
from bench.datasets.base import OBS_BYTES_PER_ROW, Dataset, Outline
from bench.system.console import Advance
from bench.writers.anndata import Content, write_h5ad
from bench.writers.cache import Cache, Recipe

type Dtype = Literal["uint8", "uint16", "int16", "int32", "int64", "float32", "float64"]

_VERSION = 1  # Raise it when the same settings would give other rows.
_BLOCK_VALUES = 2**22
_CLASSES = 10


@dataclass(frozen=True)
class Array(Dataset):
    """A random array of `shape`, with one attribute for each of `dtypes`. `sparsity` is its share of zeros."""

    shape: Annotated[tuple[Positive, ...], Field(min_length=2)]
    dtypes: Annotated[tuple[Dtype, ...], Field(min_length=1)]
    sparsity: Annotated[Amount, Field(lt=1)] = 0
    seed: Count = 0
    label: Literal["kind"] | None = "kind"
    default_seconds: Duration = 30

    @property
    def _width(self) -> int:
        return math.prod(self.shape[1:])

    @property
    def _values_per_row(self) -> float:
        return self._width * (1 - self.sparsity)

    def outline(self) -> Outline:
        index_bytes = INDEX_BYTES if self.sparsity else 0
        row_bytes = sum(self._values_per_row * (np.dtype(dtype).itemsize + index_bytes) for dtype in self.dtypes)
        sizes = " x ".join(f"{size:,}" for size in self.shape)
        return Outline(
            description=f"generated {sizes} of {', '.join(self.dtypes)}",
            fingerprint=digest(_VERSION, self.shape, self.dtypes, self.sparsity, self.seed),
            shape=(self.shape[0], self._width),
            n_files=1,
            sparse=self.sparsity > 0,
            row_bytes=max(LEAST_ROW_BYTES, math.ceil(row_bytes)),
            formats=("h5ad",),
            label=self.label,
            columns=("kind",),
            item_shape=self.shape[1:],
            extras=tuple(f"a{index}" for index in range(1, len(self.dtypes))),
        )

    def recipe(self) -> Recipe:
        outline = self.outline()
        size = self.shape[0] * (outline.row_bytes + OBS_BYTES_PER_ROW)
        steps = self.shape[0] * len(self.dtypes)
        return Recipe(f"array-{outline.fingerprint}", outline.description, size, steps, self._write)

    def source(self, cache: Cache) -> Source:
        paths = cache.ensure(self.recipe()).paths
        first, *others = (Atlas(path).with_label(self.label) for path in paths)
        first.item_shape = self.shape[1:]
        first.extras = dict(zip(self.outline().extras, others, strict=True))
        return first

    def _write(self, folder: Path, advance: Advance) -> list[Path]:
        n_obs = self.shape[0]
        block_rows = max(1, _BLOCK_VALUES // self._width)

        def blocks(attribute: int) -> Iterator[Block]:
            # All attributes have their values in the same cells, as in one TileDB array.
            cell_rng = np.random.default_rng([self.seed, 0])
            value_rng = np.random.default_rng([self.seed, 1, attribute])
            for start in range(0, n_obs, block_rows):
                shape = (min(block_rows, n_obs - start), self._width)
                block = value_rng.uniform(1, 256, shape).astype(self.dtypes[attribute])
                if self.sparsity:
                    filled = cell_rng.random(shape) >= self.sparsity
                    block = sp.csr_matrix(block * filled)
                yield block
                advance(shape[0])

        codes = np.random.default_rng([self.seed, 2]).integers(_CLASSES, size=n_obs)
        names = pd.Index([str(kind) for kind in range(_CLASSES)], dtype=object)
        columns = {"kind": pd.Categorical.from_codes(codes, names)}
        genes = [str(index) for index in range(self._width)]
        values_per_row = self._values_per_row if self.sparsity else None
        paths = [folder / f"a{index}.h5ad" for index in range(len(self.dtypes))]
        for attribute, path in enumerate(paths):
            dtype = np.dtype(self.dtypes[attribute])
            write_h5ad(path, Content(blocks(attribute), np.arange(n_obs), columns, genes, dtype, values_per_row))
        return paths
