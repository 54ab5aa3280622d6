"""Every route gives what anndata reads, and a damaged file gives an error that names it."""

import shutil
import struct
import tempfile
from pathlib import Path

import anndata
import h5py
import hdf5plugin
import numcodecs
import numpy as np
import pytest
import scipy.sparse as sp
import torch
import zarr
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from zarr import codecs

from bench.contracts import InputError
from bench.direct import DirectLoader
from support import counts, dense, write

pytestmark = pytest.mark.slow

# By name: the file's suffix, how its arrays are created, and the route that should read them.
KINDS = {
    "contiguous": (".h5ad", {"chunks": None}, "mmap"),
    "chunked": (".h5ad", {}, "mmap"),
    "gzip": (".h5ad", {"compression": "gzip"}, "gzip"),
    "shuffled gzip": (".h5ad", {"compression": "gzip", "shuffle": True}, "gzip"),
    "blosc": (".h5ad", {**hdf5plugin.Blosc()}, "blosc"),
    "zstd": (".h5ad", {**hdf5plugin.Zstd()}, "zstd"),
    "lzf": (".h5ad", {"compression": "lzf"}, "general"),
    "v2 blosc": (".zarr", {"compressors": numcodecs.Blosc()}, "blosc"),
    "v2 zlib": (".zarr", {"compressors": numcodecs.Zlib()}, "gzip"),
    "v2 bz2": (".zarr", {"compressors": numcodecs.BZ2()}, "general"),
    "v3 plain": (".zarr", {"compressors": None}, "pread"),
    "v3 zstd": (".zarr", {"compressors": codecs.ZstdCodec()}, "zstd"),
    "sharded blosc": (".zarr", {"compressors": codecs.BloscCodec()}, "blosc"),
    "sharded gzip": (".zarr", {"compressors": codecs.GzipCodec()}, "gzip"),
    "sharded zstd": (".zarr", {"compressors": codecs.ZstdCodec()}, "zstd"),
    "sharded plain": (".zarr", {"compressors": None}, "pread"),
}


def write_as(folder, name, kind, x, chunk=(7, 3), index_type="int32", fill=0):
    """Chunks that hold only `fill` are never written."""
    suffix, options, _ = KINDS[kind]
    path = Path(folder, name + suffix)
    root = h5py.File(path, "w") if suffix == ".h5ad" else zarr.open_group(path, zarr_format=2 if "v2" in kind else 3)
    anndata.io.write_elem(root, "obs", anndata.AnnData(shape=x.shape).obs)
    anndata.io.write_elem(root, "var", anndata.AnnData(shape=x.shape).var)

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
        root.create_group("X").attrs.update({"encoding-type": "csr_matrix", "encoding-version": "0.1.0"})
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
    root = zarr.open_group(path, mode="r") if path.is_dir() else h5py.File(path)
    return dense(anndata.io.read_elem(root["X"])).astype(np.float32)


def in_order(loader):
    batches = list(loader)  # All are held at once, so none may have been overwritten.
    assert len(batches) == len(loader)
    assert {batch.x.dtype for batch in batches} == {torch.float32}
    rows = np.concatenate([batch.rows for batch in batches])
    assert sorted(rows) == list(range(loader.shape[0]))
    return np.concatenate([batch.x.to_dense() for batch in batches])[np.argsort(rows)]


@pytest.mark.parametrize("kind", KINDS)
@settings(max_examples=8, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck))
@given(seed=st.integers(0, 2**32))
def test_each_route_equals_anndata(kind, seed):
    rng = np.random.default_rng([seed, *kind.encode()])
    pick = lambda *options: options[rng.integers(len(options))]  # noqa: E731
    dtype = np.dtype(pick("float32", "float64", "uint8", "int8", "uint16", "int32", "int64", "bool"))
    layout, n_vars, fill = pick(sp.csr_matrix, sp.csr_matrix, np.asarray), pick(1, 5, 23), pick(0, 1)
    with tempfile.TemporaryDirectory() as folder:
        paths = []
        for index in range(pick(1, 2)):
            shape = (pick(1, 9, 40), n_vars)
            x = (rng.integers(-300, 70_000, shape) / pick(1, 8)).astype(np.int64 if dtype.kind != "f" else dtype)
            x = (x * (rng.random(shape) < pick(0, 0.2, 1))).astype(dtype)
            x[rng.random(len(x)) < 0.2] = 0
            x[len(x) // 2 : len(x) // 2 + pick(0, 12)] = fill
            chunk, index_type = (pick(4, 7, 64, 1001), pick(2, 5, 30)), pick("int32", "int64", "uint16")
            paths.append(write_as(folder, f"{index}", kind, layout(x), chunk, index_type, fill))
        sizes = {"block_size": pick(1, 4, None), "buffer_size": pick(1, 20, None), "threads": pick(1, 3)}
        loader = DirectLoader(paths, pick(3, 16), shuffle=pick(True, False), **sizes)
        np.testing.assert_array_equal(in_order(loader), np.concatenate([anndata_reads(path) for path in paths]))
        assert set(loader.routes) == {KINDS[kind][2]}


@pytest.mark.parametrize("suffix", [".h5ad", ".zarr"])
@pytest.mark.parametrize("x", [sp.csc_matrix(counts()), counts().astype("float16"), counts().astype(">f4")], ids=repr)
def test_what_has_no_fast_route_is_still_right(x, suffix):
    loader = DirectLoader(write("a" + suffix, x), 16)
    assert np.array_equal(in_order(loader), counts())
    assert loader.routes == ("general",) or (suffix, x.dtype) == (".zarr", ">f4")  # zarr 3 stores it little-endian.


@pytest.mark.parametrize("kind", ["contiguous", "chunked", "gzip", "sharded zstd", "lzf"])
@pytest.mark.parametrize("chunk", [1, 50])
def test_columns_that_are_stored_out_of_order_come_sorted(kind, chunk):
    x = sp.csr_matrix(counts(3, 600) * (counts(3, 600, seed=1) > 2))[:, np.random.default_rng(0).permutation(600)]
    assert not x.has_sorted_indices
    [batch] = DirectLoader(write_as(".", "a", kind, x, (chunk,)), shuffle=False)
    assert np.array_equal(batch.x.col_indices(), x.sorted_indices().indices)
    assert np.array_equal(batch.x.to_dense(), x.toarray())


@pytest.mark.parametrize("kind", ["chunked", "v3 zstd"])
def test_a_column_that_is_stored_twice_adds_up_as_in_anndata(kind):
    path = write_as(".", "a", kind, sp.csr_matrix(([1.0, 2, 4, 8], [2, 1, 0, 0], [0, 4]), shape=(1, 3)), (2,))
    assert in_order(DirectLoader(path)).tolist() == anndata_reads(path).tolist() == [[12, 2, 1]]


@pytest.mark.parametrize("kind", ["chunked", "v3 zstd", "sharded zstd"])
def test_a_file_that_was_replaced_or_removed_does_not_read_as_something_else(kind):
    loader = DirectLoader(path := write_as(".", "a", kind, sp.csr_matrix(counts())))
    shutil.rmtree(path / "X") if path.is_dir() else write(path, counts(50))
    with pytest.raises(InputError, match=path.name):
        list(loader)


def test_a_dataset_that_grows_along_its_genes_is_right():
    with h5py.File(write("a.h5ad", counts(100, 20)), "a", libver="latest") as file:
        del file["X"]
        file.create_dataset("X", data=counts(100, 20), chunks=(16, 8), maxshape=(100, None))
    assert np.array_equal(in_order(DirectLoader("a.h5ad")), counts(100, 20))


def test_offsets_past_two_to_the_31_are_reached():
    with h5py.File(write("a.h5ad", sp.csr_matrix(counts(2, 6))), "a") as file:
        for name, dtype in ("data", "f4"), ("indices", "i4"):
            del file["X"][name]
            file["X"].create_dataset(name, (2**31 + 2,), dtype, chunks=(2**20,))[-2:] = [3, 5]
        del file["X/indptr"]
        file["X/indptr"] = [0, 2**31, 2**31 + 2]
    [batch] = DirectLoader("a.h5ad", 1, shuffle=False, rank=1, world_size=2)
    assert batch.x.to_dense().tolist() == [[0, 0, 0, 3, 0, 5]]


def fails_naming(path, words=""):
    with pytest.raises(InputError, match=f"{path.name}.*{words}"):
        list(DirectLoader(path, 16))


@pytest.mark.parametrize("kind", ["contiguous", "gzip", "lzf", "sharded blosc"])
@pytest.mark.parametrize(
    ("array", "at", "value", "words"),
    [
        ("indices", 9, 6, "(range|indices must)"),
        ("indices", 9, -1, "(range|indices must)"),
        ("indices", 9, 2**32 + 1, "(range|indices must)"),
        ("indptr", 5, 0, "indptr"),
        ("indptr", 0, -3, "indptr"),
        ("indptr", -1, 10**6, "indptr"),
    ],
)
def test_a_damaged_matrix_is_named(kind, array, at, value, words):
    path = write_as(".", "bad", kind, sp.csr_matrix(counts()), index_type="int64")
    root = zarr.open_group(path) if path.is_dir() else h5py.File(path, "a")
    root["X"][array][at] = value
    del root
    fails_naming(path, words)


@pytest.mark.parametrize("kind", ["contiguous", "chunked", "gzip"])
def test_offsets_past_the_end_of_a_file_are_refused(kind):
    path = write_as(".", "bad", kind, sp.csr_matrix(counts()))
    with h5py.File(path) as file:
        data = file["X/data"].id
        offset = data.get_offset() or data.get_chunk_info(1).byte_offset
    content = path.read_bytes()
    assert content.count(struct.pack("<Q", offset)) == 1
    path.write_bytes(content.replace(struct.pack("<Q", offset), struct.pack("<Q", len(content) - 4)))
    fails_naming(path)


@pytest.mark.parametrize("kind", ["v2 blosc", "v2 zlib", "v3 plain", "v3 zstd", "sharded blosc", "sharded plain"])
@pytest.mark.parametrize("chunk", [64, 65])  # The shard's index at its end, and at its start.
def test_a_truncated_chunk_is_named(kind, chunk):
    path = write_as(".", "bad", kind, sp.csr_matrix(counts()), (chunk,))
    file = next((path / "X/data").rglob("0"))
    file.write_bytes(file.read_bytes()[:-9])
    fails_naming(path)


def test_files_that_do_not_belong_together_are_refused():
    write("a.h5ad", counts())
    with pytest.raises(InputError, match="genes differ"):
        DirectLoader(["a.h5ad", write("b.h5ad", counts(), genes=list("uvwxyz"))])
    with pytest.raises(InputError, match="one is sparse"):
        DirectLoader(["a.h5ad", write("c.h5ad", sp.csr_matrix(counts()))])
    with pytest.raises(InputError, match="Set layer to one of: X"):
        DirectLoader("a.h5ad", layer="counts")
    with pytest.raises(InputError, match=r"paths=d\.h5ad matches nothing"):
        DirectLoader("d.h5ad")


def test_a_zipped_store_is_read_where_it_lies():
    loader = DirectLoader(shutil.make_archive("a.zarr", "zip", write("a.zarr", sp.csr_matrix(counts()))), 16)
    assert np.array_equal(in_order(loader), counts())
