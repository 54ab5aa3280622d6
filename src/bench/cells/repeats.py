"""Refuse files that would give a cell twice. After a split, it would be both trained on and held out."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd
import scipy.sparse as sp

from bench.cells.columns import read_index
from bench.cells.errors import InputError
from bench.cells.groups import open_group
from bench.cells.matrix import Matrix, Rows, read_rows
from bench.cells.part import Part, matrices_in, reading
from bench.cells.remote import is_remote
from bench.cells.stored_column import find_column

_SAMPLE_ROWS = 256
_LEAST_TELLING_VALUES = 10  # Two cells of one name may agree in fewer by chance.


def check_listed_once(paths: Sequence[Path], setting: str) -> None:
    """Raise if a file is there twice, as when a glob matches both it and its folder, or a link to it."""
    seen: dict[object, Path] = {}
    for path in paths:
        stat = None if is_remote(path) else path.stat()
        identity = (stat.st_dev, stat.st_ino) if stat and stat.st_ino else path
        if identity in seen:
            link = "" if seen[identity] == path else f", once as {path}"
            raise InputError(f"{setting} names {seen[identity]} twice{link}. List each file once.")
        seen[identity] = path


def check_no_store_beside_its_files(parts: Sequence[Part], setting: str) -> None:
    """Raise if a `zarr_compact` has cells of another file. They are known by their names and values."""
    stores, files = ([part for part in parts if part.shuffled == shuffled] for shuffled in (True, False))
    samples = {store: _sample(store) for store in stores if files}
    for file in files if stores else ():
        with reading(file.path):
            cells = pd.DataFrame({"name": read_index(open_group(file.path), "obs")}).reset_index(names="row")
        for store, sample in samples.items():
            pairs = cells.merge(sample, on="name").head(_SAMPLE_ROWS)
            if len(pairs) and _any_same_cell(file, pairs["row"].to_numpy(), store, pairs["store_row"].to_numpy()):
                raise InputError(
                    f"{setting} names both {store.path} and {file.path}, from which it was made. "
                    "Give either the store or the files."
                )


def _sample(store: Part) -> pd.DataFrame:
    rows = np.unique(np.arange(_SAMPLE_ROWS) * store.n_obs // _SAMPLE_ROWS)
    with reading(store.path):
        names = read_rows(find_column(open_group(store.path), "obs", None).values, rows)
    return pd.DataFrame({"name": names.tolist(), "store_row": rows})


def _any_same_cell(file: Part, rows: Rows, store: Part, store_rows: Rows) -> bool:
    """Whether these rows are the store's, in any of the file's matrices."""
    with reading(store.path):
        stored = _read(store.path, store.key, store_rows)
    with reading(file.path):
        root = open_group(file.path)
        for key, var_key in matrices_in(root).values():
            column_of = {gene: column for column, gene in enumerate(read_index(root, var_key))}
            shared = {column_of[gene]: column for column, gene in enumerate(store.genes) if gene in column_of}
            own, other = _read(file.path, key, rows)[:, list(shared)], stored[:, list(shared.values())]
            n_values = own.getnnz(axis=1)[(own != other).getnnz(axis=1) == 0]
            if n_values.any() and (len(n_values) == len(rows) or n_values.max() >= _LEAST_TELLING_VALUES):
                return True
    return False


def _read(path: Path, key: str, rows: Rows) -> sp.csr_matrix:
    ascending, order = np.unique(rows, return_inverse=True)
    return sp.csr_matrix(Matrix(open_group(path)[key]).take(ascending))[order]
