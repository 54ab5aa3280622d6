"""The user's own files."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from bench.cells.anndata_source import AnnDataSource, Join
from bench.cells.errors import InputError
from bench.cells.file_search import find, in_collection, is_parquet, would_find
from bench.cells.listing import content_digest, digest, stamp
from bench.cells.part import Part, check_offsets, inspect
from bench.cells.remote import is_remote
from bench.cells.repeats import check_listed_once, check_no_store_beside_its_files
from bench.cells.source import Source
from bench.config import Duration, Positive
from bench.datasets.base import Dataset
from bench.datasets.outline import Outline, Whole
from bench.datasets.parquet_source import ParquetSource, Shard, inspect_shard
from bench.datasets.whole import rows_of_all, whole_of
from bench.writers.cache import Cache, Recipe, check_copyable, copying


@dataclass(frozen=True)
class Files(Dataset):
    """AnnData or Parquet files, local or remote. conf/dataset/files.yaml explains the settings."""

    path: str | tuple[str, ...]
    layer: str | None = None
    label: str | None = None
    join: Join = None
    n_files: Positive | None = None
    n_obs: Positive | None = None
    stream: bool = True
    default_seconds: Duration = 30

    def outline(self) -> Outline:
        all_paths = self._all_paths()
        paths = all_paths[: self.n_files]
        source = _source(self, paths, stamp(paths))
        if isinstance(source, ParquetSource):
            return self._outline_of_parquet(source, all_paths)
        used = source.paths
        version = stamp(used)
        formats: tuple[str, ...] = (source.format,) if source.format else ()
        if formats == ("zarr",) and all(map(in_collection, used)):
            formats = ("zarr_shuffled", "zarr")
        formats_in_place = () if source.ends_inside_file else formats
        columns = frozenset.intersection(*(part.categoricals for part in source.parts))
        if self.label:
            columns |= {self.label}
        return Outline(
            description=_described(used),
            fingerprint=digest(version, source.parts[0].key, source.genes, source.shape),
            content=_content(used, version, source.parts[0].key, digest(source.genes), source.shape),
            shape=source.shape,
            n_files=len(used),
            sparse=source.sparse,
            row_bytes=source.row_bytes,
            formats=() if source.genes_differ else formats_in_place,
            label=self.label,
            columns=tuple(sorted(columns)),
            remote=self.stream and any(map(is_remote, used)),
            whole=whole_of(source, all_paths, formats) if self.n_obs or self.n_files else None,
            join=self.join if source.genes_differ else None,
            joined_formats=formats_in_place if source.genes_differ else (),
            raw=source.parts[0].var_key != "var",
            label_types_differ=self.label is not None and _label_types_differ(source),
        )

    def _outline_of_parquet(self, source: ParquetSource, all_paths: tuple[Path, ...]) -> Outline:
        """No loader reads these in place, since a streamed row would not bring its number for the audit."""
        n_obs = rows_of_all(all_paths, source.paths, sum(shard.n_obs for shard in source.shards))
        return Outline(
            description=_described(source.paths),
            fingerprint=digest(stamp([*source.paths, source.gene_table]), source.shape),
            content=_content(source.paths, stamp(source.paths), source.shape),
            shape=source.shape,
            n_files=len(source.paths),
            sparse=True,
            row_bytes=source.row_bytes,
            formats=(),
            label=self.label,
            columns=(self.label,) if self.label else (),
            whole=Whole(n_obs, (), {}) if n_obs > source.shape[0] else None,
        )

    def recipe(self) -> Recipe | None:
        """The download of remote files, unless they are streamed, or are read only to be converted."""
        paths = self._paths()
        if self.stream or is_parquet(paths[0]) or not any(map(is_remote, paths)):
            return None
        used = _source(self, paths, stamp(paths)).paths
        check_copyable(used)
        return copying(f"download-{stamp(used)}", f"a copy of {self.outline().description}", used)

    def source(self, cache: Cache) -> Source:
        download = self.recipe()
        paths = cache.ensure(download).paths if download else self._paths()
        return _source(self, paths, stamp(paths))

    def would_find(self, path: Path) -> bool:
        return any(would_find(pattern, path) for pattern in self._patterns)

    @property
    def _patterns(self) -> tuple[str, ...]:
        return (self.path,) if isinstance(self.path, str) else self.path

    def _paths(self) -> tuple[Path, ...]:
        return self._all_paths()[: self.n_files]

    def _all_paths(self) -> tuple[Path, ...]:
        paths = [path for pattern in self._patterns for path in find(pattern)]
        if not paths:
            raise InputError("dataset.path names no file of cells. Give a file, a folder or a glob.")
        check_listed_once(paths, "dataset.path")
        if len(set(map(is_parquet, paths))) > 1:
            raise InputError("dataset.path names both Parquet and AnnData files. Give files of one kind.")
        if self.n_files and self.n_files > len(paths):
            raise InputError(f"dataset.n_files={self.n_files}, but dataset.path has only {len(paths)}.")
        return tuple(paths)


@functools.lru_cache(maxsize=4)
def _label_types_differ(source: AnnDataSource) -> bool:
    types = source.value_types(str(source.label)) if len(source.parts) > 1 else set()
    return len({"whole" if dtype.kind in "iu" else dtype for dtype in types}) > 1


@functools.lru_cache(maxsize=4)
def _content(paths: tuple[Path, ...], version: str, *facts: object) -> str | None:
    return content_digest(paths, *facts)


def _described(paths: tuple[Path, ...]) -> str:
    return paths[0].name + (f" and {len(paths) - 1} more" if len(paths) > 1 else "")


@functools.lru_cache(maxsize=4)
def _source(dataset: Files, paths: tuple[Path, ...], version: str) -> AnnDataSource | ParquetSource:
    """The result is cached, since many cases share a dataset. With `version`, a changed file is inspected again."""
    if not is_parquet(paths[0]):
        parts = _enough(_parts(dataset, paths), dataset.n_obs, paths[0])
        check_no_store_beside_its_files(parts, "dataset.path")
        return AnnDataSource(parts, dataset.label, dataset.join, dataset.n_obs)
    if dataset.layer is not None:
        raise InputError(f"{paths[0]} holds one matrix, and no layers. Leave out dataset.layer.")
    shards = _enough((inspect_shard(path, dataset.label) for path in paths), dataset.n_obs, paths[0])
    return ParquetSource(shards, dataset.label, dataset.n_obs)


def _parts(dataset: Files, paths: tuple[Path, ...]) -> Iterator[Part]:
    """The AnnData files that have any genes."""
    genes: tuple[str, ...] = ()
    for path in paths:
        part = inspect(path, dataset.layer, dataset.label)
        if not is_remote(path):
            check_offsets(part)
        if part.genes != genes:  # Otherwise they share one copy of the names, however many files there are.
            genes = part.genes
        if genes:
            yield replace(part, genes=genes)


def _enough[File: (Part, Shard)](files: Iterator[File], n_obs: int | None, first: Path) -> list[File]:
    """Those that have rows, until they have `n_obs` together. Later ones are not inspected."""
    found, total = [], 0
    for file in files:
        if file.n_obs:
            found.append(file)
            total += file.n_obs
        if n_obs and total >= n_obs:
            break
    if not found:
        raise InputError(f"{first} has no rows or no genes, so there is nothing to load.")
    if n_obs and n_obs > total:
        raise InputError(f"dataset.n_obs={n_obs}, but the files have only {total} rows.")
    return found
