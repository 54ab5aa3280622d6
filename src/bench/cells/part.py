"""Inspect one of the user's files, and refuse it with the cause if it cannot serve."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from bench.cells.columns import column_names, count_categories, is_plain_column, read_index
from bench.cells.errors import InputError, cure_for, one_line, suggest
from bench.cells.filters import check_filters
from bench.cells.groups import SHUFFLED_ATTR, Node, has_zarr, is_array, may_be_zarr, open_group, text_attr, zarr_files
from bench.cells.listing import size_on_disk
from bench.cells.matrix import BadOffsets, Matrix
from bench.cells.remote import is_folder
from bench.cells.stored_column import BadCodes

_MOST_CATEGORIES = 10_000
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
class Part:
    """What is known of one AnnData file.

    `key` is where the chosen matrix lies in it, such as "X" or "layers/counts", and `var_key` where its genes do.
    `format` is the store format that it has as it lies, or None if loaders need it converted.
    `categoricals` are those among the `obs_columns` that are cheap enough for every store to carry.
    `shuffled` says that it is a `zarr_compact`, whose rows were shuffled when it was written.
    """

    path: Path
    key: str
    var_key: str
    n_obs: int
    genes: tuple[str, ...]
    sparse: bool
    dtype: np.dtype[Any]
    n_values: int
    format: str | None
    obs_columns: tuple[str, ...]
    categoricals: frozenset[str]
    shuffled: bool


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


def inspect(path: Path, layer: str | None, label: str | None, section: str = "dataset.") -> Part:
    """Describe a file, or raise an `InputError` that says why it cannot be used.

    `section` is the prefix with which error messages name the settings `layer` and `label`.
    """
    with reading(path):
        if not is_folder(path) and not path.stat().st_size:
            raise InputError(f"{path} is empty. Copy or download it again.")
        root = open_group(path)
        if isinstance(root, h5py.File):
            check_filters(root, path)
        if "obs" not in root or "var" not in root:
            raise InputError(
                f"{path} is not AnnData: it holds {', '.join(sorted(root.keys())) or 'nothing'}, but no obs and var. "
                "Convert it to .h5ad first, for example with scanpy."
            )
        key, var = _find_matrix(root, path, layer, section)
        matrix, obs = Matrix(root[key]), root["obs"]
        matrix.check()
        genes = tuple(read_index(root, var))
        if len(genes) != matrix.shape[1]:
            raise ValueError(f"{key} has {matrix.shape[1]} columns and {var} has {len(genes)} genes")
        columns = column_names(obs)
        if label is not None and label not in columns:
            hint = suggest(label, columns)
            if not hint.startswith("Did"):
                hint = f"Set {section}label to one of them, or leave it out."
            raise InputError(f"{path} has no column {label} in obs. It has: {', '.join(columns) or 'none'}. {hint}")
        readable_as_is = (
            key == "X"
            and path.suffix != ".zip"
            and matrix.layout != "csc"
            and not matrix.trips_zarrs
            and matrix.dtype == matrix.stored_dtype
            and "h5sparse_format" not in root[key].attrs
            and not is_array(obs)
            and (label is None or is_plain_column(obs, label))
        )
        file_format = "zarr" if is_folder(path) else "h5ad"
        return Part(
            path=path,
            key=key,
            var_key=var,
            n_obs=matrix.shape[0],
            genes=genes,
            sparse=matrix.layout != "dense",
            dtype=matrix.dtype,
            n_values=matrix.n_values,
            format=file_format if readable_as_is else None,
            obs_columns=tuple(columns),
            categoricals=frozenset(name for name in columns if _is_small_categorical(obs, name)),
            shuffled=bool(root.attrs.get(SHUFFLED_ATTR, False)),
        )


def check_offsets(part: Part) -> None:
    """Raise if the matrix's indptr is damaged anywhere, for which a loader would otherwise get the blame."""
    with reading(part.path):
        Matrix(open_group(part.path)[part.key]).check_offsets()


def _is_small_categorical(obs: Node, name: str) -> bool:
    count = count_categories(obs, name)
    return count is not None and 0 < count <= _MOST_CATEGORIES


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


def _find_matrix(root: Node, path: Path, layer: str | None, section: str) -> tuple[str, str]:
    """The keys of the chosen matrix and of its genes."""
    matrices = matrices_in(root)
    if layer and "layers" in root and layer in root["layers"]:  # A web server may not list it.
        matrices.setdefault(layer, (f"layers/{layer}", "var"))
    chosen = layer or "X"
    if chosen in matrices:
        return matrices[chosen]
    missing = f"{path} has no layer {layer}" if layer else f"{path} has no X"
    if matrices:
        raise InputError(f"{missing}. Set {section}layer to one of: {', '.join(sorted(matrices))}.")
    raise InputError(f"{missing}, and no other matrix of genes. It holds only {', '.join(sorted(root.keys()))}.")


def inspect_beside(part: Part, key: str, setting: str) -> Part | None:
    """The same file with the matrix at `key` in place of its own, or None if that is a data frame.

    `setting` is the one that asked for it, for error messages.
    """
    group, _, name = key.partition("/")
    with reading(part.path):
        root = open_group(part.path)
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
            genes = tuple(read_index(root, "var"))
        if len(genes) != matrix.shape[1]:
            raise ValueError(f"{key} has {matrix.shape[1]} columns and var has {len(genes)} genes")
    sparse = matrix.layout != "dense"
    return replace(part, key=key, genes=genes, sparse=sparse, dtype=matrix.dtype, n_values=matrix.n_values)


def matrix_bytes(part: Part) -> int:
    """The matrix's size on disk, which in HDF5 takes a walk over all its chunks. A zipped store counts whole."""
    with reading(part.path):
        if is_folder(part.path):
            return size_on_disk([part.path / part.key])
        if part.path.suffix == ".zip":
            return part.path.stat().st_size
        node = open_group(part.path)[part.key]
        arrays = [node] if is_array(node) else node.values()
        return sum(array.id.get_storage_size() for array in arrays)
