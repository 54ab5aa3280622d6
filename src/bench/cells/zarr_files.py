"""All that needs zarr itself. `groups.zarr_files` imports this for a zarr file, so an .h5ad works without zarr 3."""

import asyncio
import posixpath
import zipfile
from collections.abc import AsyncIterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import numpy as np
import zarr
from numpy.typing import NDArray
from zarr.core.sync import sync

from bench.cells.remote import ZARR_MARKERS, is_remote, is_web

PYTHON_PIPELINE = {"codec_pipeline.path": "zarr.core.codec_pipeline.BatchedCodecPipeline"}
RECTILINEAR_CHUNKS = {"array.rectilinear_chunks": True}
_MOST_CHUNKS_IN_READ = 32
_READS_IN_FLIGHT = 16


class _WebStore(zarr.storage.FsspecStore):  # type: ignore[misc]
    """A group on a server without index pages lists no members, but gives those that are asked for by name."""

    async def list_dir(self, prefix: str) -> AsyncIterator[str]:
        if await self.fs._exists(f"{self.path}/{prefix}"):
            async for name in super().list_dir(prefix):
                yield name


def open_root(path: Any) -> zarr.Group:
    """Of a folder, here or at a URL, or of a local .zip."""
    if is_web(path):
        return zarr.open_group(_WebStore.from_url(str(path), dict(path.storage_options), read_only=True), mode="r")
    if is_remote(path):
        return zarr.open_group(str(path), mode="r", storage_options=dict(path.storage_options) or None)
    return zarr.open_group(path, mode="r") if path.is_dir() else _open_zipped(path)


def _open_zipped(path: Path) -> zarr.Group:
    with zipfile.ZipFile(path) as archive:
        markers = [name for name in archive.namelist() if posixpath.basename(name) in ZARR_MARKERS]
    # `zip -r` puts the store in a folder inside the archive. The root is the outermost folder with a marker.
    inside = min(map(posixpath.dirname, markers), key=len, default="")
    return zarr.open_group(zarr.storage.ZipStore(path, mode="r"), path=inside, mode="r")


def any_grid() -> AbstractContextManager[object]:
    """zarr 3.4 opens arrays with a rectilinear grid of chunks only if it is told to."""
    allowing: AbstractContextManager[object] = zarr.config.set(RECTILINEAR_CHUNKS)
    return allowing


def with_python_pipeline(array: zarr.Array) -> zarr.Array:
    """The array, opened anew with zarr's own pipeline if the process uses zarrs."""
    if not zarr.config.get("codec_pipeline.path").startswith("zarrs."):
        return array
    with zarr.config.set(PYTHON_PIPELINE):
        return zarr.open_array(array.store, path=array.path, mode="r")


def read_runs(array: zarr.Array, runs: list[tuple[int, int]], chunk: int) -> list[NDArray[Any]]:
    """Read the runs concurrently, and those that share a chunk, of `chunk` rows, in one read.

    A zarr read costs a millisecond, and decodes whole chunks.
    """
    groups = [[runs[0]]]
    for start, stop in runs[1:]:
        group_start, group_stop = groups[-1][0][0], groups[-1][-1][1]
        shares_chunk = start // chunk <= group_stop // chunk
        if shares_chunk and start - group_start < _MOST_CHUNKS_IN_READ * chunk:
            groups[-1].append((start, stop))
        else:
            groups.append([(start, stop)])
    in_flight = asyncio.Semaphore(max(_READS_IN_FLIGHT, zarr.config.get("async.concurrency") or 0))

    async def read(group: list[tuple[int, int]]) -> NDArray[Any]:
        group_start, group_stop = group[0][0], group[-1][1]
        async with in_flight:
            values = await array.async_array.getitem(slice(group_start, group_stop))
        if len(group) == 1:
            return np.asarray(values)
        return np.concatenate([values[start - group_start : stop - group_start] for start, stop in group])

    async def read_all() -> list[NDArray[Any]]:
        return await asyncio.gather(*map(read, groups))

    return list(sync(read_all()))
