"""Resuming on other ranks, or with another batch size."""

import json
from collections import Counter
from itertools import islice

import numpy as np
import pytest
import scipy.sparse as sp

from bench.direct import Atlas, DirectLoader, InputError
from support import SEEDS, counts, write
from support.formats import write_as

JOBS = {
    "plain": {},
    "in order": {"shuffle": False},
    "some": {"where": {"kind": ["a", "c"]}, "block_size": 4, "buffer_size": 40},
    "grouped": {"group_by": "kind"},
    "balanced": {"balance": "kind"},
    "balanced and grouped": {"balance": "kind", "group_by": "kind"},
}


@pytest.mark.parametrize("seed", range(2 * SEEDS))
@pytest.mark.parametrize("job", JOBS)
def test_an_epoch_that_is_stopped_again_and_again_loses_and_repeats_no_cell(job, seed):
    rng = np.random.default_rng(seed)
    x, kinds = counts(n_obs := rng.integers(600, 900)), rng.choice(list("abc"), n_obs, p=[0.6, 0.3, 0.1])
    atlas = Atlas(write_as(".", "a", rng.choice(["gzip", "chunked"]), sp.csr_matrix(x), (40,)))
    atlas.obs["kind"] = kinds
    state, rows = None, []
    for is_last in (False, False, False, True):
        world_size, batch_size = int(rng.integers(1, 5)), int(rng.integers(4, 20))
        options = {"rank": 0, "world_size": world_size, "seed": seed, **JOBS[job]}
        ranks = [DirectLoader(atlas, batch_size, **options | {"rank": rank}) for rank in range(world_size)]
        for loader in ranks:
            loader.set_epoch(5) if state is None else loader.load_state_dict(state)
        left = len(ranks[0]) - ranks[0].state_dict()["batches"]
        n_steps = left if is_last else int(rng.integers(left // 2 + 1))
        for loader in ranks:
            batches = list(loader if is_last else islice(iter(loader), n_steps))
            assert len(batches) == n_steps
            for batch in batches:
                np.testing.assert_array_equal(batch.x.to_dense(), x[batch.rows])
                assert "group_by" not in options or len(set(kinds[batch.rows])) == 1
                rows += batch.rows.tolist()
        state = json.loads(json.dumps(ranks[-1].state_dict()))
    if "balance" in options:
        assert len(rows) == n_obs
        assert min(Counter(kinds[rows]).values()) > n_obs / 8
    else:
        assert sorted(rows) == sorted(ranks[0].rows)
    fresh = DirectLoader(atlas, batch_size, **options)
    fresh.set_epoch(6)
    assert [batch.rows.tolist() for batch in ranks[0]] == [batch.rows.tolist() for batch in fresh]


def stopped(loader, n_batches):
    rows = [batch.rows.tolist() for batch in islice(iter(loader), n_batches)]
    return rows, loader.state_dict()


def test_the_rest_of_an_epoch_resumes_exactly_too():
    path = write("a.h5ad", counts(200))
    first, second = (DirectLoader(path, 7) for _ in range(2))
    first.load_state_dict(state := stopped(DirectLoader(path, 10, rank=1, world_size=2), 3)[1])
    second.load_state_dict(state)
    second.load_state_dict(stopped(second, 5)[1])
    assert [batch.rows.tolist() for batch in second] == stopped(first, 99)[0][5:]


@pytest.mark.parametrize(("n_done", "n_left"), [(5, 0), (4, 0), (3, 13)])
def test_fewer_rows_than_there_are_ranks_are_left_out(n_done, n_left):
    path, rows = write("a.h5ad", counts(43)), []
    _, state = stopped(DirectLoader(path, 10), n_done)
    for rank in range(4):
        loader = DirectLoader(path, 10, rank=rank, world_size=4)
        loader.load_state_dict(state)
        rows += [row for batch in loader for row in batch.rows]
        assert loader.state_dict()["epoch"] == 1
    assert len(rows) == len(set(rows)) == n_left


def test_own_batches_go_on_at_the_start_of_a_turn():
    path, batches = write("a.h5ad", counts()), [[row] for row in range(12)]
    _, state = stopped(DirectLoader(path, batches=batches, rank=0, world_size=2), 3)
    for world_size, first in ((1, 6), (3, 6), (4, 4)):
        loader = DirectLoader(path, batches=batches, rank=0, world_size=world_size)
        loader.load_state_dict(state)
        assert stopped(loader, 1)[0] == [[first]]


def test_the_length_is_that_of_the_next_pass_once_one_was_left():
    loader = DirectLoader(write("a.h5ad", counts()), batches=lambda epoch: [[0]] * (3 + epoch))
    for _ in loader:
        assert len(loader) == 3
        break
    assert len(loader) == len(list(iter(loader))) == 4


@pytest.mark.parametrize("arguments", [{"categories": ["a"]}, {"batches": [[0]], "block_size": 4}])
def test_an_argument_that_can_have_no_effect_is_refused(arguments):
    with pytest.raises(InputError, match=r"no effect|Leave out"):
        DirectLoader(write("a.h5ad", counts()), **arguments)
