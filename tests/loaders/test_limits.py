"""Where a library would give wrong rows, the adapter prevents it, or the case says so."""

import json
import subprocess
import sys

import numpy as np
import pytest
import scipy.sparse as sp

from bench.cells.errors import InputError
from bench.datasets.files import Files
from bench.stores.prepare import Data
from support import QUICK, ROOT, counts, need, need_disk, write
from support.loading import LOADERS, built, loader_named, one_epoch

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("late", [70_000, 0.5, -2])
@pytest.mark.parametrize("name", ["slaf", "cellstream"])
def test_a_late_value_that_is_no_small_count_survives(name, late, cache):
    x = np.ones((200, 60), np.float32)
    x[-1, -1] = late
    dataset = Files(write("a.h5ad", sp.csr_matrix(x)))
    assert np.array_equal(one_epoch(loader_named(name), dataset, built("store", name), cache)[0], x)


@pytest.mark.parametrize("name", ["scdl", "cellstream"])
def test_genes_past_65535_keep_their_columns(name, cache):
    x = sp.csr_matrix(([1, 2, 3], [5, 66_000, 65_536], [0, 2, 3]), shape=(2, 66_010), dtype=np.float32)
    got, _ = one_epoch(loader_named(name), Files(write("a.h5ad", x)), built("store", name), cache)
    assert np.array_equal(got, x.toarray())


def test_slaf_loses_empty_rows_and_is_invalid(bench):
    x = counts() + 1
    x[7] = 0
    files = ["dataset=files", f"dataset.path={write('a.h5ad', sp.csr_matrix(x))}"]
    [result] = bench(*QUICK[1:], *files, "loader=slaf").results
    assert (result["status"], result["reason"]) == ("invalid", "Dropped rows: epoch 1 missed 1, such as row 7.")


def test_slaf_wraps_genes_past_65535_and_is_invalid(bench):
    x = sp.csr_matrix(([1, 2, 3], [5, 66_000, 65_536], [0, 2, 3]), shape=(2, 66_010), dtype=np.float32)
    [result] = bench(*QUICK[1:], "dataset=files", f"dataset.path={write('a.h5ad', x)}", "loader=slaf").results
    assert (result["status"], result["reason"].partition(":")[0]) == ("invalid", "Swapped genes")


def test_a_store_that_cannot_be_written_fails_only_its_own_cases(bench):
    files = ["dataset=files", f"dataset.path={write('a.h5ad', sp.csr_matrix((5, 3), dtype=np.float32))}"]
    outcome = bench(*QUICK[1:], *files, "loader=scdl,direct", "-m")  # SCDL cannot map a file of no values.
    assert (outcome.status, outcome.statuses) == (1, ["failed", "ok"])
    assert "Could not write" in outcome.results[0]["reason"]


def test_homeobox_refuses_values_that_are_no_counts(cache):
    need("homeobox" in LOADERS, "the extra `homeobox`")
    with pytest.raises(InputError, match=r"whole counts only.*dataset.layer"):
        Data(Files(write("a.h5ad", counts() / 2)), built("store", "homeobox"), cache).prepare()


@pytest.mark.parametrize("layout", ["sparse", "dense"])
def test_scvi_joins_its_files_without_holding_them_twice(layout):
    command = [sys.executable, ROOT / "tests/support/joining.py", layout]
    joined, stacked = (json.loads(subprocess.check_output([*command, method])) for method in ("joined", "stacked"))
    assert joined["growth"] < 120e6 < stacked["growth"]  # The values alone take 240 MB.
    assert joined["values"] == [1, 2, 3, 4, 5, 6]


def test_annbatch_reads_past_the_page_cache_if_it_is_told_to(bench):
    need_disk()
    settings = ["loader=annbatch", "loader.direct_io=null,true", "loader.zarr_threads=1", "page_cache=warm", "-m"]
    results = bench(*QUICK, *settings).all_ok(2)
    assert [result["conditions"]["page_cache"] for result in results] == ["warm", "cold"]
    assert results[0]["conditions"]["writer_stood_in_for"] == "annbatch"
