"""Inspect one of the user's files, and refuse it with the cause if it cannot serve."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, TypeAlias

import h5py
import numpy as np

from bench.cells.columns import BadCodes, column_names, read_names
from bench.cells.errors import InputError, cure_for, one_line, suggest
from bench.cells.groups import (
    SHUFFLED_ATTR,
    Node,
    check_filters,
    has_zarr,
    is_array,
    may_be_zarr,
    open_group,
    text_attr,
    zarr_files,
)
from bench.cells.listing import quick_stamp, size_on_disk
from bench.cells.matrix import BadOffsets, Block, Matrix
from bench.cells.remote import is_folder, is_remote

Join: TypeAlias = Literal["inner", "outer"] | None

_IN_USE = "another process has it open for writing. Close it there, or wait until that has finished"
_FOREIGN = (
    "it is neither HDF5 nor zarr. If it is Parquet, CSV, RDS or the like, convert it to .h5ad first. "
    "If it was meant to be one, download it again"
)
_CAUSES = {  # By the words of HDF5's and zarr's errors.
    "unable to lock file, errno = 11": f"it is locked, since {_IN_USE}",
    "unable to lock file": "its file system cannot lock it. Set HDF5_USE_FILE_LOCKING=FALSE",
    "file is already open for write": f"it is locked, since {_IN_USE}. If that has crashed, run h5clear -s on it",
    "file signature not found": _FOREIGN,
    "No group found": _FOREIGN,
}


@dataclass(frozen=True)
class Choices:
    """The arguments of `Atlas`. `section` is the prefix with which messages name them. In Python there is none."""

    genes: tuple[str, ...] | None = None
    join: Join = None
    gene_key: tuple[str, ...] = ()
    layer: tuple[str, ...] = ()
    metadata: Any = None
    section: str = ""


@dataclass(frozen=True)
class Part:
    """What is known of one file.

    Attributes
    ----------
    group
        Where its AnnData lies in a MuData file, such as "mod/rna", or else nothing.
    key, var_key
        Where the chosen matrix lies in the AnnData, such as "X" or "layers/counts", and where its genes do.
    genes, gene_key
        A name for each column, and the column of `var` that they are from. A feature that is no gene has None.
    layers
        All the matrices that `layer` could choose.
    shuffled
        Whether it is a `zarr_compact`, whose rows were shuffled when it was written.
    """

    path: Path
    group: str
    key: str
    var_key: str
    n_obs: int
    genes: tuple[str | None, ...]
    gene_key: str | None
    layout: str
    dtype: np.dtype[Any]
    n_values: int
    layers: tuple[str, ...]
    obs_columns: tuple[str, ...]
    var_columns: tuple[str, ...]
    shuffled: bool
    from_cell_ranger: bool
    stamp: object

    @property
    def sparse(self) -> bool:
        return self.layout != "dense"

    @property
    def address(self) -> Path:
        """As a user names it."""
        return self.path / self.group if self.group else self.path

    def open(self) -> Node:
        if not is_remote(self.path) and quick_stamp(self.path) != self.stamp:
            raise InputError(f"{self.path} has changed since it was opened. Make the Atlas or the loader anew.")
        return _as_anndata(open_group(self.path), self.group)

    def matrix(self) -> Matrix:
        return Matrix(self.open()[self.key])

    @cached_property
    def other_features(self) -> list[int]:
        """The columns that are no genes, such as the antibodies in a file of Cell Ranger's."""
        return [column for column, name in enumerate(self.genes) if name is None] if self.from_cell_ranger else []

    def without_other_features(self, block: Block) -> Block:
        """Sets their values in these rows to zero, so that they count towards no total."""
        if self.other_features:
            block.data[np.isin(block.indices, self.other_features)] = 0
        return block


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """For opening a file's arrays."""
    with naming(path), zarr_files().any_grid() if may_be_zarr(path) and has_zarr() else nullcontext():
        yield


@contextmanager
def naming(path: Path) -> Iterator[None]:
    """Turn any error into an `InputError` that names the file. For a damaged one, h5py and zarr may raise anything."""
    try:
        yield
    except (InputError, MemoryError):
        raise
    except Exception as error:
        raise InputError(f"Cannot read {path} as AnnData{_explanation(error)}") from error


def _explanation(error: Exception) -> str:
    if isinstance(error, BadOffsets):
        return f": {error}. Copy it again, or if the original has that fault too, write it anew."
    if isinstance(error, BadCodes):
        return f": {error}. Write the column anew, with the code -1 for a missing value."
    if cause := next((cause for words, cause in _CAUSES.items() if words in str(error)), None):
        return f": {cause}."
    if isinstance(error, PermissionError):
        return f" ({one_line(error)}). Ask its owner for the right to read it."
    return f" ({one_line(error)}). {cure_for(error) or 'If it is truncated or damaged, copy it again.'}"


def inspect(address: Path, choices: Choices) -> Part:
    """Describe a file, or raise an `InputError` that says why it cannot be used."""
    path, group = split_address(address)
    with reading(path):
        if not is_folder(path) and not size_on_disk([path]):
            raise InputError(f"{path} is empty. Copy or download it again.")
        file = open_group(path)
        if isinstance(file, h5py.File):
            check_filters(file, path)
        if group not in file if group else "X" not in file and "mod" in file:
            modalities = [f"{path}/mod/{name}" for name in file.get("mod", ())]
            raise InputError(f"Name one of the modalities of {path}: {', '.join(modalities) or 'it has none'}.")
        root = _as_anndata(file, group)
        if "obs" not in root or "var" not in root:
            raise InputError(
                f"{path} is not AnnData: it holds {', '.join(sorted(root.keys())) or 'nothing'}, but no obs and var. "
                "Convert it to .h5ad first, for example with scanpy."
            )
        key, var = _find_matrix(root, path, choices)
        matrix = Matrix(root[key])
        matrix.check()
        genes, gene_key = _read_genes(root, var, choices.gene_key)
        if len(genes) != matrix.shape[1]:
            raise ValueError(f"{key} has {matrix.shape[1]} columns and {var} has {len(genes)} genes")
        return Part(
            path=path,
            group=group,
            key=key,
            var_key=var,
            n_obs=matrix.shape[0],
            genes=genes,
            gene_key=gene_key,
            layout=matrix.layout,
            dtype=matrix.dtype,
            n_values=matrix.n_values,
            layers=tuple(matrices_in(root)),
            obs_columns=tuple(column_names(root["obs"])),
            var_columns=tuple(column_names(root[var])),
            shuffled=bool(root.attrs.get(SHUFFLED_ATTR, False)),
            from_cell_ranger=isinstance(root, _View),
            stamp=quick_stamp(path),
        )


def split_address(address: Path) -> tuple[Path, str]:
    """The file, and the modality in it if the address is such as a.h5mu/mod/rna. In zarr, that is a folder itself."""
    if address.parent.name == "mod" and address.parent.parent.suffix == ".h5mu":
        return address.parent.parent, f"mod/{address.name}"
    return address, ""


def cell_ranger_group(file: Node) -> Node | None:
    """The group with the counts, if it is one of Cell Ranger's files. Before version 3 it had the genome's name."""
    if not isinstance(file, h5py.File) or len(file) != 1:
        return None
    [group] = file.values()
    return group if isinstance(group, h5py.Group) and {"barcodes", "indptr", "shape"} <= group.keys() else None


class _View(dict[str, Node]):
    """Arrays of a file, arranged as a group that it does not have."""

    def __init__(self, members: Mapping[str, Node], attrs: Mapping[str, Any]) -> None:
        super().__init__(members)
        self.attrs = attrs


def _as_anndata(file: Node, group: str) -> Node:
    """Cell Ranger's arrays get the names that scanpy gives them. Its CSC of genes by cells is CSR of cells by genes."""
    counts = cell_ranger_group(file)
    if counts is None:
        return file[group] if group else file
    if "features" in counts:
        names = {"_index": "name", "gene_ids": "id", "feature_types": "feature_type", "genome": "genome"}
        var = {ours: counts["features"][theirs] for ours, theirs in names.items() if theirs in counts["features"]}
    else:
        var = {"_index": counts["gene_names"], "gene_ids": counts["genes"]}
    arrays = {name: counts[name] for name in ("data", "indices", "indptr")}
    members = {
        "X": _View(arrays, {"encoding-type": "csr_matrix", "shape": counts["shape"][...][::-1]}),
        "obs": _View({"_index": counts["barcodes"]}, {}),
        "var": _View(var, {"column-order": list(var)[1:]}),
    }
    return _View(members, {})


def _read_genes(root: Node, var: str, gene_keys: Sequence[str]) -> tuple[tuple[str | None, ...], str | None]:
    """The names, and the column that they are from. A gene with no value there keeps the name in the index."""
    columns = column_names(root[var])
    gene_key = next((name for name in gene_keys if name in columns), None)
    names = read_names(root, var, gene_key)
    if gene_key and not all(names):
        names = [name or index for name, index in zip(names, read_names(root, var), strict=True)]
    if isinstance(root, _View) and "feature_types" in columns:  # An antibody may have its gene's name.
        is_gene = [kind == "Gene Expression" for kind in read_names(root, var, "feature_types")]
        if any(is_gene):
            return tuple(name if kept else None for name, kept in zip(names, is_gene, strict=True)), gene_key
    return tuple(names), gene_key


def matrices_in(root: Node) -> dict[str, tuple[str, str]]:
    """The keys of each matrix of genes and of its `var`, by the name that `layer` has for it."""
    matrices = {name: (f"layers/{name}", "var") for name in (root["layers"] if "layers" in root else ())}  # noqa: SIM401
    if "raw.X" in root:
        matrices["raw"] = ("raw.X", "raw.var")
    elif "raw" in root and not is_array(root["raw"]) and "X" in root["raw"]:
        matrices["raw"] = ("raw/X", "raw/var")
    if "X" in root and root["X"].attrs.get("encoding-type") != "null":
        matrices["X"] = ("X", "var")
    return matrices


def _find_matrix(root: Node, path: Path, choices: Choices) -> tuple[str, str]:
    """The keys of the chosen matrix and of its genes."""
    matrices = matrices_in(root)
    for layer in choices.layer or ["X"]:
        if layer in matrices:
            return matrices[layer]
        if "layers" in root and layer in root["layers"]:  # A web server may not list it.
            return f"layers/{layer}", "var"
    missing = f"{path} has no layer {' or '.join(choices.layer)}" if choices.layer else f"{path} has no X"
    if matrices:
        raise InputError(
            f"{missing}. Set {choices.section}layer to one of: {', '.join(sorted(matrices))}. "
            "If it is a list, each file gives the first that it has."
        )
    raise InputError(f"{missing}, and no other matrix of genes. It holds only {', '.join(sorted(root.keys()))}.")


def inspect_beside(part: Part, key: str, setting: str, choices: Choices) -> Part | None:
    """The same file with the matrix at `key` in place of its own, or None if that is a data frame.

    `setting` is the one that asked for it, for error messages.
    """
    group, _, name = key.partition("/")
    with reading(part.path):
        root = part.open()
        names = list(root[group].keys()) if group in root and hasattr(root[group], "keys") else []
        if name not in names and key not in root:
            hint = suggest(name, names) if names else f"It has no {group} at all."
            raise InputError(f"{part.path} has no {name} in {group}, which {setting} asks for. {hint}")
        if text_attr(root[key], "encoding-type") == "dataframe":
            return None
        try:
            matrix = Matrix(root[key])
        except ValueError as error:
            raise InputError(f"Cannot read {key} of {part.path}: {error}. Leave it out of {setting}.") from None
        matrix.check()
        if matrix.shape[0] != part.n_obs:
            raise ValueError(f"{key} has {matrix.shape[0]} rows and {part.key} has {part.n_obs}")
        genes = tuple(map(str, range(matrix.shape[1]))) if group == "obsm" else part.genes
        if group == "layers" and part.var_key != "var":  # raw has genes of its own.
            genes = _read_genes(root, "var", choices.gene_key)[0]
        if len(genes) != matrix.shape[1]:
            raise ValueError(f"{key} has {matrix.shape[1]} columns and var has {len(genes)} genes")
    return replace(part, key=key, genes=genes, layout=matrix.layout, dtype=matrix.dtype, n_values=matrix.n_values)


def inspect_modality(part: Part, key: str) -> Part:
    """Another modality of the same MuData, such as "mod/protein"."""
    if part.address.parent.name != "mod":
        raise InputError(f"extras has {key}, and {part.path} is no modality of MuData, as a.h5mu/mod/rna would be.")
    return inspect(part.address.parent.parent / key, Choices())


def check_self_contained(part: Part) -> None:
    """Raise if any of an HDF5 file's arrays lie in another file, whose changes a cache would not notice."""

    def leads_out(group: Node, name: str) -> bool:
        if isinstance(group.get(name, getlink=True), h5py.ExternalLink):
            return True
        node = group[name]
        if isinstance(node, h5py.Dataset):
            return bool(node.is_virtual or node.external)
        return isinstance(node, h5py.Group) and name != "uns" and any(leads_out(node, own) for own in node)

    with reading(part.path):
        file = open_group(part.path)
        if isinstance(file, h5py.File) and any(leads_out(file, name) for name in file):
            raise InputError(f"{part.path} has arrays in other files, so it cannot be cached. Leave out cache.")


def matrix_bytes(part: Part) -> int:
    """The matrix's size on disk, which in HDF5 takes a walk over all its chunks. A zipped store counts whole."""
    with reading(part.path):
        if is_folder(part.path):
            return size_on_disk([part.path / part.key])
        if part.path.suffix == ".zip":
            return part.path.stat().st_size
        node = part.open()[part.key]
        arrays = [node] if is_array(node) else node.values()
        return sum(array.id.get_storage_size() for array in arrays)
