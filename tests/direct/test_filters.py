"""Any legal filters are read right, and a damaged table of chunks is refused or does no harm."""

import ctypes
import re
import struct
import warnings
from pathlib import Path

import h5py
import numcodecs
import numpy as np
import pytest
import scipy.sparse as sp

from bench.cells.errors import InputError
from bench.cells.groups import zarr_files
from bench.direct import DirectLoader
from bench.direct.formats import hdf5
from support import SEEDS, counts, need_module, write
from support.formats import anndata_reads, in_order, write_as

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:These files are read in chunks")]

hdf5plugin = need_module("hdf5plugin")
direct_zarr, zarr, codecs = map(need_module, ["bench.direct.formats.zarr", "zarr", "zarr.codecs"])
X = counts(90, 30)
HDF5_FILTERS = {
    "shuffle": lambda settings, pick: settings.set_shuffle(),
    "gzip": lambda settings, pick: settings.set_deflate(pick(0, 1, 9)),
    "fletcher32": lambda settings, pick: settings.set_fletcher32(),
    "lzf": lambda settings, pick: settings.set_filter(h5py.h5z.FILTER_LZF, h5py.h5z.FLAG_OPTIONAL),
    "zstd": lambda settings, pick: settings.set_filter(hdf5plugin.ZSTD_ID, h5py.h5z.FLAG_OPTIONAL, (pick(1, 19),)),
    "blosc": lambda settings, pick: settings.set_filter(
        hdf5plugin.BLOSC_ID, h5py.h5z.FLAG_OPTIONAL, (0, 0, 0, 0, pick(0, 5), pick(0, 1, 2), pick(0, 1, 4, 5))
    ),
}


def picker(*seed):
    rng = np.random.default_rng(seed)
    return lambda *options: options[rng.integers(len(options))]


def rewritten_in_hdf5(x, filters, pick, raw_edges):
    Path("a.h5ad").unlink(missing_ok=True)  # If numba has just compiled, its garbage holds the last one open.
    path = write(Path("a.h5ad"), x)
    key = "X/data" if sp.issparse(x) else "X"
    with h5py.File(path, "a", libver=pick("earliest", "latest")) as file:
        values, attributes = file[key][...], dict(file[key].attrs)
        del file[key]
        settings = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
        settings.set_chunk((pick(64, 1001),) if sp.issparse(x) else (pick(7, 64), pick(11, 30)))
        for name in filters:
            HDF5_FILTERS[name](settings, pick)
        if raw_edges:  # H5D_CHUNK_DONT_FILTER_PARTIAL_CHUNKS
            assert ctypes.PyDLL(h5py.h5p.__file__).H5Pset_chunk_opts(ctypes.c_int64(settings.id), 2) >= 0
        space = h5py.h5s.create_simple(values.shape)
        dataset = h5py.Dataset(h5py.h5d.create(file.id, key.encode(), h5py.h5t.IEEE_F32LE, space, settings))
        dataset[...] = values
        dataset.attrs.update(attributes)
    return path


@pytest.mark.parametrize(
    ("filters", "raw_edges"),
    [(["shuffle"], True), (["gzip"], True), (["shuffle", "gzip"], True), (["gzip", "shuffle"], False)],
    ids=str,
)
def test_what_the_fast_reader_does_not_know_takes_the_general_route(filters, raw_edges):
    loader = DirectLoader(rewritten_in_hdf5(sp.csr_matrix(X), filters, picker(0), raw_edges))
    assert (in_order(loader).tolist(), loader.routes) == (X.tolist(), ("general",))


def test_hdf5_with_any_filters_in_any_order_is_read_right():
    routes = set()
    for seed in range(25 * SEEDS):
        pick = picker(seed)
        filters = list(dict.fromkeys(pick("shuffle", *HDF5_FILTERS) for _ in range(pick(1, 1, 2, 2, 3))))
        path = rewritten_in_hdf5(pick(sp.csr_matrix, np.asarray)(X), filters, pick, pick(False, False, True))
        loader = DirectLoader(path, 32)
        assert np.array_equal(in_order(loader), X), (seed, filters)
        routes |= set(loader.routes)
        del loader
    assert routes == {"general", "gzip", "blosc", "zstd"}


def random_zarr_options(pick, shape):
    chunks = (pick(64, 1001),) if len(shape) == 1 else (pick(7, 64), pick(11, 30))
    if pick(2, 3) == 2:
        compressor = pick(
            None,
            numcodecs.Blosc(pick("lz4", "zstd", "zlib"), pick(0, 5), pick(0, 1, 2), pick(0, 128)),
            numcodecs.Zstd(pick(-3, 9), checksum=pick(True, False)),
            numcodecs.GZip(pick(0, 6)),
            numcodecs.Zlib(pick(0, 6)),
            numcodecs.LZ4(),
        )
        filters = pick(None, None, [numcodecs.Shuffle(4)], [numcodecs.Delta("f4")])
        keys = {"name": "v2", "separator": pick(".", "/")}
        order = pick("C", "C", "F")
        return 2, {"chunks": chunks, "compressors": compressor, "filters": filters, "order": order}, keys
    steps = [
        codecs.BloscCodec(cname=pick("lz4", "zstd"), clevel=pick(0, 5), shuffle=pick("noshuffle", "bitshuffle")),
        codecs.ZstdCodec(level=pick(-3, 9), checksum=pick(True, False)),
        codecs.GzipCodec(level=pick(0, 6)),
        codecs.Crc32cCodec(),
    ]
    shards = {"shape": tuple(2 * size for size in chunks), "index_location": pick("start", "end")}
    options = {
        "chunks": chunks,
        "shards": pick(None, shards),
        "filters": pick((), (), [codecs.TransposeCodec(order=range(len(shape))[::-1])]),
        "serializer": codecs.BytesCodec(endian=pick("little", "little", "big")),
        "compressors": [pick(*steps) for _ in range(pick(0, 1, 1, 2))],
    }
    return 3, options, {"name": pick("default", "v2"), "separator": pick(".", "/")}


def test_zarr_with_any_codecs_in_any_order_is_read_right():
    routes = set()
    for seed in range(25 * SEEDS):
        pick = picker(seed)
        x = pick(sp.csr_matrix, np.asarray)(X)
        key, values = ("X/data", x.data) if sp.issparse(x) else ("X", x)
        version, options, keys = random_zarr_options(pick, values.shape)
        path = write_as(".", str(seed), "v2 zlib" if version == 2 else "v3 zstd", x, (5000, 30))
        root = zarr.open_group(path)
        attributes = dict(root[key].attrs)
        with zarr.config.set(zarr_files().PYTHON_PIPELINE):
            root.create_array(
                key, data=values, overwrite=True, attributes=attributes, chunk_key_encoding=keys, **options
            )
        with warnings.catch_warnings(action="ignore"):
            loader = DirectLoader(path, 32)
            assert np.array_equal(in_order(loader), X), (seed, options)
        routes |= set(loader.routes)
    assert routes >= {"general", "gzip", "blosc", "zstd"}


def spoiled(content, spans, rng):
    """With a few of the words in these spans changed to what tends to break a reader."""
    content = bytearray(content)
    for _ in range(rng.integers(1, 4)):
        start, stop = spans[rng.integers(len(spans))]
        at, source = start + 4 * rng.integers((stop - start - 8) // 4, size=2)
        extreme = struct.pack("<q", rng.choice([-1, -2, 0, 1, 2**31, 2**62, len(content) - 1]))
        word = [extreme, content[source : source + 8], rng.bytes(8), rng.bytes(1)][rng.integers(4)]
        content[at : at + len(word)] = word
    return content


def check_inside_their_files(bands, n_chunks):
    [array] = bands.arrays
    for chunk in np.arange(n_chunks)[:, None]:
        array.chunks.expect(chunk)
        file, [start], [size] = array.chunks.locate(chunk)
        assert start == -1 or 0 <= start <= start + size <= Path(file).stat().st_size


@pytest.mark.parametrize("kind", ["chunked", "gzip", "blosc"])
def test_a_damaged_table_of_chunks_gives_an_error_or_what_hdf5_reads(kind):
    path = write_as(".", "a", kind, sp.csr_matrix(X), (20,))  # Over 64 chunks, so that its tree has two levels.
    with h5py.File(path) as file:
        own = [
            file["X/data"].id.get_chunk_info(index).byte_offset for index in range(file["X/data"].id.get_num_chunks())
        ]
    whole = path.read_bytes()
    nodes = {
        found.start(): struct.unpack_from("<q", whole, found.start() + 48)[0]
        for found in re.finditer(b"TREE\x01", whole)
    }
    leaves = [node for node, first_child in nodes.items() if first_child in own]
    tree = leaves + [node for node, first_child in nodes.items() if first_child in leaves]
    spans = [(node, node + 24 + 32 * struct.unpack_from("<H", whole, node + 6)[0]) for node in tree]
    assert len(tree) > len(leaves) > 1
    refused = 0
    for seed in range(20 * SEEDS):
        damaged = Path(f"{seed}.h5ad")
        damaged.write_bytes(spoiled(whole, spans, np.random.default_rng(seed)))
        try:
            got = in_order(DirectLoader(damaged, 90))
        except InputError as error:
            refused += damaged.name in str(error)
            continue
        with h5py.File(damaged) as file:
            check_inside_their_files(hdf5.bands(file["X/data"], damaged), len(own))
        if (differs := got != X).any():  # Damage that cannot be noticed, such as another chunk's address.
            np.testing.assert_array_equal(got[differs], anndata_reads(damaged)[differs], str(seed))
    assert refused > 5 * SEEDS


@pytest.mark.parametrize("kind", ["sharded plain", "sharded blosc"])
def test_a_damaged_index_of_a_shard_leads_to_no_read_outside_it(kind):
    path = write_as(".", "a", kind, sp.csr_matrix(X), (600,))  # One shard of three chunks.
    shard = path / "X/data/c/0"
    whole = shard.read_bytes()
    index = slice(len(whole) - 52, len(whole) - 4)
    refused = 0
    for seed in range(20 * SEEDS):
        content = spoiled(whole, [(index.start, index.stop)], np.random.default_rng(seed))
        if checksum_is_right := seed % 4:  # As if its writer were at fault.
            content[index.start :] = bytes(numcodecs.CRC32C().encode(bytes(content[index])))
        shard.write_bytes(content)
        try:
            got = in_order(DirectLoader(path, 90))
        except InputError as error:
            refused += path.name in str(error)
            continue
        check_inside_their_files(direct_zarr.bands(zarr.open_group(path, mode="r")["X/data"], path), 3)
        assert checksum_is_right or np.array_equal(got, X), seed
    assert refused > 5 * SEEDS
