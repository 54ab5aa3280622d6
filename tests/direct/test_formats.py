"""Every route gives what anndata reads, and a damaged file gives an error that names it."""

import ctypes
import shutil
import struct
import tempfile
from pathlib import Path
from types import SimpleNamespace

import h5py
import numpy as np
import pytest
import scipy.sparse as sp
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from bench.cells.errors import InputError
from bench.direct import DirectLoader
from bench.direct.formats.hdf5 import list_chunks
from bench.direct.kernels.sending import COMPILED
from support import SEEDS, counts, need_module, write
from support.formats import KINDS, anndata_reads, in_order, random_case, writable, write_as

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("kind", KINDS)
@settings(
    max_examples=2 * SEEDS, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
@given(seed=st.integers(0, 2**32))
def test_each_route_equals_anndata(kind, seed):
    with tempfile.TemporaryDirectory(dir=".") as folder:
        paths, expected, arguments = random_case(folder, kind, seed)
        route = KINDS[kind][2]
        for direct_io, own_route in (False, route), (True, route.replace("mmap", "pread")):
            loader = DirectLoader(paths, **arguments, direct_io=direct_io)
            np.testing.assert_array_equal(in_order(loader), expected)
            assert set(loader.routes) == {own_route}


@pytest.mark.parametrize("libver", ["earliest", "latest"])  # The index that is read here, and one that is left to HDF5.
@pytest.mark.parametrize("shape", [(5000,), (300, 40)])
def test_the_chunks_of_a_deep_index_are_those_that_hdf5_lists(libver, shape):
    with h5py.File("a.h5", "w", libver=libver) as file:
        array = file.create_dataset("a", shape, "f4", chunks=(1, 2)[: len(shape)], compression="gzip")
        array[10:] = np.random.default_rng(0).random(array[10:].shape)
    with h5py.File("a.h5") as file:
        expected = []
        file["a"].id.chunk_iter(lambda at: expected.append([*at.chunk_offset, at.byte_offset, at.size, at.filter_mask]))
        pieces = [np.column_stack(listed) for listed in list_chunks(file["a"], Path("a.h5"))]
    assert np.concatenate(pieces).tolist() == expected
    assert (len(pieces) > 1) == (libver == "earliest")


def test_a_damaged_index_of_chunks_is_named():
    path = write_as(".", "bad", "chunked", sp.csr_matrix(counts(400)))
    before, _, after = path.read_bytes().rpartition(b"TREE\x01\x00")
    path.write_bytes(before + b"TREE\x01\x05" + after)
    fails_naming(path)


@pytest.mark.parametrize(("kind", "codec"), [("sharded blosc", "blosc"), ("gzip", "zlib"), ("sharded gzip", "gzip")])
def test_a_codec_that_is_decoded_without_the_gil_is_decoded_equally_in_python(kind, codec, monkeypatch):
    monkeypatch.delitem(COMPILED, codec)
    assert np.array_equal(in_order(DirectLoader(write_as(".", "a", kind, sp.csr_matrix(counts())))), counts())


@pytest.mark.parametrize("suffix", [".h5ad", ".zarr"])
@pytest.mark.parametrize("x", [counts().astype("float16"), counts().astype(">f4")], ids=repr)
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
    root = writable(path)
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
    with pytest.raises(InputError, match=r'other genes than .*a.h5ad. Align them by name with join="inner"'):
        DirectLoader(["a.h5ad", write("b.h5ad", counts(), genes=["g0", "g1", *"wxyz"])])
    with pytest.raises(InputError, match="Set layer to one of: X"):
        DirectLoader("a.h5ad", layer="counts")
    with pytest.raises(InputError, match=r"paths=d\.h5ad matches nothing"):
        DirectLoader("d.h5ad")


def test_a_zipped_store_is_read_where_it_lies():
    loader = DirectLoader(shutil.make_archive("a.zarr", "zip", write("a.zarr", sp.csr_matrix(counts()))), 16)
    assert np.array_equal(in_order(loader), counts())


@pytest.mark.parametrize("fill", ["undefined", "never written"])
def test_a_chunk_that_hdf5_fills_with_nothing_reads_as_it_does_in_h5py(fill):
    with h5py.File(path := write(Path("a.h5ad"), counts(8, 4)), "r+") as file:
        properties = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
        properties.set_chunk((4, 4))
        if fill == "undefined":
            hdf5, ids = ctypes.PyDLL(h5py.h5p.__file__), (properties.id, h5py.h5t.NATIVE_FLOAT.id)
            assert hdf5.H5Pset_fill_value(*map(ctypes.c_int64, ids), None) >= 0
        else:
            properties.set_fill_value(np.array(7, np.float32))
            properties.set_fill_time(h5py.h5d.FILL_TIME_NEVER)
        del file["X"]
        h5py.h5d.create(file.id, b"X", h5py.h5t.NATIVE_FLOAT, h5py.h5s.create_simple((8, 4)), properties)
        file["X"][:4] = counts(4, 4)
    assert np.array_equal(in_order(DirectLoader(path)), np.r_[counts(4, 4), np.zeros((4, 4))])


@pytest.mark.parametrize("sparse", [False, True])
def test_a_rectilinear_grid_of_chunks_is_read(sparse):
    x = counts(40, 6)
    path = write(Path("a.zarr"), sp.csr_matrix(x) if sparse else x)
    zarr = need_module("zarr")
    with zarr.config.set({"array.rectilinear_chunks": True}):
        root = zarr.open_group(path, mode="r+", use_consolidated=False)
        for key in ("X/data", "X/indices") if sparse else ("X",):
            values, attributes = root[key][...], dict(root[key].attrs)
            chunks = [[3, 11, size - 14] if size > 14 else [2, size - 2] for size in values.shape]
            options = {"dtype": values.dtype, "chunks": chunks, "attributes": attributes, "overwrite": True}
            root.create_array(key, shape=values.shape, **options)[...] = values
        zarr.consolidate_metadata(path)
    with zarr.config.set({"array.rectilinear_chunks": False}):
        loader = DirectLoader(path, 7, buffer_size=14)
        assert (loader.routes, in_order(loader).tolist()) == (("general",), x.tolist())


@pytest.mark.parametrize("library", [object(), SimpleNamespace(H5Pget_chunk_opts=lambda *_: -1)])
def test_a_file_whose_chunk_options_are_not_told_takes_the_general_route(library, monkeypatch):
    path = write(Path("a.h5ad"), sp.csr_matrix(counts()), compression="gzip")
    monkeypatch.setattr(ctypes, "PyDLL", lambda _: library)
    loader = DirectLoader(path)
    assert (loader.routes, in_order(loader).tolist()) == (("general",), counts().tolist())
