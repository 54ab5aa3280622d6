"""Which epoch a pass gets, and which rows a part of a split."""

import json
from itertools import islice

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp

from bench.direct import DirectLoader
from support import SEEDS, counts, write


def rows_of(batches):
    return [tuple(batch.rows.tolist()) for batch in batches]


@pytest.fixture
def sites():
    site = pd.Categorical(np.repeat(list("abcd"), [850, 100, 40, 10]))
    return write("a.h5ad", sp.csr_matrix(counts(1000)), site=site)


def test_short_passes_go_on_to_other_cells():
    loader = DirectLoader(write("a.h5ad", sp.csr_matrix(counts(6000))), 100)
    seen = {row for _ in range(5) for rows in rows_of(islice(loader, 10)) for row in rows}
    assert len(seen) == pytest.approx(6000 * (1 - (5 / 6) ** 5), rel=0.03)


def test_passes_that_are_made_together_differ_and_one_that_never_begins_takes_no_epoch(sites):
    loader = DirectLoader(sites, 100)
    iter(loader)
    first, second = map(rows_of, zip(*zip(loader, loader, strict=True), strict=True))
    assert rows_of(DirectLoader(sites, 100)) == first != second


@pytest.mark.parametrize("batch_size", [100, 500])
def test_after_a_look_on_one_rank_the_next_pass_needs_set_epoch(sites, batch_size):
    ranks = [DirectLoader(sites, batch_size, rank=rank, world_size=2) for rank in range(2)]
    next(iter(ranks[0]))
    with pytest.raises(ValueError, match="set_epoch"):
        list(ranks[0])
    for loader in ranks:
        loader.set_epoch(0)
    assert sorted(row for loader in ranks for rows in rows_of(loader) for row in rows) == list(range(1000))


@pytest.mark.parametrize("world_size", [1, 3])
@pytest.mark.parametrize("seed", range(4 * SEEDS))
def test_no_pass_repeats_another_unless_asked_to_and_ranks_never_overlap(sites, world_size, seed):
    rng = np.random.default_rng([seed, world_size])
    job = [{}, {"group_by": "site"}, {"rows": range(100, 900)}, {"block_size": 8, "buffer_size": 100}][seed % 4]
    make = lambda: [DirectLoader(sites, 50, rank=rank, world_size=world_size, **job) for rank in range(world_size)]  # noqa: E731
    ranks, first_rows, new_epoch, needs_epoch = make(), [], 100, False
    n_batches = len(ranks[0])
    for action in rng.choice(["whole", "short", "look", "set", "trainer", "resume", "again"], 30):
        if action in ("set", "trainer", "again"):
            new_epoch, needs_epoch = new_epoch + 100, False
            for loader in ranks:
                (loader.sampler if action == "trainer" else loader).set_epoch(new_epoch)
            if action == "again":
                first = [rows_of(loader) for loader in ranks]
                for loader in ranks:
                    loader.set_epoch(new_epoch)
                assert [rows_of(loader) for loader in ranks] == first
                first_rows.append(first[0][0])
        elif needs_epoch:
            with pytest.raises(ValueError, match="set_epoch"):
                next(iter(ranks[0]))
        else:
            taken = n_batches if action == "whole" else 1 if action == "look" else int(rng.integers(1, n_batches))
            streams = list(map(iter, ranks[:1] if action == "look" else ranks))
            passes = [rows_of(islice(stream, taken)) for stream in streams]
            if action == "resume":
                state, ranks = json.loads(json.dumps(ranks[0].state_dict())), make()
                for loader, stream, own in zip(ranks, streams, passes, strict=True):
                    loader.load_state_dict(state)
                    own.extend(rest := rows_of(loader))
                    assert rest == rows_of(stream)
            rows = [row for own in passes for batch in own for row in batch]
            assert len(rows) == len(set(rows))
            if action in ("whole", "resume"):
                assert sorted(rows) == ranks[0].rows.tolist()
            needs_epoch = world_size > 1 and action in ("short", "look")
            first_rows.append(passes[0][0])
    assert len(set(first_rows)) == len(first_rows) > 1


def test_a_split_by_uneven_groups_comes_near_its_shares(sites):
    loader = DirectLoader(sites)
    assert {loader.split(0.8, 0.2, by="site", seed=seed)[0].shape[0] for seed in range(10)} == {850, 860}


def test_a_split_that_was_near_keeps_its_groups_and_the_seed_decides_where_none_is():
    donors = np.repeat(np.arange(10), [40, 60, 50, 45, 55, 52, 48, 50, 47, 53])
    path = write("a.h5ad", counts(500), donor=donors, third=np.arange(500) % 3)
    loader = DirectLoader(path)
    held_out = [set(donors[loader.split(0.8, 0.2, by="donor", seed=seed)[1].rows]) for seed in range(4)]
    assert held_out == [set(np.random.default_rng(seed).permutation(10)[8:]) for seed in range(4)]
    assert {loader.split(0.9, 0.1, by="third", seed=seed)[1].rows[0] for seed in range(10)} == {0, 1, 2}


@pytest.mark.parametrize("job", [{"balance": "site"}, {"weights": np.arange(1000) % 2}, {"drop_last": True}])
def test_only_the_first_part_draws_or_drops(sites, job):
    first, *others = DirectLoader(sites, 256, **job).split(0.6, 0.2, 0.2)
    assert len({row for rows in rows_of(first) for row in rows}) < 600
    for part in others:
        assert sorted(row for rows in rows_of(part) for row in rows) == part.rows.tolist()


def test_a_loader_that_would_give_no_batch_is_an_error(sites):
    for job in ({"rows": range(200)}, {"world_size": 4, "rank": 0}, {"group_by": "site", "rows": range(700, 1000)}):
        with pytest.raises(ValueError, match="leaves no batch of 256"):
            DirectLoader(sites, 256, drop_last=True, **job)
    with pytest.raises(ValueError, match="leaves no batch of 256"):
        DirectLoader(sites, 256, drop_last=True).split(0.2, 0.8)


def test_a_state_goes_with_its_cells_whatever_their_file_is_called():
    x = counts(100, 20)
    state = DirectLoader(write("a.h5ad", sp.csr_matrix(x)), 10).state_dict() | {"batches": 4}
    converted = DirectLoader(write("b.zarr", x.astype(np.uint8)), 10)
    converted.load_state_dict(state)
    assert len(list(converted)) == 6
    with pytest.raises(ValueError, match="saved on other cells"):
        DirectLoader(write("a.h5ad", sp.csr_matrix(counts(100, 20, seed=1))), 10).load_state_dict(state)
