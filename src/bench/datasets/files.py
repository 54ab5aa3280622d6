"""The user's own files."""

import functools
import glob
import re
from dataclasses import dataclass, replace
from pathlib import Path

from bench.anndata_io.groups import COLLECTION_ATTRS, is_zarr_folder, open_group
from bench.cache import Cache
from bench.contracts import InputError
from bench.datasets.part import Part, inspect, reading
from bench.datasets.source import Join, Outline, Source
from bench.disk import digest, files_under
from bench.schema import Duration, Positive


@dataclass(frozen=True)
class Files:
    path: str | tuple[str, ...]
    layer: str | None = None
    label: str | None = None
    join: Join = None
    n_files: Positive | None = None
    n_obs: Positive | None = None
    default_seconds: Duration = 30

    def outline(self) -> Outline:
        paths = self._paths()
        stamp = _stamp(paths)
        source = _source(self, paths, stamp)
        used = tuple(part.path for part in source.parts)
        formats: tuple[str, ...] = (source.format,) if source.format else ()
        if formats == ("zarr",) and all(_is_collection(path.parent) for path in used):
            formats = ("zarr_shuffled", "zarr")
        columns = frozenset.intersection(*(part.categoricals for part in source.parts))
        return Outline(
            description=used[0].name + (f" and {len(used) - 1} more" if len(used) > 1 else ""),
            fingerprint=digest(
                stamp if used == paths else _stamp(used), source.parts[0].key, source.genes, source.shape
            ),
            shape=source.shape,
            n_files=len(used),
            sparse=source.sparse,
            row_bytes=source.row_bytes,
            formats=formats,
            label=self.label,
            columns=tuple(sorted(columns | ({self.label} if self.label else set()))),
        )

    def recipe(self) -> None:
        return None

    def source(self, cache: Cache) -> Source:
        paths = self._paths()
        return _source(self, paths, _stamp(paths))

    def _paths(self) -> tuple[Path, ...]:
        patterns = [self.path] if isinstance(self.path, str) else self.path
        paths = [path.resolve() for pattern in patterns for path in _find(pattern)]
        if not paths:
            raise InputError("dataset.path is an empty list. Give a file, a folder or a glob.")
        if len(set(paths)) < len(paths):
            twice = next(path for path in paths if paths.count(path) > 1)
            raise InputError(f"dataset.path names {twice} twice. List each file once.")
        if self.n_files and self.n_files > len(paths):
            raise InputError(f"dataset.n_files={self.n_files}, but dataset.path has only {len(paths)}.")
        return tuple(paths[: self.n_files])


@functools.lru_cache(maxsize=4)
def _source(dataset: Files, paths: tuple[Path, ...], stamp: str) -> Source:
    """Many cases share a dataset. `stamp` is here so that a changed file is inspected again."""
    parts: list[Part] = []
    total = 0
    for path in paths:
        part = inspect(path, dataset.layer, dataset.label)
        if parts and part.genes == parts[0].genes:
            part = replace(part, genes=parts[0].genes)  # One copy of the names, however many files there are.
        if part.n_obs and part.genes:
            parts.append(part)
            total += part.n_obs
        if dataset.n_obs and total >= dataset.n_obs:
            break
    if not parts:
        raise InputError(f"{paths[0]} has no rows or no genes, so there is nothing to load.")
    if dataset.n_obs and dataset.n_obs > total:
        raise InputError(f"dataset.n_obs={dataset.n_obs}, but the files have only {total} rows.")
    return Source(parts, dataset.label, dataset.join, dataset.n_obs)


def _stamp(paths: tuple[Path, ...]) -> str:
    stats = ((file, file.stat()) for file in files_under(paths))
    return digest(paths, sorted((str(file), stat.st_size, stat.st_mtime_ns) for file, stat in stats))


def _find(pattern: str) -> list[Path]:
    if "://" in pattern:
        raise InputError(f"dataset.path={pattern} is a URL. Download the files, and give their path.")
    literal = Path(pattern).expanduser()
    if pattern and literal.exists():
        matches = [literal]
    else:
        matches = _in_order([Path(match) for match in glob.glob(str(literal), recursive=True) if pattern])  # noqa: PTH207
    if not matches:
        raise InputError(f"dataset.path={pattern} matches nothing. Relative paths start at {Path.cwd()}.")
    return [path for match in matches for path in _parts_of(match)]


def _parts_of(path: Path) -> list[Path]:
    if _is_collection(path):
        return _in_order(list(path.glob("dataset_*")))
    if not path.is_dir() or is_zarr_folder(path):
        return [path]
    with reading(path):
        visible = [child for child in path.iterdir() if not child.name.startswith(".")]
    found = [child for child in visible if child.name.endswith((".h5ad", ".zarr.zip")) or is_zarr_folder(child)]
    if not found:
        raise InputError(f"The folder {path} holds no .h5ad, .zarr or .zarr.zip. To look deeper, use {path}/**/*.h5ad")
    return [part for child in _in_order(found) for part in _parts_of(child)]


def _is_collection(path: Path) -> bool:
    with reading(path):
        return is_zarr_folder(path) and open_group(path).attrs.get("encoding-type") == COLLECTION_ATTRS["encoding-type"]


def _in_order(paths: list[Path]) -> list[Path]:
    """plate2 before plate10."""
    return sorted(paths, key=lambda path: re.sub(r"\d+", lambda digits: digits[0].zfill(20), str(path)))
