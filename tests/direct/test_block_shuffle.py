import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from bench.direct.order.block_shuffle import BlockShuffle


def batches(plan, epoch=0, rank=0, skip=0):
    found, unfinished = [], []
    for fill in plan.fills(epoch, rank, skip):
        pieces = [rows.tolist() for rows in np.split(fill.rows, fill.edges[1:-1])]
        pieces[0] = unfinished + pieces[0]
        unfinished = [] if fill.ends_batch else pieces.pop()
        found += pieces
    return found


@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(
    n_obs=st.integers(1, 70) | st.sampled_from([255, 256, 257]),
    batch_size=st.integers(2, 9),
    block_size=st.integers(1, 12),
    buffer_size=st.integers(1, 40),
    shuffle=st.booleans(),
    drop_last=st.booleans(),
    world_size=st.integers(1, 4),
    skip=st.integers(0, 12),
    cuts=st.none() | st.sets(st.integers(1, 70), max_size=3),
)
def test_ranks_get_equally_many_batches_of_distinct_rows_and_can_resume(skip, cuts, **sizes):
    assume(sizes["n_obs"] >= sizes["world_size"])
    if cuts is not None:
        edges = [0, *sorted(cut for cut in cuts if cut < sizes["n_obs"]), sizes["n_obs"]]
        sizes["file_rows"] = tuple(np.diff(edges).tolist())
    plan = BlockShuffle(seed=0, **sizes)
    shards = [batches(plan, rank=rank) for rank in range(sizes["world_size"])]
    rows = [row for shard in shards for batch in shard for row in batch]
    lengths = {len(batch) for shard in shards for batch in shard}
    assert {len(shard) for shard in shards} == {len(plan)}
    assert len(set(rows)) == len(rows)
    assert set(rows) <= set(range(plan.n_obs))
    if plan.drop_last:
        assert lengths <= {plan.batch_size}
        assert plan.n_obs - len(rows) < plan.batch_size * plan.world_size
    else:
        assert lengths <= set(range(1, plan.batch_size + 1))
        assert len(rows) == plan.n_obs
    assert plan.shuffle or rows == sorted(rows)
    assert batches(plan, skip=skip) == shards[0][skip:]


def test_blocks_of_one_row_are_a_uniform_permutation():
    plan = BlockShuffle(4, 2, 1, 2, shuffle=True, drop_last=False, seed=0, world_size=1)
    _, seen = np.unique([np.ravel(batches(plan, epoch)) for epoch in range(2400)], axis=0, return_counts=True)
    assert (len(seen), seen.min() > 60, seen.max() < 140) == (24, True, True)


def test_a_buffer_holds_whole_blocks_and_mixes_them():
    first, second = batches(BlockShuffle(1000, 20, 10, 40, shuffle=True, drop_last=False, seed=0, world_size=1))[:2]
    assert len({row // 10 for row in first}) == len({row // 10 for row in first + second}) == 4


def test_ranks_that_cannot_be_even_are_told_the_cure():
    with pytest.raises(ValueError, match="drop_last=True"):
        BlockShuffle(5, 1, 1, 1, shuffle=True, drop_last=False, seed=0, world_size=2)
