"""A damaged chunk raises, wherever the format can show it."""

from pathlib import Path

import anndata
import h5py
import numpy as np
import pytest
import scipy.sparse as sp

from bench.direct import DirectLoader, InputError
from bench.direct.formats import chunked_array
from support import SEEDS, counts, need_module, write
from support.damage import N_ROWS, outcomes
from support.formats import in_order

X = counts(N_ROWS, 300)


def store_again(path, **how):
    with h5py.File(path, "r+") as file:
        for name in ("data", "indices", "indptr"):
            file["X"].create_dataset(name, data=file["X"].pop(name)[:], **how)
    return Path(path)


@pytest.fixture
def gzip():
    return store_again(write("a.h5ad", sp.csr_matrix(X)), chunks=(2000,), maxshape=(None,), compression="gzip")


def test_no_flipped_bit_in_gzip_gives_a_wrong_value(gzip):
    found = outcomes(gzip, X, 50 * SEEDS)
    assert (found["wrong"], found["raised"] > found["right"]) == (0, True)


def test_no_flipped_bit_in_a_compact_store_gives_a_wrong_value(gzip, tmp_path):
    store = need_module("bench.stores.zarr_compact").ZarrCompact()
    [path] = store.write(DirectLoader(gzip).atlas, (), tmp_path, lambda _: None)
    assert DirectLoader(path).routes == ("blosc",)
    found = outcomes(path, anndata.read_zarr(path).X.toarray(), 50 * SEEDS)
    assert (found["wrong"], found["raised"] > found["right"]) == (0, True)


def test_a_chunk_in_which_only_the_last_selected_row_ends_is_checked(gzip):
    with h5py.File(gzip) as file:
        last = np.searchsorted(file["X/indptr"][...], 20_000, side="right") - 1
        chunk = file["X/data"].id.get_chunk_info(10)
    content = bytearray(gzip.read_bytes())
    content[chunk.byte_offset + chunk.size - 1] ^= 1  # In the checksum.
    gzip.write_bytes(content)
    with pytest.raises(InputError, match="damaged"):
        list(DirectLoader(gzip, rows=np.arange(last + 1), in_memory=False))


@pytest.mark.parametrize("job", [{}, {"drop_last": True}, {"rows": np.arange(N_ROWS) % 10 > 0}])
def test_only_the_start_of_a_chunk_is_decoded_where_another_read_checks_it(gzip, monkeypatch, job):
    starts, inflate = [], chunked_array.inflate_start
    monkeypatch.setattr(chunked_array, "inflate_start", lambda *both: starts.append(both[1]) or inflate(*both))
    for batch in DirectLoader(gzip, 64, block_size=8, buffer_size=64, in_memory=False, **job):
        np.testing.assert_array_equal(batch.x.to_dense(), X[batch.rows])
    assert starts


def test_blosc_with_a_compressor_that_numcodecs_lacks_takes_the_general_route():
    path = store_again(write("a.h5ad", sp.csr_matrix(X)), **need_module("hdf5plugin").Blosc(cname="snappy"))
    loader = DirectLoader(path)
    assert loader.routes == ("general",)
    np.testing.assert_array_equal(in_order(loader), X)


@pytest.mark.parametrize("kind", ["fletcher32", "zstd", "gzip"])
def test_the_other_checksums_are_checked_too(kind):
    if kind == "fletcher32":
        path = store_again(write("a.h5ad", sp.csr_matrix(X)), chunks=(2000,), maxshape=(None,), fletcher32=True)
    else:
        group = need_module("zarr").open_group(path := Path(write("a.zarr", sp.csr_matrix(X))))
        codec = {"name": kind, "configuration": {"level": 1} | ({"checksum": True} if kind == "zstd" else {})}
        for key in ("X/data", "X/indices", "X/indptr"):
            group.create_array(key, data=group[key][...], chunks=(2000,), compressors=codec, overwrite=True)
        need_module("zarr").consolidate_metadata(path)
    found = outcomes(path, X, 12 * SEEDS)
    assert (found["wrong"], found["raised"] > found["right"]) == (0, True)
