"""Find the files of cells that a path, a folder, a glob or a URL stands for."""

import fnmatch
import glob
import itertools
import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from bench.cells.errors import InputError
from bench.cells.groups import COLLECTION_ATTRS, is_zarr_folder, open_group
from bench.cells.part import cell_ranger_group, reading
from bench.cells.remote import children, file_system, is_folder, is_remote, is_web, locate, reaching

GENE_TABLE = "gene_metadata.parquet"  # Beside Parquet files of cells, it names their genes.
_BRACES = re.compile(r"\{([^{}]*,[^{}]*)\}")
_MODALITY = re.compile(r"(.*\.h5mu)/(mod/[^/]+)/?")
_MOST_BRACES = 100_000  # Patterns that one with braces may come to.


def find(pattern: str, key: str = "dataset.path", options: Mapping[str, Any] | None = None) -> list[Path]:
    """The files that a pattern stands for, in natural order. `key` is the setting that an error message names.

    `options` are those for fsspec.
    """
    if modality := _MODALITY.fullmatch(pattern):
        return [path / modality[2] for path in find(modality[1], key, options)]
    if not is_remote(pattern) and locate(pattern).exists():
        return _find_one(pattern, key, options)
    return [path for spelled in _without_braces(pattern, key) for path in _find_one(spelled, key, options)]


def would_find(pattern: str, path: Path) -> bool:
    """Whether a new file at this resolved path would match the pattern, or lie in a folder that does."""
    for spelled in () if is_remote(pattern) and not pattern.startswith("file://") else _without_braces(pattern, "path"):
        wanted = locate(spelled).resolve()
        if wanted in path.parents or any(fnmatch.fnmatchcase(str(own), str(wanted)) for own in (path, *path.parents)):
            return True
    return False


def _without_braces(pattern: str, key: str) -> list[str]:
    """As a shell makes a.h5 and b.h5 of {a,b}.h5."""
    pieces = _BRACES.split(pattern)  # Every other one stood in braces.
    choices = [piece.split(",") if index % 2 else [piece] for index, piece in enumerate(pieces)]
    if math.prod(map(len, choices)) > _MOST_BRACES:
        raise InputError(f"The braces in {key} stand for over {_MOST_BRACES:,} names. Use a glob.")
    return list(map("".join, itertools.product(*choices)))


def _find_one(pattern: str, key: str, options: Mapping[str, Any] | None) -> list[Path]:
    literal = locate(pattern, options)
    if is_remote(literal):
        with reaching(pattern):
            return [path for match in _remote_matches(literal, key) for path in _parts_of(match)]
    if not pattern:  # As a `Path`, it would be the current folder.
        matches = []
    elif literal.exists():
        matches = [literal]
    else:
        matches = in_order([Path(match) for match in glob.glob(str(literal), recursive=True)])  # noqa: PTH207
    if not matches:
        raise InputError(f"{key}={pattern} matches nothing. Relative paths start at {Path.cwd()}.")
    return [_resolved(path) for match in matches for path in _parts_of(match)]


def _resolved(path: Path) -> Path:
    """Hugging Face's cache links each Parquet file to a blob that has no name, and no table of genes near it."""
    return path.parent.resolve() / path.name if is_parquet(path) else path.resolve()


def _remote_matches(url: Any, key: str) -> list[Path]:
    files = file_system(url)
    files.invalidate_cache()
    if not glob.has_magic(url.path.partition("?")[0] if is_web(url) else url.path):
        if not is_folder(url):
            files.info(url.path)  # Raises the true cause, where `exists` would only say no.
        return [url]
    if not (matches := files.glob(url.path)):
        raise InputError(f"{key}={url} matches nothing.")
    return in_order([locate(files.unstrip_protocol(match), url.storage_options) for match in matches])


def _parts_of(path: Path) -> list[Path]:
    """The path itself if it is one file of cells or a zarr group, or those that it holds as a folder or collection."""
    if not is_folder(path):
        return [] if path.name == GENE_TABLE else [path]
    if is_collection(path):
        numbered = (path / f"dataset_{number}" for number in itertools.count())
        listed = [child for child in children(path) if child.name.startswith("dataset_")]
        return in_order(listed) or list(itertools.takewhile(is_zarr_folder, numbered))
    if is_zarr_folder(path):
        return [path]
    with reading(path):
        visible = [child for child in children(path) if not child.name.startswith(".")]
    found = [child for child in visible if child.name.endswith((".h5ad", ".zarr.zip")) or is_zarr_folder(child)]
    others = [child for child in visible if child.name.endswith((".h5", ".hdf5", ".h5mu"))]
    # Beside those, only Cell Ranger's files count, and not if one of those was made from them and has their name.
    names = {child.stem for child in found}
    found += [child for child in others if not names or (child.stem not in names and _is_cell_rangers(child))]
    found = found or [child for child in visible if is_parquet(child)]
    if not found and {"data", "metadata"} <= {child.name for child in visible}:  # As Tahoe-100M is downloaded.
        found = [path / "data"]
    if not found:
        raise InputError(
            f"The folder {path} holds no .h5ad, .h5, .zarr, .zarr.zip or .parquet. To look deeper, use {path}/**/*.h5ad"
        )
    return [part for child in in_order(found) for part in _parts_of(child)]


def _is_cell_rangers(path: Path) -> bool:
    with reading(path):
        return cell_ranger_group(open_group(path)) is not None


def is_collection(path: Path) -> bool:
    """Whether the path is an annbatch collection."""
    with reading(path):
        return is_zarr_folder(path) and open_group(path).attrs.get("encoding-type") == COLLECTION_ATTRS["encoding-type"]


def in_collection(path: Path) -> bool:
    """Whether the path is a part of an annbatch collection. For any other name, its folder need not be readable."""
    return path.name.startswith("dataset_") and is_collection(path.parent)


def in_order(paths: list[Path]) -> list[Path]:
    """The paths in natural order, in which plate2 comes before plate10."""
    return sorted(paths, key=lambda path: re.sub(r"\d+", lambda digits: digits[0].zfill(20), str(path)))


def is_parquet(path: Path) -> bool:
    return path.name.endswith(".parquet")
