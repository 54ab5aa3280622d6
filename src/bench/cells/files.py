"""Find and inspect the files that a `DirectLoader` is given."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import scipy.sparse as sp

from bench.cells.anndata_source import AnnDataSource, Join
from bench.cells.errors import InputError
from bench.cells.file_search import find
from bench.cells.groups import open_group
from bench.cells.listing import digest
from bench.cells.matrix import Matrix, by_part
from bench.cells.part import Part, inspect, reading
from bench.cells.repeats import check_listed_once, check_no_store_beside_its_files

_SAMPLE_ROWS = 64


def open_source(patterns: Sequence[str], layer: str | None, label: str | None, join: Join) -> AnnDataSource:
    """The matching files that are not empty. Raises if their genes differ and there is no `join`."""
    paths = [path for pattern in patterns for path in find(pattern, key="paths")]
    check_listed_once(paths, "paths")
    parts: list[Part] = []
    for path in paths:
        part = inspect(path, layer, label, section="")
        if not part.n_obs or not part.genes:
            continue
        first = parts[0] if parts else part
        if part.genes == first.genes:
            part = replace(part, genes=first.genes)  # One copy of the names, which take megabytes for each file.
        parts.append(part)
    if not parts:
        raise InputError(f"There are no rows to read in {', '.join(patterns) or 'an empty list of paths'}.")
    check_no_store_beside_its_files(parts, "paths")
    return AnnDataSource(parts, label, join, section="")


def file_digests(source: AnnDataSource) -> list[str]:
    """Two digests of the files' names and sizes: in their order, and sorted. They outlast a move to another folder."""
    paths = [Path("/", *path.parts) for path in source.paths]  # URLs too.
    shared = os.path.commonpath(paths)
    files = [
        (path.relative_to(shared), part.n_obs, part.n_values) for path, part in zip(paths, source.parts, strict=True)
    ]
    return [digest(files), digest(sorted(files))]


def cells_digest(source: AnnDataSource) -> str:
    """A digest of the values in some rows. It outlasts a new name, format, dtype or order of genes."""
    rows = np.unique(np.linspace(0, source.shape[0] - 1, _SAMPLE_ROWS).astype(np.int64))
    values = []
    for file, own_rows in by_part(rows, source.lengths):
        part = source.parts[file]
        with reading(part.path):
            block = sp.csr_matrix(Matrix(open_group(part.path)[part.key]).take(own_rows), dtype=np.float32)
        block.sum_duplicates()
        values += [np.sort(row[row != 0]).tolist() for row in np.split(block.data, block.indptr[1:-1])]
    return digest(values)


def check_same_order(saved: Sequence[str] | None, source: AnnDataSource) -> None:
    """Raise if `saved` are the digests of the same files in another order. Files may be renamed or converted."""
    in_order, in_any_order = file_digests(source)
    if saved and saved[1] == in_any_order and saved[0] != in_order:
        raise InputError("The state was saved with the same files in another order. List them as they were then.")
