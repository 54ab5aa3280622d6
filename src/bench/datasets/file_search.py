"""Find the AnnData files that a path, a folder, a glob or a URL stands for."""

import glob
import re
from pathlib import Path
from typing import Any

from bench.contracts import InputError
from bench.datasets.part import reading
from bench.io.anndata.groups import COLLECTION_ATTRS, is_zarr_folder, open_group
from bench.io.remote import is_remote, listing, locate, reaching


def find(pattern: str, key: str = "dataset.path") -> list[Path]:
    """The files that a pattern stands for, in natural order. `key` is the setting that an error message names."""
    literal = locate(pattern)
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
    return [path.resolve() for match in matches for path in _parts_of(match)]


def _remote_matches(url: Any, key: str) -> list[Path]:
    if not glob.has_magic(url.path):
        listing(url)  # Raises the true cause, where `exists` would only say no.
        return [url]
    if not (matches := url.fs.glob(url.path)):
        raise InputError(f"{key}={url} matches nothing.")
    return in_order([locate(url.fs.unstrip_protocol(match)) for match in matches])


def _parts_of(path: Path) -> list[Path]:
    """The path itself if it is one AnnData file or zarr group, or those that it holds as a folder or a collection."""
    if is_collection(path):
        return in_order(list(path.glob("dataset_*")))
    if not path.is_dir() or is_zarr_folder(path):
        return [path]
    with reading(path):
        visible = [child for child in path.iterdir() if not child.name.startswith(".")]
    found = [child for child in visible if child.name.endswith((".h5ad", ".zarr.zip")) or is_zarr_folder(child)]
    if not found:
        raise InputError(f"The folder {path} holds no .h5ad, .zarr or .zarr.zip. To look deeper, use {path}/**/*.h5ad")
    return [part for child in in_order(found) for part in _parts_of(child)]


def is_collection(path: Path) -> bool:
    """Whether the path is an annbatch collection."""
    with reading(path):
        return is_zarr_folder(path) and open_group(path).attrs.get("encoding-type") == COLLECTION_ATTRS["encoding-type"]


def in_order(paths: list[Path]) -> list[Path]:
    """The paths in natural order, in which plate2 comes before plate10."""
    return sorted(paths, key=lambda path: re.sub(r"\d+", lambda digits: digits[0].zfill(20), str(path)))
