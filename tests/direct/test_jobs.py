"""`DirectLoader` does a training job as anndata and pandas would in memory."""

import re
from collections import Counter
from itertools import islice

import anndata
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
import torch
from scipy.stats import chisquare

from bench.cells import selection
from bench.cells.errors import InputError
from bench.direct import DirectLoader
from bench.direct.fill import threads as fill_threads
from support import SEEDS, counts, write
from support.formats import KINDS
from support.jobs import random_job


def rows_of(batches):
    return [batch.rows.tolist() for batch in batches]


@pytest.fixture
def atlas():
    """600 rows of 12 donors, of which half are T cells, a few NK cells, one `lone`, and some of no known kind."""
    kinds = np.repeat(np.array(["t", "b", "nk", "lone", None], object), [300, 230, 19, 1, 50])
    obs = {
        "donor": [f"d{row // 50}" for row in range(600)],
        "age": np.linspace(20, 80, 600),
        "dose": np.arange(600) % 3,
    }
    return write("atlas.h5ad", sp.csr_matrix(counts(600, 8)), kind=pd.Categorical(kinds), **obs)


@pytest.mark.parametrize("kind", KINDS)
def test_any_job_on_any_route_equals_the_same_in_memory(kind, tmp_path, monkeypatch):
    monkeypatch.setattr(fill_threads, "_LEAST_VALUES_IN_TASK", 1)
    for seed in range(SEEDS):
        (tmp_path / str(seed)).mkdir()
        paths, arguments, expected = random_job(tmp_path / str(seed), kind, seed)
        world_size, drawn = 1 + seed % 2, []
        for rank in range(world_size):
            loader, resumed = (DirectLoader(paths, **arguments, rank=rank, world_size=world_size) for _ in range(2))
            assert arguments["genes"] in (None, list(loader.var_names))
            stream = iter(loader)
            batches = list(islice(stream, len(loader) // 2))
            resumed.load_state_dict(loader.state_dict())
            batches += stream
            assert len(batches) == len(loader)
            assert rows_of(resumed) == rows_of(batches[len(loader) // 2 :])
            for batch in batches:
                assert {*(batch.extras or ())} == {*arguments["extras"]}
                expected.check(batch.rows, batch.x, batch.extras or {}, loader.var_names, loader.extra_categories)
                if batch.x.layout == torch.sparse_csr:
                    parts = batch.x.crow_indices(), batch.x.col_indices(), batch.x.values()
                    torch.sparse_csr_tensor(*parts, batch.x.shape, check_invariants=True)
                if arguments["group_by"]:
                    assert len(set(expected.values(arguments["group_by"], batch.rows))) == 1
                drawn += batch.rows.tolist()
        assert len(drawn) == len(expected.rows)
        if arguments["weights"] is not None:
            assert arguments["weights"][drawn].all()
        elif not arguments["balance"]:
            assert sorted(drawn) == expected.rows.tolist()


@pytest.mark.parametrize("kind", KINDS)
def test_a_users_own_batches_on_any_route_equal_the_same_in_memory(kind, tmp_path):
    paths, arguments, expected = random_job(tmp_path, kind, SEEDS)
    n_obs = expected.adata.n_obs
    expected.rows = np.arange(n_obs)
    arguments |= dict.fromkeys(("where", "rows", "balance", "weights", "group_by", "block_size"))

    def batches(epoch):
        rng = np.random.default_rng(epoch)
        return [rng.integers(n_obs, size=size).tolist() for size in rng.integers(1, 30, 6 + 2 * epoch)]

    for rank in range(2):
        loader, resumed = (DirectLoader(paths, **arguments, batches=batches, rank=rank, world_size=2) for _ in range(2))
        assert rows_of(loader) == batches(0)[rank::2]
        stream = iter(loader)
        assert (len(loader), rows_of(islice(stream, 1))) == (4, [batches(1)[rank]])
        resumed.load_state_dict(loader.state_dict())
        rest = list(resumed)
        assert rows_of(rest) == rows_of(stream) == batches(1)[rank + 2 :: 2]
        for batch in rest:
            expected.check(batch.rows, batch.x, batch.extras or {}, loader.var_names, loader.extra_categories)


def test_own_batches_that_ranks_cannot_share_are_refused_or_dropped_and_a_state_knows_them(atlas):
    batches = [[5, 5], np.array([599]), torch.tensor([2, 1])]
    with pytest.raises(InputError, match="has 3, which 2 ranks cannot share equally"):
        DirectLoader(atlas, batches=batches, rank=0, world_size=2)
    assert rows_of(DirectLoader(atlas, batches=batches, rank=0, world_size=2, drop_last=True)) == [[5, 5]]
    with pytest.raises(InputError, match="other rows, weights, groups or batches"):
        DirectLoader(atlas, batches=batches[::-1]).load_state_dict(DirectLoader(atlas, batches=batches).state_dict())
    only_one_epoch = DirectLoader(atlas, batches=[batches].__getitem__)
    assert (len(rows_of(only_one_epoch)), only_one_epoch.state_dict()["epoch"]) == (3, 1)


@pytest.mark.parametrize("most_unused", [0, 1000])
def test_several_columns_are_balanced_and_split_by_their_combinations(atlas, most_unused, monkeypatch):
    monkeypatch.setattr(selection, "_MOST_UNUSED_CODES", most_unused)
    loader = DirectLoader(atlas, balance=["kind", "dose"])
    pairs = loader.obs.groupby(["kind", "dose"], observed=True, dropna=False).ngroup().to_numpy()
    drawn = np.bincount(pairs[[row for _ in range(5) for batch in loader for row in batch.rows]])
    assert (len(drawn), chisquare(drawn).pvalue > 1e-3) == (13, True)
    train, test = (set(pairs[part.rows]) for part in loader.split(0.7, 0.3, by=["kind", "dose"]))
    assert (train & test, len(train | test)) == (set(), 13)
    in_order = DirectLoader(atlas, 7, rows=[9, 3, 500], group_by="dose", rank=1, world_size=2).each_once(in_order=True)
    assert rows_of(in_order) == [[3, 9, 500]]


@pytest.mark.parametrize("group_by", [None, "kind", "dose"])
def test_balance_draws_each_class_equally_often_even_that_of_one_row_and_the_missing(atlas, group_by):
    loader = DirectLoader(atlas, 4, label="kind", balance="kind", group_by=group_by, block_size=8)
    epochs = [list(loader) for _ in range(12)]
    assert rows_of(epochs[0]) != rows_of(epochs[1])
    shares = Counter(batch.labels[0].item() for batches in epochs for batch in batches)  # One draw from each batch.
    assert sorted(shares) == [-1, 0, 1, 2, 3]
    assert chisquare(list(shares.values())).pvalue > 1e-3


def test_weights_set_how_often_each_row_is_drawn_and_split_a_balanced_class(atlas):
    weights = np.arange(600) % 4
    for arguments in ({}, {"balance": "dose"}, {"group_by": "donor"}):
        loader = DirectLoader(atlas, 2, weights=weights * 1e-60, **arguments)
        drawn = np.bincount(weights[[batch.rows[0] for _ in range(8) for batch in loader]])
        assert drawn[0] == 0
        assert chisquare(drawn[1:], drawn.sum() * np.array([1, 2, 3]) / 6).pvalue > 1e-3


def test_split_shares_categories_and_no_donor(atlas):
    loader = DirectLoader(atlas, 32, label="kind", extras=["obs/donor"], where={"dose": [0, 1]})
    train, test = loader.split(0.75, 0.25, by="donor")
    donors = [{code for batch in part for code in batch.extras["obs/donor"].tolist()} for part in (train, test)]
    assert (len(donors[0]), len(donors[1]), donors[0] & donors[1]) == (9, 3, set())
    assert (train.categories, train.extra_categories) == (test.categories, test.extra_categories)
    assert sorted([*train.rows, *test.rows]) == loader.rows.tolist() == np.flatnonzero(loader.obs["dose"] < 2).tolist()
    assert loader.split(0.75, 0.25, by="donor")[1].rows.tolist() == test.rows.tolist()
    assert [part.shape[0] for part in loader.split(0.5, 0.3, 0.2, seed=1)] == [200, 120, 80]
    with pytest.raises(ValueError, match="other rows"):
        train.load_state_dict(test.state_dict())


def test_obs_and_transform(atlas):
    loader = DirectLoader(atlas, 600, shuffle=False, dense=True, transform=lambda batch: batch.x.log1p())
    expected = anndata.read_h5ad(atlas)
    for name in expected.obs:
        assert loader.obs[name].astype(str).tolist() == expected.obs[name].astype(str).tolist()
    [x] = loader
    assert torch.equal(x, torch.tensor(expected.X.toarray()).log1p())


def test_a_continuous_label_gets_a_warning_that_points_to_extras(atlas, recwarn):
    DirectLoader(atlas, label="dose")
    assert not recwarn
    with pytest.warns(UserWarning, match='600 different numbers.*"obs/age" in extras'):
        DirectLoader(atlas, label="age")


@pytest.mark.parametrize("genes", [None, ["g2", "g0"]])
def test_a_column_that_a_row_stores_twice_is_summed(genes):
    x = sp.csr_matrix((np.float32([1, 2, 4, 8, 16]), [2, 0, 2, 1, 1], [0, 3, 3, 5]), shape=(3, 3))
    [batch] = DirectLoader(write("twice.h5ad", x), shuffle=False, genes=genes)
    assert (
        batch.x.log1p().to_dense().expm1().round().tolist() == x.toarray()[:, [2, 0] if genes else [0, 1, 2]].tolist()
    )


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"genes": ["g1", "CD4", "CD8"]}, "2 of the 3 genes are not in the data of"),
        ({"genes": ["g1", "g2", "g1"]}, "names 'g1' more than once"),
        ({"genes": []}, "genes is empty"),
        ({"genes": "g1"}, "should be a list"),
        ({"where": {"donr": "d1"}}, "Did you mean donor?"),
        ({"where": {"donor": ["d1", "x"]}}, "No row has 'x' as its donor"),
        ({"where": {"donor": []}}, "no values for donor"),
        ({"where": {"donor": "d0", "kind": "b"}}, "No row has all that `where` asks"),
        ({"where": {"donor": "d0"}, "rows": [599]}, "leaves no row that `where` keeps"),
        ({"rows": []}, "leaves no row"),
        ({"rows": np.zeros(600, bool)}, "leaves no row"),
        ({"rows": np.ones(5, bool)}, "the files have 600 rows"),
        ({"rows": [-1]}, "numbered from 0 to 599"),
        ({"rows": [3, 3]}, "3 more than once"),
        ({"weights": np.r_[np.ones(599), -1]}, "-1.0 for row 599"),
        ({"weights": np.r_[np.nan, np.ones(599)]}, "nan for row 0"),
        ({"weights": np.zeros(600)}, "0 for all the selected rows"),
        ({"weights": np.ones(3)}, "each of the files' 600 rows"),
        ({"balance": "kind", "shuffle": False}, "need shuffle=True"),
        ({"group_by": "plate"}, "no column plate, which group_by asks for"),
        ({"extras": ["age"]}, "not obs/NAME"),
        ({"extras": ["layers/spliced"]}, "spliced"),
        ({"group_by": ["kind", "plate"]}, "no column plate, which group_by asks for"),
        ({"batches": [[0], [600]]}, "Batch 1 has 600, but the files' rows are numbered from 0 to 599"),
        ({"batches": [[0], []]}, "Batch 1 of batches= is empty"),
        ({"batches": [0, 1]}, "should be an array of row numbers"),
        ({"batches": []}, "has no batch"),
        ({"batches": [[0]], "balance": "kind"}, "Leave out balance="),
        ({"join": "left"}, '"inner" or "outer"'),
    ],
)
def test_a_job_that_cannot_be_done_gets_a_clear_error(atlas, arguments, words):
    with pytest.raises((ValueError, InputError), match=re.escape(words)):
        DirectLoader(atlas, **arguments)
