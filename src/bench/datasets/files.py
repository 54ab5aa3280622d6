"""The user's own files."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import h5py

from bench.cells.atlas import Atlas
from bench.cells.columns import count_categories
from bench.cells.errors import InputError
from bench.cells.file_search import find, in_collection, is_parquet, would_find
from bench.cells.groups import Node, chunk_rows, filter_numbers, is_array
from bench.cells.listing import content_digest, digest, size_on_disk, stamp
from bench.cells.matrix import Matrix
from bench.cells.opening import check_listed_once, check_together, checked_choices, sharing_genes
from bench.cells.part import Choices, Join, Part, inspect, reading, split_address
from bench.cells.remote import is_folder, is_remote, locate
from bench.cells.source import Source
from bench.config import Duration, Positive
from bench.datasets.base import Dataset, Outline, Whole
from bench.datasets.gene_list import read_genes
from bench.datasets.parquet_source import ParquetSource, Shard, inspect_shard
from bench.writers.cache import Cache, Recipe, check_copyable, copying

type Names = str | tuple[str, ...]

_MOST_CATEGORIES = 10_000
# The value of `store.compressor` that stands for each of HDF5's filters, and for each of zarr's codecs.
_HDF5_COMPRESSORS = {1: "gzip", 32000: "lzf", 32001: "lz4", 32015: "zstd"}
_ZARR_COMPRESSORS = {"gzip": "gzip", "zlib": "gzip", "blosc": "lz4", "zstd": "zstd"}


@dataclass(frozen=True, kw_only=True)
class Reading(Dataset):
    """What to read of AnnData files, wherever they come from. conf/dataset/files.yaml explains the settings."""

    layer: Names | None = None
    label: str | None = None
    join: Join = None
    genes: Names | None = None
    gene_key: Names | None = None
    metadata: str | None = None
    n_files: Positive | None = None
    n_obs: Positive | None = None
    default_seconds: Duration = 30

    def choices(self) -> Choices:
        genes = read_genes(Path(self.genes).expanduser()) if isinstance(self.genes, str) else self.genes
        metadata = (
            self.metadata if not self.metadata or is_remote(self.metadata) else str(locate(self.metadata).resolve())
        )
        return replace(checked_choices(genes, self.join, self.gene_key, self.layer, metadata), section="dataset.")


@dataclass(frozen=True)
class Files(Reading):
    """AnnData or Parquet files, local or remote."""

    path: Names
    stream: bool = True

    def outline(self) -> Outline:
        all_paths = self._all_paths()
        source = self._opened(all_paths[: self.n_files])
        if isinstance(source, ParquetSource):
            return self._outline_of_parquet(source, all_paths)
        used, choices, version = source.paths, source.choices, stamp(source.paths)
        as_stored = _as_stored(source)
        formats = as_stored.formats if not source.alignment.moves and _has_own_names_and_obs(source) else ()
        in_place = source.file_rows is None
        others = _other_facts(source)
        arguments = {name: getattr(choices, name) for name in ("genes", "join", "gene_key", "layer", "metadata")}
        return Outline(
            description=_described(used),
            fingerprint=digest(version, source.parts[0].key, source.genes, source.shape, *others),
            content=_content(used, version, source.parts[0].key, digest(source.genes), source.shape, *others),
            shape=source.shape,
            n_files=len(used),
            sparse=source.sparse,
            row_bytes=source.row_bytes,
            formats=formats if in_place else (),
            atlas_formats=as_stored.atlas_formats if in_place else (),
            atlas={name: value for name, value in arguments.items() if value} if not formats else {},
            label=self.label,
            columns=tuple(sorted(as_stored.categoricals | ({self.label} if self.label else set()))),
            remote=self.stream and any(map(is_remote, used)),
            whole=_whole_of(source, all_paths, formats) if self.n_obs or self.n_files else None,
            drops_genes=source.alignment.drops,
        )

    def _outline_of_parquet(self, source: ParquetSource, all_paths: tuple[Path, ...]) -> Outline:
        """No loader reads these in place, since a streamed row would not bring its number for the audit."""
        n_obs = _rows_of_all(all_paths, source.paths, sum(shard.n_obs for shard in source.shards))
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
        used = self._opened(paths).paths
        check_copyable(used)
        return copying(f"download-{stamp(used)}", f"a copy of {self.outline().description}", used)

    def source(self, cache: Cache) -> Source:
        download = self.recipe()
        return self._opened(self.copied_to(cache.ensure(download).paths) if download else self._paths())

    def copied_to(self, copies: Sequence[Path]) -> tuple[Path, ...]:
        """The addresses in copies of the files. Those of MuData all name the same modality."""
        _, group = split_address(locate(self._patterns[0]))
        return tuple(path / group for path in copies)

    def would_find(self, path: Path) -> bool:
        return any(would_find(pattern, path) for pattern in self._patterns)

    @property
    def _patterns(self) -> tuple[str, ...]:
        return (self.path,) if isinstance(self.path, str) else self.path

    def _opened(self, paths: tuple[Path, ...]) -> Atlas | ParquetSource:
        choices = self.choices()
        return _source(self, choices, paths, stamp(_files_of(paths)) + _metadata_digest(choices))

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


@dataclass(frozen=True)
class _AsStored:
    """The `formats` in which any library reads the files as they lie, and those in which an `Atlas` does so quickly.

    `categoricals` are the columns of `obs` that are cheap enough for every store to carry.
    """

    formats: tuple[str, ...]
    atlas_formats: tuple[str, ...]
    categoricals: frozenset[str]


@functools.lru_cache(maxsize=4)
def _as_stored(atlas: Atlas) -> _AsStored:
    kinds, categoricals, are_quick, are_plain = set(), [], True, True
    for part in atlas.parts:
        with reading(part.path):
            root = part.open()
            matrix, obs = Matrix(root[part.key]), root["obs"]
            kinds.add(("zarr" if is_folder(part.path) else "h5ad", part.sparse, part.dtype))
            counts = {name: count_categories(obs, name) for name in part.obs_columns}
            categoricals.append({name for name, count in counts.items() if count and count <= _MOST_CATEGORIES})
            are_quick &= part.path.suffix != ".zip" and not part.group
            are_quick &= not matrix.trips_zarrs and matrix.dtype == matrix.stored_dtype
            are_plain &= part.key == "X" and part.layout != "csc" and not part.from_cell_ranger and not is_array(obs)
            are_plain &= "h5sparse_format" not in root[part.key].attrs
            are_plain &= atlas.label is None or (atlas.label in counts and _is_plain_column(obs, atlas.label))
    formats: tuple[str, ...] = (min(kind for kind, _, _ in kinds),) if are_quick else ()
    if formats == ("zarr",) and all(map(in_collection, atlas.paths)):
        formats = ("zarr_shuffled", "zarr")
    for_all = formats if are_plain and len(kinds) == 1 else ()
    return _AsStored(for_all, formats, frozenset(set.intersection(*categoricals)))


def _is_plain_column(obs: Node, name: str) -> bool:
    """Whether libraries that read `obs` by hand get this column right. lamindb 2.12 misreads the other kinds."""
    if is_array(obs) or "categories" in obs[name].attrs:
        return False
    count = count_categories(obs, name)
    return count is None or (count > 0 and is_array(obs[name]["categories"]))


def _has_own_names_and_obs(atlas: Atlas) -> bool:
    return not atlas.choices.metadata and all(part.genes == atlas.genes and not part.gene_key for part in atlas.parts)


def _other_facts(atlas: Atlas) -> list[object]:
    """What else decides the rows, beside the files, the first one's matrix and the genes. Often there is nothing."""
    places = [(part.group, part.key, part.gene_key) for part in atlas.parts]
    facts: list[object] = [] if set(places) == {("", atlas.parts[0].key, None)} else [digest(places)]
    return [*facts, _metadata_digest(atlas.choices)] if atlas.choices.metadata else facts


def _metadata_digest(choices: Choices) -> str:
    path = locate(choices.metadata) if choices.metadata else None
    return (content_digest([path]) or stamp([path])) if path else ""


def _files_of(addresses: Sequence[Path]) -> list[Path]:
    return [split_address(address)[0] for address in addresses]


@functools.lru_cache(maxsize=4)
def _content(paths: tuple[Path, ...], version: str, *facts: object) -> str | None:
    return content_digest(paths, *facts)


def _described(paths: tuple[Path, ...]) -> str:
    return paths[0].name + (f" and {len(paths) - 1} more" if len(paths) > 1 else "")


@functools.lru_cache(maxsize=4)
def _source(dataset: Files, choices: Choices, paths: tuple[Path, ...], version: str) -> Atlas | ParquetSource:
    """The result is cached, since many cases share a dataset. With `version`, a changed file is inspected again."""
    if not is_parquet(paths[0]):
        parts = sharing_genes(_enough(_parts(choices, paths), dataset.n_obs, paths[0]))
        check_together(parts, choices, "dataset.path")
        return Atlas.of(parts, choices)[: dataset.n_obs].with_label(dataset.label)
    if given := [name for name in ("layer", "genes", "gene_key", "metadata") if getattr(choices, name)]:
        raise InputError(f"{paths[0]} holds one matrix, and no layers or var. Leave out dataset.{given[0]}.")
    shards = _enough((inspect_shard(path, dataset.label) for path in paths), dataset.n_obs, paths[0])
    return ParquetSource(list(shards), dataset.label, dataset.n_obs)


def _parts(choices: Choices, paths: tuple[Path, ...]) -> Iterator[Part]:
    """The AnnData files that have any genes."""
    for path in paths:
        part = inspect(path, choices)
        if not is_remote(path):
            with reading(part.path):
                part.matrix().check_offsets()  # Or a loader would get the blame for a damaged indptr.
        if part.genes:
            yield part


def _enough[File: (Part, Shard)](files: Iterator[File], n_obs: int | None, first: Path) -> Iterator[File]:
    """Those that have rows, until they have `n_obs` together. Later ones are not inspected."""
    total = 0
    for file in files:
        if file.n_obs:
            yield file
            total += file.n_obs
        if n_obs and total >= n_obs:
            break
    if not total:
        raise InputError(f"{first} has no rows or no genes, so there is nothing to load.")
    if n_obs and n_obs > total:
        raise InputError(f"dataset.n_obs={n_obs}, but the files have only {total} rows.")


def _whole_of(sample: Atlas, paths: Sequence[Path], formats: tuple[str, ...]) -> Whole | None:
    """`paths` are all the files, and `formats` those of the sample's files. None if the sample has all their rows."""
    n_obs = _rows_of_all(_files_of(paths), sample.paths, sum(part.n_obs for part in sample.parts))
    return None if n_obs == len(sample) else Whole(n_obs, formats, _store_settings(sample.parts[0]) if formats else {})


def _rows_of_all(paths: Sequence[Path], read: Sequence[Path], rows_in_read: int) -> int:
    """The files after those that were `read` are not opened. Their rows are estimated from their size."""
    unread = paths[paths.index(read[-1]) + 1 :]
    return rows_in_read + (round(rows_in_read * size_on_disk(unread) / size_on_disk(read)) if unread else 0)


def _store_settings(part: Part) -> dict[str, Any]:
    """The settings that write a store with the file's compression and chunks. An uncompressed .h5ad needs none."""
    with reading(part.path):
        matrix = part.open()[part.key]
        values = matrix if is_array(matrix) else matrix["data"]
        if isinstance(values, h5py.Dataset):
            names = [_HDF5_COMPRESSORS.get(number) for number in filter_numbers(values)]
        else:
            codecs = [getattr(codec, "codec_id", None) or codec.to_dict()["name"] for codec in values.compressors]
            names = [_ZARR_COMPRESSORS.get(codec) for codec in codecs] or ["none"]
        compressor = next(filter(None, names), None)
        if compressor is None:
            return {}
        rows = chunk_rows(values) * part.n_obs / max(1, values.shape[0])
    return {"compressor": compressor, "chunk_size": max(1, round(rows))}
