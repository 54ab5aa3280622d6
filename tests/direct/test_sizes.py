"""The default blocks and buffers."""

import json
import math
import shutil
from itertools import islice
from types import SimpleNamespace

import anndata
import numpy as np
import pytest
import scipy.sparse as sp

from bench.direct import DirectLoader
from bench.direct.formats import chunked_array
from bench.direct.order.block_shuffle import BlockShuffle
from bench.direct.order.sizes import Layout, default_sizes
from support import counts, need_module, write
from support.formats import in_order, write_as

TAHOE_ROW_BYTES = 11_500


def permutation(n_obs):
    return need_module("bench.metrics.shuffle").Permutation(n_obs)


def mixing_of_batches(loader):
    return need_module("bench.metrics.shuffle").mixing([batch.rows for batch in loader], permutation(loader.shape[0]))


def mixing_of(plan):
    fills = list(islice(plan.fills(0, 0), 8))
    rows = np.concatenate([fill.rows[: fill.edges[1]] for fill in fills])
    sizes = np.array([fill.edges[1] for fill in fills])
    record = SimpleNamespace(rows=rows, sizes=sizes, finished_epochs=[])
    return need_module("bench.metrics.shuffle").shuffle_metrics([record], permutation(plan.n_obs), None)["mixing"]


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
    assert sizes.buffer * layout.row_bytes < 210e6


def test_blocks_grow_with_the_dataset_and_with_what_a_read_costs():
    def block(n_obs, **facts):
        return default_sizes(Layout(n_obs, TAHOE_ROW_BYTES, **facts), 1024, 1, None).block

    assert [block(n_obs) for n_obs in (50_000, 200_000, 10**6, 10**8, math.inf)] == [1, 3, 15, 27, 27]
    assert block(50_000, chunk_rows=16) == block(50_000, remote=True) == 27
    assert block(10**8, chunk_rows=47, shuffled=True) == 8 * 47


def test_the_buffer_grows_for_groups_only_if_it_can_hold_a_batch_of_each():
    def buffer(n_groups, row_bytes=TAHOE_ROW_BYTES):
        return default_sizes(Layout(10**8, row_bytes, n_groups=n_groups), 1024, 1, None).buffer

    assert buffer(0) == buffer(19_000) < buffer(20) == 4 * 20 * 1024
    assert buffer(1000, row_bytes=400) == 2**20


def test_only_files_that_are_known_to_be_shuffled_get_long_blocks(bench):
    bench("prepare", "dataset=tiny", "store=zarr_compact", "store.path=a.zarr")
    assert DirectLoader("a.zarr", 64).block_size == 6000 // 8
    assert DirectLoader(["a.zarr", shutil.copytree("a.zarr", "c.zarr")], 64).block_size < 6000 // 8
    anndata.read_zarr("a.zarr").write_h5ad("b.h5ad", compression="gzip")  # Its rows may have been sorted meanwhile.
    assert DirectLoader("b.h5ad", 64).block_size == 6000 // 512


@pytest.fixture
def decoded(monkeypatch):
    """For each chunk that is decoded, the share of it that is."""
    shares, real = [], chunked_array.decode_and_send

    def counting(codec, raw, positions, sizes, chunk_bytes, tails, tail_bytes, *rest):
        shares.extend(np.where(tail_bytes, tail_bytes / chunk_bytes, 1))
        real(codec, raw, positions, sizes, chunk_bytes, tails, tail_bytes, *rest)

    monkeypatch.setattr(chunked_array, "decode_and_send", counting)
    monkeypatch.setattr("bench.direct.fill.threads._LEAST_VALUES_IN_TASK", 1)
    return shares


@pytest.mark.parametrize("in_memory", [False, True])
@pytest.mark.parametrize(("layout", "chunk"), [(sp.csr_matrix, (1001,)), (np.asarray, (37, 15))])
def test_each_chunk_is_decoded_about_once_and_the_batches_mix_well(layout, chunk, in_memory, decoded):
    x = counts(70_000, 30)
    paths = [write_as(".", f"{n}", "gzip", layout(part), chunk) for n, part in enumerate(np.split(x, [30_000]))]
    n_chunks = 2 * (np.count_nonzero(x) / 1001 if len(chunk) == 1 else len(x) / 37)
    loader = DirectLoader(paths, 256, buffer_size=32_768, threads=3, in_memory=in_memory)
    decoded.clear()
    assert np.array_equal(in_order(loader), x)
    assert 1 <= sum(decoded) / n_chunks < 1.05
    assert mixing_of_batches(loader) >= 0.95


def test_tall_chunks_mix_well_and_are_decoded_once_if_the_rows_are_kept(decoded, recwarn):
    x = 1 + counts(200_000, 2)
    loader = DirectLoader(write_as(".", "a", "gzip", x, chunk=(50_000, 2)), 256, buffer_size=4096)
    assert np.array_equal(in_order(loader), x)
    assert mixing_of_batches(loader) >= 0.95
    assert (len(decoded), recwarn.list) == (4, [])
    with pytest.warns(UserWarning, match="chunks of 50,000 rows, so a good shuffle decodes each about 49 times"):
        DirectLoader("a.h5ad", 256, buffer_size=4096, in_memory=False)


def test_blocks_that_follow_chunks_resume_also_on_a_copy_with_other_chunks():
    x = sp.csr_matrix(counts(40_000, 8))
    saver, resumed = (DirectLoader(write_as(".", name, "gzip", x, chunk=(101,)), 256) for name in "ab")
    batches = iter(saver)
    list(islice(batches, 100))
    state = json.loads(json.dumps(saver.state_dict()))
    resumed.load_state_dict(state)
    assert state["block_values"]
    rest = [batch.rows.tolist() for batch in batches]
    assert [batch.rows.tolist() for batch in resumed] == rest
    with_other_chunks = DirectLoader(write_as(".", "c", "gzip", x, chunk=(77,)), 256)
    with_other_chunks.load_state_dict(state)
    assert [batch.rows.tolist() for batch in with_other_chunks] == rest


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
