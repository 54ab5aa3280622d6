"""The user's own files."""

import functools
from dataclasses import dataclass, replace
from pathlib import Path

from bench.contracts import InputError
from bench.datasets.anndata_source import AnnDataSource, Join
from bench.datasets.base import Dataset
from bench.datasets.file_search import find, in_collection, repeated
from bench.datasets.part import Part, check_offsets, inspect
from bench.datasets.source import Outline, Source
from bench.datasets.whole import whole_of
from bench.io.cache import Cache, Recipe, copying
from bench.io.disk import digest, stamp
from bench.io.remote import is_folder, is_remote, is_web
from bench.schema import Duration, Positive


@dataclass(frozen=True)
class Files(Dataset):
    """AnnData files, local or remote. docs/data.md explains the settings."""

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
        used = source.paths
        formats: tuple[str, ...] = (source.format,) if source.format else ()
        if formats == ("zarr",) and all(map(in_collection, used)):
            formats = ("zarr_shuffled", "zarr")
        formats_in_place = () if source.ends_inside_file else formats
        columns = frozenset.intersection(*(part.categoricals for part in source.parts))
        if self.label:
            columns |= {self.label}
        description = used[0].name
        if len(used) > 1:
            description += f" and {len(used) - 1} more"
        return Outline(
            description=description,
            fingerprint=digest(stamp(used), source.parts[0].key, source.genes, source.shape),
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
        )

    def recipe(self) -> Recipe | None:
        """The download of remote files, unless they are streamed."""
        paths = self._paths()
        if self.stream or not any(map(is_remote, paths)):
            return None
        used = _source(self, paths, stamp(paths)).paths
        if folder := next((path for path in used if is_web(path) and is_folder(path)), None):
            raise InputError(f"A web server need not list the chunks of {folder}, so use dataset.stream=true for it.")
        return copying(f"download-{stamp(used)}", f"a copy of {self.outline().description}", used)

    def source(self, cache: Cache) -> Source:
        download = self.recipe()
        paths = cache.ensure(download).paths if download else self._paths()
        return _source(self, paths, stamp(paths))

    def _paths(self) -> tuple[Path, ...]:
        return self._all_paths()[: self.n_files]

    def _all_paths(self) -> tuple[Path, ...]:
        patterns = [self.path] if isinstance(self.path, str) else self.path
        paths = [path for pattern in patterns for path in find(pattern)]
        if not paths:
            raise InputError("dataset.path is an empty list. Give a file, a folder or a glob.")
        if twice := repeated(paths):
            raise InputError(f"dataset.path names {twice} twice. List each file once.")
        if self.n_files and self.n_files > len(paths):
            raise InputError(f"dataset.n_files={self.n_files}, but dataset.path has only {len(paths)}.")
        return tuple(paths)


@functools.lru_cache(maxsize=4)
def _source(dataset: Files, paths: tuple[Path, ...], version: str) -> AnnDataSource:
    """Inspect as many of the files as `n_obs` needs.

    The result is cached, since many cases share a dataset. `version` is here so that a changed file is inspected again.
    """
    parts: list[Part] = []
    total = 0
    for path in paths:
        part = inspect(path, dataset.layer, dataset.label)
        if not is_remote(path):
            check_offsets(part)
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
    return AnnDataSource(parts, dataset.label, dataset.join, dataset.n_obs)
