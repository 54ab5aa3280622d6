"""The default blocks and buffers."""

import json
import math
import shutil
import warnings
from itertools import islice
from types import SimpleNamespace

import anndata
import numpy as np
import pytest
import scipy.sparse as sp

from bench.direct import DirectLoader
from bench.direct.formats import codecs
from bench.direct.order.block_shuffle import BlockShuffle
from bench.direct.order.sizes import Layout, default_sizes
from bench.metrics.ideal import Permutation
from bench.metrics.shuffle import shuffle_metrics
from support import counts, write
from support.formats import in_order, write_as

TAHOE_ROW_BYTES = 11_500


def mixing_of(plan):
    fills = list(islice(plan.fills(0, 0), 8))
    rows = np.concatenate([fill.rows[: fill.edges[1]] for fill in fills])
    sizes = np.array([fill.edges[1] for fill in fills])
    record = SimpleNamespace(rows=rows, sizes=sizes, finished_epochs=[])
    return shuffle_metrics([record], Permutation(plan.n_obs), None)["mixing"]


@pytest.mark.parametrize("batch_size", [32, 500, 1024, 4096])
@pytest.mark.parametrize(
    ("layout", "world_size"),
    [
        (Layout(200_000, TAHOE_ROW_BYTES, chunk_rows=16), 1),
        (Layout(10**7, TAHOE_ROW_BYTES), 1),
        (Layout(10**7, 2400, chunk_rows=60), 8),
        (Layout(50_000, TAHOE_ROW_BYTES, remote=True), 8),
    ],
    ids=["gzip", "large", "short rows", "remote"],
)
def test_the_defaults_mix_well(layout, world_size, batch_size):
    sizes = default_sizes(layout, batch_size, world_size, None)
    plan = BlockShuffle(layout.n_obs, batch_size, sizes.block, sizes.buffer, True, False, 0, world_size)
    assert mixing_of(plan) >= 0.95
    assert sizes.mixing_buffer <= sizes.buffer
    assert sizes.buffer * layout.row_bytes < 210e6


def test_blocks_grow_with_the_dataset_and_with_what_a_read_costs():
    def block(n_obs, **facts):
        return default_sizes(Layout(n_obs, TAHOE_ROW_BYTES, **facts), 1024, 1, None).block

    assert [block(n_obs) for n_obs in (50_000, 200_000, 10**6, 10**8, math.inf)] == [1, 3, 15, 27, 27]
    assert block(50_000, chunk_rows=16) == block(50_000, remote=True) == 27
    assert block(10**8, chunk_rows=47, shuffled=True) == 8 * 47


def test_only_files_that_are_known_to_be_shuffled_get_long_blocks(bench):
    bench("prepare", "dataset=tiny", "store=zarr_compact", "store.path=a.zarr")
    assert DirectLoader("a.zarr", 64).block_size == 6000 // 8
    assert DirectLoader(["a.zarr", shutil.copytree("a.zarr", "c.zarr")], 64).block_size < 6000 // 8
    anndata.read_zarr("a.zarr").write_h5ad("b.h5ad", compression="gzip")  # Its rows may have been sorted meanwhile.
    assert DirectLoader("b.h5ad", 64).block_size == 6000 // 512


@pytest.mark.parametrize("kind", ["gzip", "sharded zstd"])
@pytest.mark.parametrize(("buffer_size", "threads"), [(500, 1), (1000, 3)])
def test_each_tall_dense_chunk_is_decoded_once(kind, buffer_size, threads, monkeypatch):
    x = 1 + counts(2500, 20)
    paths = [write_as(".", f"{index}", kind, part, chunk=(333, 8)) for index, part in enumerate(np.split(x, [1100]))]
    decoded, codec = [], kind.split()[-1].replace("gzip", "zlib")
    real = codecs.CODECS[codec]
    counting = real._replace(decode=lambda *chunk: decoded.append(1) or real.decode(*chunk))
    monkeypatch.setitem(codecs.CODECS, codec, counting)
    monkeypatch.setattr("bench.direct.fill.threads._LEAST_VALUES_IN_TASK", 1)
    with pytest.warns(UserWarning, match="chunks of 333 rows, so batches will mix poorly. Pass buffer_size=2550"):
        loader = DirectLoader(paths, 50, buffer_size=buffer_size, threads=threads)
    assert np.array_equal(in_order(loader), x)
    assert len(decoded) == 3 * (4 + 5)
    assert {len(batch.rows) for batch in loader} == {50}
    with warnings.catch_warnings(action="error"):
        DirectLoader(paths, 50, buffer_size=2550)


@pytest.mark.filterwarnings("ignore:These files are read in chunks")
def test_the_default_buffer_holds_a_tall_chunk_and_its_batches_resume():
    path = write_as(".", "a", "gzip", 1 + counts(50_000, 2), chunk=(17_000, 1))
    assert default_sizes(Layout(10**6, 80_000, 7813, whole_chunks=True), 1024, 1, None).buffer == 8192
    saver, resumed = (DirectLoader(path, 4096, buffer_size=20_480) for _ in range(2))
    batches = iter(saver)
    list(islice(batches, 4))  # The next batch lies in two buffers.
    resumed.load_state_dict(json.loads(json.dumps(saver.state_dict())))
    assert [batch.rows.tolist() for batch in resumed] == [batch.rows.tolist() for batch in batches]


def test_a_state_brings_its_own_sizes_unless_others_were_asked_for():
    """As with a state from a version whose defaults were different."""
    path = write("a.h5ad", sp.csr_matrix(counts(3000)), compression="gzip")
    saver, resumed = DirectLoader(path, 100, block_size=64, buffer_size=500), DirectLoader(path, 100)
    batches = iter(saver)
    list(islice(batches, 7))
    resumed.load_state_dict(saver.state_dict())
    assert (resumed.block_size, resumed.buffer_size) == (64, 500)
    assert [batch.rows.tolist() for batch in resumed] == [batch.rows.tolist() for batch in batches]
    with pytest.raises(ValueError, match="block_size=64, not 8"):
        DirectLoader(path, 100, block_size=8).load_state_dict(saver.state_dict())
