"""From what a user gives to the inspected files. Those that would give a cell twice are refused.

After a split, such a cell would be both trained on and held out.
"""

import difflib
import os
import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import anndata
import numpy as np
import pandas as pd
import scipy.sparse as sp

from bench.cells.columns import as_texts, find_column, read_names
from bench.cells.errors import InputError, some, suggest
from bench.cells.file_search import find
from bench.cells.groups import open_group, read_elem
from bench.cells.matrix import Matrix, Rows, read_rows
from bench.cells.part import Choices, Join, Part, inspect, matrices_in, reading, split_address
from bench.cells.remote import for_each, is_remote
from bench.cells.values import label_text

AnyPath: TypeAlias = str | os.PathLike[str] | anndata.AnnData
Paths: TypeAlias = AnyPath | Iterable[AnyPath]
GeneLists: TypeAlias = dict[tuple[str | None, ...], tuple[str | None, ...]]

_SAMPLE_ROWS = 256
_LEAST_TELLING_VALUES = 10  # Two cells of one name may agree in fewer by chance.
_LEAST_SHARED_BARCODES = 0.25  # Any two samples share about one in a hundred.


def checked_choices(
    genes: Any, join: Join = None, gene_key: Any = None, layer: Any = None, metadata: Any = None
) -> Choices:
    """The arguments of `Atlas`. They are checked before any file is opened, which would otherwise get the blame."""
    if genes is not None and (isinstance(genes, str | set | frozenset) or not isinstance(genes, Iterable)):
        raise InputError(f"genes= should be a list of names in the order of the columns, not a {type(genes).__name__}.")
    if isinstance(genes, pd.DataFrame):
        raise InputError("genes= should be a list of names, not a data frame. Pass its index or one of its columns.")
    if not isinstance(join, str | None) or join not in (None, "inner", "outer"):
        raise InputError(f'join={join!r} should be "inner" or "outer".')
    if not isinstance(metadata, pd.DataFrame | str | os.PathLike | None):
        raise InputError(f"metadata= should be a data frame or a file's path, not a {type(metadata).__name__}.")
    names: Any = None if genes is None else tuple(map(label_text, genes))
    if names and None in names:
        raise InputError(f"genes= has a missing value at position {names.index(None)}. Drop it, or give it a name.")
    return Choices(names, join, _names("gene_key", gene_key), _names("layer", layer), metadata)


def _names(argument: str, value: Any) -> tuple[str, ...]:
    names = [value] if isinstance(value, str) else [] if value is None else value
    if not isinstance(names, list | tuple) or not all(isinstance(name, str) for name in names):
        raise InputError(f"{argument}={value!r} should be a name, or a list of names.")
    return tuple(filter(None, names))


class Found(NamedTuple):
    """A file or a modality of one, and the backed AnnData that stood for it, if any."""

    address: Path
    adata: anndata.AnnData | None


def find_files(paths: Paths, storage_options: Any) -> list[Found]:
    if not isinstance(storage_options, Mapping | None):
        raise InputError('storage_options= should be a dict for fsspec, such as {"requester_pays": True}.')
    is_one = isinstance(paths, str | os.PathLike | anndata.AnnData) or not isinstance(paths, Iterable)
    found = []
    for item in [paths] if is_one else paths:  # type: ignore[union-attr]
        options = {**getattr(item, "storage_options", {}), **(storage_options or {})}  # A UPath has its own.
        adata = item if isinstance(item, anndata.AnnData) else None
        found += [Found(path, adata) for path in find(_pattern_of(item), "paths", options)]
    if not found:
        raise InputError("There are no rows to read in an empty list of paths.")
    check_listed_once([address for address, _ in found], "paths")
    return found


def open_parts(found: Sequence[Found], choices: Choices) -> tuple[Part, ...]:
    """The files that are not empty."""
    lists: GeneLists = {}

    def inspected(file: Found) -> Part:
        return _sharing(_as_in_memory(inspect(file.address, choices), file.adata, choices), lists)

    every = for_each(inspected, found, [address for address, _ in found])
    parts = tuple(part for part in every if part.n_obs and part.genes)
    if not parts:
        raise InputError(f"There are no rows to read in {some(str(address) for address, _ in found)}.")
    check_together(parts, choices, "paths")
    return parts


def sharing_genes(parts: Iterable[Part]) -> tuple[Part, ...]:
    """The files, with one copy of each name and of each list of names. Those would take megabytes for each file."""
    lists: GeneLists = {}
    return tuple(_sharing(part, lists) for part in parts)


def _sharing(part: Part, lists: GeneLists) -> Part:
    if (genes := lists.get(part.genes)) is None:
        genes = tuple(name and sys.intern(name) for name in part.genes)
        genes = lists.setdefault(genes, genes)
    return replace(part, genes=genes)


def check_together(parts: Sequence[Part], choices: Choices, setting: str) -> None:
    """Raise for a name that seems mistyped, since other names would serve in silence, or if cells come twice."""
    # With `genes`, other names cannot serve unless they match.
    if choices.gene_key and choices.genes is None and not any(part.gene_key for part in parts):
        hint = suggest(choices.gene_key[0], {name for part in parts for name in part.var_columns})
        raise InputError(f"No file has {' or '.join(choices.gene_key)} in var, which gene_key asks for. {hint}")
    layers = {name for part in parts for name in part.layers}
    for name in choices.layer:
        if name not in layers and (meant := difflib.get_close_matches(name, layers - {*choices.layer}, 1, 0.8)):
            raise InputError(f"No file has the layer {name}. Did you mean {meant[0]}?")
    _check_no_copies([part for part in parts if part.shuffled], [part for part in parts if not part.shuffled], setting)
    originals, others = ([part for part in parts if part.from_cell_ranger == is_so] for is_so in (True, False))
    _check_no_copies(originals, others, setting)


def _pattern_of(item: Any) -> str:
    if not isinstance(item, anndata.AnnData):
        if not isinstance(item, str | os.PathLike) and not hasattr(item, "fs"):  # A UPath of a bucket is no PathLike.
            raise InputError(f"paths should name .h5ad or .zarr files, and has a {type(item).__name__}.")
        return str(item)
    if not item.isbacked:
        raise InputError('Only files are read. Save the AnnData with write_h5ad("a.h5ad"), and pass that path.')
    path = str(item.filename)
    if item.is_view:
        raise InputError(f'This AnnData is part of a file. Choose in the same way from Atlas("{path}").')
    if path.endswith(".h5mu"):
        raise InputError(f'This AnnData is a modality of MuData. Pass its path, as in "{path}/mod/rna".')
    saved = read_elem(open_group(item.filename)["obs"])
    if list(item.obs_names) != list(saved.index):
        raise InputError(f"obs_names are not as they are in {path}. Save the AnnData, or pass that path.")
    if changed := [name for name in item.obs if name not in saved or not item.obs[name].equals(saved[name])]:
        raise InputError(f'obs["{changed[0]}"] is not as it is in {path}. Save the AnnData, or pass that path.')
    return path


def _as_in_memory(part: Part, adata: anndata.AnnData | None, choices: Choices) -> Part:
    """With the names that the genes have in a backed AnnData, if that is what was given."""
    if adata is None:
        return part
    if part.var_key != "var" and list(adata.var_names) != read_names(part.open(), "var"):
        raise InputError(f"var_names were changed, and raw has genes of its own. Pass {part.path} with gene_key=.")
    var = adata.var if part.var_key == "var" else adata.raw.var
    gene_key = next((name for name in choices.gene_key if name in var), None)
    index = as_texts(var.index.to_numpy())
    names = as_texts(var[gene_key].to_numpy()) if gene_key else index
    return replace(part, genes=tuple(name or own for name, own in zip(names, index, strict=True)), gene_key=gene_key)


def check_listed_once(paths: Sequence[Path], setting: str) -> None:
    """Raise if a file is there twice, as when a glob matches both it and its folder, or a link to it."""
    seen: dict[object, Path] = {}
    for path in paths:
        file, group = split_address(path)
        stat = None if is_remote(file) else file.stat()
        identity = (stat.st_dev, stat.st_ino, group) if stat and stat.st_ino else path
        if identity in seen:
            link = "" if seen[identity] == path else f", once as {path}"
            raise InputError(f"{setting} names {seen[identity]} twice{link}. List each file once.")
        seen[identity] = path


def _check_no_copies(sampled: Sequence[Part], others: Sequence[Part], setting: str) -> None:
    """Raise if one of the `sampled` has cells of one of the `others`. They are known by their names and values."""
    if not sampled or not others:
        return
    samples = pd.concat(_sample(part).assign(file=file) for file, part in enumerate(sampled))
    for other in others:
        with reading(other.path):
            cells = pd.DataFrame({"name": read_names(other.open(), "obs")}).reset_index(names="other_row")
        for file, pairs in cells.merge(samples, on="name").groupby("file"):
            part, pairs = sampled[file], pairs.head(_SAMPLE_ROWS)
            is_telling = part.shuffled or len(pairs) >= _LEAST_SHARED_BARCODES * min(_SAMPLE_ROWS, part.n_obs)
            if is_telling and _any_same_cell(other, pairs["other_row"].to_numpy(), part, pairs["row"].to_numpy()):
                copy, original = (part, other) if part.shuffled else (other, part)
                raise InputError(
                    f"{setting} names both {copy.path} and {original.path}, from which it was made. "
                    f"Give either {'the store or the files' if part.shuffled else 'one or the other'}."
                )


def _sample(part: Part) -> pd.DataFrame:
    rows = np.unique(np.arange(_SAMPLE_ROWS) * part.n_obs // _SAMPLE_ROWS)
    with reading(part.path):
        names = read_rows(find_column(part.open(), "obs", None).values, rows)
    return pd.DataFrame({"name": as_texts(names), "row": rows})


def _any_same_cell(file: Part, rows: Rows, other: Part, other_rows: Rows) -> bool:
    """Whether these rows are the other's, in any of the file's matrices."""
    with reading(other.path):
        others = _read(other.matrix(), other_rows)
    with reading(file.path):
        root = file.open()
        for key, var_key in matrices_in(root).values():
            genes = file.genes if var_key == file.var_key else read_names(root, var_key)
            column_of = {gene: column for column, gene in enumerate(genes)}
            shared = {column_of[gene]: column for column, gene in enumerate(other.genes) if gene in column_of}
            own, theirs = _read(Matrix(root[key]), rows)[:, list(shared)], others[:, list(shared.values())]
            n_values = own.getnnz(axis=1)[(own != theirs).getnnz(axis=1) == 0]
            if n_values.any() and (len(n_values) == len(rows) or n_values.max() >= _LEAST_TELLING_VALUES):
                return True
    return False


def _read(matrix: Matrix, rows: Rows) -> sp.csr_matrix:
    ascending, order = np.unique(rows, return_inverse=True)
    return sp.csr_matrix(matrix.take(ascending))[order]
