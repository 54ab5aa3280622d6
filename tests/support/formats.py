"""Files for every route of `DirectLoader`, and what anndata reads from them."""

from pathlib import Path

import anndata
import h5py
import numcodecs
import numpy as np
import scipy.sparse as sp
import torch

from bench.cells.groups import read_elem
from support import dense, need_module, need_zarr

# hdf5plugin's filters by their registered numbers, so that the tests can be collected on a machine that lacks it.
BLOSC = {"compression": 32001, "compression_opts": (0, 0, 0, 0, 5, 1, 1)}
ZSTD = {"compression": 32015, "compression_opts": (3,)}
ZARR_ZSTD = {"name": "zstd", "configuration": {}}  # As zarr's metadata has it, since zarr 2 lacks the classes.

# By name: the file's suffix, how its arrays are created, and the route that should read them.
KINDS = {
    "contiguous": (".h5ad", {"chunks": None}, "mmap"),
    "chunked": (".h5ad", {}, "mmap"),
    "gzip": (".h5ad", {"compression": "gzip"}, "gzip"),
    "shuffled gzip": (".h5ad", {"compression": "gzip", "shuffle": True}, "gzip"),
    "blosc": (".h5ad", BLOSC, "blosc"),
    "zstd": (".h5ad", ZSTD, "zstd"),
    "lzf": (".h5ad", {"compression": "lzf"}, "general"),
    "v2 blosc": (".zarr", {"compressors": numcodecs.Blosc()}, "blosc"),
    "v2 zlib": (".zarr", {"compressors": numcodecs.Zlib()}, "gzip"),
    "v2 bz2": (".zarr", {"compressors": numcodecs.BZ2()}, "general"),
    "v3 plain": (".zarr", {"compressors": None}, "pread"),
    "v3 zstd": (".zarr", {"compressors": ZARR_ZSTD}, "zstd"),
    "sharded blosc": (".zarr", {"compressors": {"name": "blosc", "configuration": {}}}, "blosc"),
    "sharded gzip": (".zarr", {"compressors": {"name": "gzip", "configuration": {}}}, "gzip"),
    "sharded zstd": (".zarr", {"compressors": ZARR_ZSTD}, "zstd"),
    "sharded plain": (".zarr", {"compressors": None}, "pread"),
}


write_elem = (anndata.io if hasattr(anndata, "io") else anndata.experimental).write_elem


def writable(path, mode="r+", **for_zarr):
    if Path(path).suffix == ".h5ad":
        return h5py.File(path, mode)
    need_zarr()
    return need_module("zarr").open_group(path, mode=mode, **for_zarr)


def write_as(folder, name, kind, x, chunk=(7, 3), index_type="int32", fill=0):
    """Chunks that hold only `fill` are never written."""
    suffix, options, _ = KINDS[kind]
    if kind in ("blosc", "zstd"):
        need_module("hdf5plugin")
    path = Path(folder, name + suffix)
    root = writable(path, "w", zarr_format=2 if "v2" in kind else 3)
    write_elem(root, "obs", anndata.AnnData(shape=x.shape).obs)
    write_elem(root, "var", anndata.AnnData(shape=x.shape).var)

    def add(key, values, fill):
        chunks = chunk[: values.ndim]
        if suffix == ".zarr":
            shards = {"shape": tuple(3 * size for size in chunks), "index_location": ("end", "start")[chunk[0] % 2]}
            shards = shards if "sharded" in kind else None
            shape = {"shape": values.shape, "dtype": values.dtype, "chunks": chunks, "shards": shards}
            root.create_array(key, fill_value=fill, **shape, **options)[...] = values
            return
        layout = options if kind == "contiguous" else {"chunks": chunks, "maxshape": (None,) * values.ndim, **options}
        array = root.create_dataset(key, values.shape, values.dtype, fillvalue=fill, **layout)
        for piece in array.iter_chunks() if array.chunks and values.size else [...]:
            if (values[piece] != fill).any():
                array[piece] = values[piece]

    if sp.issparse(x):
        root.create_group("X").attrs.update({"encoding-type": f"{x.format}_matrix", "encoding-version": "0.1.0"})
        root["X"].attrs["shape"] = list(x.shape)
        add("X/data", x.data, x.dtype.type(fill))
        add("X/indices", x.indices.astype(index_type), 0)
        add("X/indptr", x.indptr, 0)
    else:
        add("X", x, x.dtype.type(fill))
        root["X"].attrs.update({"encoding-type": "array", "encoding-version": "0.2.0"})
    if suffix == ".h5ad":
        root.close()
    return path


def anndata_reads(path):
    return dense(read_elem(writable(path, "r")["X"])).astype(np.float32)


def in_order(loader):
    batches = list(loader)  # All are held at once, so none may have been overwritten.
    assert len(batches) == len(loader)
    assert {batch.x.dtype for batch in batches} == {torch.float32}
    rows = np.concatenate([batch.rows for batch in batches])
    assert sorted(rows) == list(range(loader.shape[0]))
    return np.concatenate([batch.x.to_dense() for batch in batches])[np.argsort(rows)]


def random_case(folder, kind, seed):
    """Some random files of this kind, the values that anndata reads from them, and random arguments for a loader."""
    rng = np.random.default_rng([seed, *kind.encode()])
    pick = lambda *options: options[rng.integers(len(options))]  # noqa: E731
    dtype = np.dtype(pick("float32", "float64", "uint8", "int8", "uint16", "int32", "int64", "bool"))
    layout, n_vars, fill = pick(sp.csr_matrix, sp.csr_matrix, np.asarray), pick(1, 5, 23, 90), pick(0, 1)
    paths = []
    for index in range(pick(1, 2)):
        shape = (pick(1, 9, 40), n_vars)
        x = (rng.integers(-300, 70_000, shape) / pick(1, 8)).astype(np.int64 if dtype.kind != "f" else dtype)
        x = (x * (rng.random(shape) < pick(0, 0.2, 1))).astype(dtype)
        x[rng.random(len(x)) < 0.2] = 0
        x[len(x) // 2 : len(x) // 2 + pick(0, 12)] = fill
        chunk = (pick(4, 7, 64, 1001), pick(2, 5, 30)) if n_vars < 90 else (pick(64, 1001), pick(45, 100))
        paths.append(write_as(folder, f"{index}", kind, layout(x), chunk, pick("int32", "int64", "uint16"), fill))
    sizes = {"batch_size": pick(3, 16), "block_size": pick(1, 4, None), "buffer_size": pick(1, 20, None)}
    arguments = sizes | {"threads": pick(1, 3), "shuffle": pick(True, False), "in_memory": pick(None, False)}
    return paths, np.concatenate([anndata_reads(path) for path in paths]), arguments
