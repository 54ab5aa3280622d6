"""One contract under a plain loop, a DataLoader, Lightning, Accelerate and transformers, on one process and on two."""

import json
import os
import subprocess
import sys
from itertools import chain

import pytest
import scipy.sparse as sp

from support import ROOT, counts, need_module, on_two_ranks, write

pytestmark = pytest.mark.slow

N_ROWS, SAVED_AT = 101, 3  # Two ranks then have batches of unlike lengths in their last two steps.
ALL = list(range(N_ROWS))
FRONT_ENDS = ["plain", "data_loader", "under_lightning", "under_accelerate", "under_transformers"]


@pytest.fixture(scope="module")
def seen(tmp_path_factory):
    """By the number of processes, what each rank found."""
    for module in ("lightning", "accelerate", "transformers"):
        need_module(module)
    folder = tmp_path_factory.mktemp("front_ends")
    write(folder / "a.h5ad", sp.csr_matrix(counts(N_ROWS)))
    settings = {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": "", "HF_HUB_OFFLINE": "1", "PYTHONSAFEPATH": "1"}
    for launcher in (on_two_ranks(), []):
        command = [sys.executable, *launcher, ROOT / "tests/support/front_ends.py"]
        done = subprocess.run(
            command, cwd=folder, env=os.environ | settings, capture_output=True, text=True, timeout=900
        )
        assert done.returncode == 0, done.stderr[-6000:]
    return {n: [json.loads((folder / f"{rank}-of-{n}.json").read_text()) for rank in range(n)] for n in (1, 2)}


def rows_in(ranks, steps=slice(None)):
    return [row for batches in ranks for row in chain(*batches[steps])]


def batches_of(seen, n_ranks, run):
    return [rank[run]["batches"] for rank in seen[n_ranks]]


@pytest.mark.parametrize("n_ranks", [1, 2])
@pytest.mark.parametrize("front_end", FRONT_ENDS)
def test_each_epoch_is_a_new_shuffle_of_every_cell_and_a_resumed_run_goes_on(seen, front_end, n_ranks):
    whole = batches_of(seen, n_ranks, f"{front_end} whole")
    length = len(whole[0]) // 2
    first, second = rows_in(whole, slice(length)), rows_in(whole, slice(length, None))
    assert sorted(first) == sorted(second) == ALL != first != second
    assert batches_of(seen, n_ranks, f"{front_end} resumed") == [batches[SAVED_AT:] for batches in whole]


@pytest.mark.parametrize(("run", "n_ranks_before"), [("from_two", 2), ("larger", 1)])
@pytest.mark.parametrize("front_end", FRONT_ENDS)
def test_a_run_resumes_on_other_ranks_or_with_another_batch_size(seen, front_end, run, n_ranks_before):
    before = rows_in(batches_of(seen, n_ranks_before, f"{front_end} whole"), slice(SAVED_AT))
    rows = before + rows_in(batches_of(seen, 1, f"{front_end} {run}"))
    assert sorted(rows[:N_ROWS]) == sorted(rows[N_ROWS:]) == ALL
    assert seen[1][0][f"under_lightning {run}"]["checks"] == 2  # Each epoch ends with a validation.


@pytest.mark.parametrize("n_ranks", [1, 2])
def test_metrics_over_the_ranks_count_each_cell_once(seen, n_ranks):
    for rank in seen[n_ranks]:
        assert sorted(rank["under_accelerate whole"]["gathered"]) == ALL
        assert sorted(rank["under_transformers whole"]["gathered"]) == ALL
        assert rank["under_lightning whole"]["mean"] == pytest.approx(50)
        assert rank["under_transformers whole"]["mean"] == pytest.approx(50)


def test_an_epochs_last_batch_ends_an_accumulation_of_gradients(seen):
    assert seen[1][0]["under_accelerate whole"]["steps"] == [4, 8, 11, 15, 19, 22]


def test_every_short_validation_sees_the_same_cells(seen):
    first, *others = seen[1][0]["validations"]
    assert (len(first), others) == (20, [first] * 4)


@pytest.mark.parametrize("run", ["one_model", "one_model_of_accelerate"])
def test_ranks_that_split_one_model_get_the_same_batches(seen, run):
    first, second = (rank[run] for rank in seen[2])
    assert (first, sorted(rows_in([first]))) == (second, ALL)


def test_predictions_from_several_ranks_are_in_the_atlass_order(seen):
    assert seen[2][0]["predicted"] == counts(N_ROWS)[::-1].tolist()


def test_what_cannot_be_right_is_refused_before_the_first_step(seen):
    [one], two = seen[1], seen[2]
    assert "num_workers=0" in one["workers"]
    assert all("DirectTrainer" in rank[trainer] for rank in (one, *two) for trainer in ("Trainer", "Own"))
    assert "share out each rank's rows again" in two[0]["shared_twice"]
    [error] = filter(None, (rank["seeds"] for rank in two))
    assert "seed=42" in error
    assert "seed=43" in error
