"""A training job, from the command line to the table."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp

from bench.cells.errors import InputError
from bench.cells.selection import Selection
from bench.loaders import snippets
from support import QUICK, counts, own_warnings, write
from support.planning import planned


@pytest.fixture
def files():
    obs = {"orig.ident": ["a", "b", "c", "01"] * 50, "age": np.linspace(20, 80, 200)}
    write("one.h5ad", sp.csr_matrix(counts(200, 6)), list("ABCDEF"), **obs)
    write("two.h5ad", sp.csr_matrix(counts(200, 5)), list("GFDBA"), **obs)
    return [*QUICK[1:], "dataset=files", "dataset.path=one.h5ad", "batch_size=16"]


@pytest.mark.slow
def test_the_training_sweep_says_how_each_loader_did_each_job(bench):
    outcome = bench(
        *QUICK, "sweep=training", "genes=100", "batch_size=32", "dataset.n_obs=1500", "loader=direct,annbatch,scdataset"
    )
    assert outcome.statuses == ["ok", "ok", "ok", "ok", "skipped", "ok", "ok", "skipped", "skipped"]
    assert [result["conditions"]["job_methods"] for result in (outcome.results[1], outcome.results[5])] == [
        {"genes": "after reading", "extras": "looked up by row"},
        {"genes": "after reading", "extras": "looked up by row", "balance": "ClassBalancedSampling"},
    ]
    assert "loader.chunk_size=1" in outcome.results[4]["reason"]
    assert "genes after reading" in outcome.out
    assert "100 genes + obs/cell_line + balance cell_line" in outcome.out
    for result in outcome.results[::3]:
        assert result["metrics"]["mixing"] > 0.95
        assert not own_warnings(result)


def test_a_cut_store_has_its_conversion_time_and_the_same_job(bench):
    arguments = ["loader=direct", "genes=100", "where.plate=plate02", "cut_store=false,true", "-m"]
    whole, cut = bench(*QUICK, *arguments, "workload.model=mlp").all_ok(2)
    assert cut["conditions"]["job_methods"] == {"genes": "in the store", "where": "in the store"}
    assert (whole["conditions"]["job"], whole["dataset"]) == (cut["conditions"]["job"], cut["dataset"])
    assert whole["trials"][0]["samples"] == cut["trials"][0]["samples"] == cut["dataset"]["n_selected"] == 2000
    assert "conversion_seconds" in cut["metrics"].keys() - whole["metrics"].keys()
    assert cut["metrics"]["store_size_mb"] < whole["metrics"]["store_size_mb"] / 10


def test_direct_joins_files_where_they_lie_and_others_get_a_store(bench, files):
    arguments = ["dataset.path=[one.h5ad,two.h5ad]", "dataset.join=outer", "where.orig.ident=[a,01]", "genes=[G,A,C]"]
    direct, other = bench(*files, *arguments, "loader=direct,scdataset", "-m").all_ok(2)
    assert (direct["conditions"]["in_place"], other["conditions"]["in_place"]) == (True, False)
    assert direct["dataset"]["n_selected"] == 200


def test_the_training_sweep_asks_for_a_label(bench, files):
    assert bench(*files, "sweep=training", "genes=2").refused("Add dataset.label=")


def test_a_continuous_label_gets_a_warning(bench, files):
    [result] = bench(*files, "loader=direct", "dataset.label=age").all_ok(1)
    assert '"obs/age" in extras' in result["warnings"][0]


def test_a_file_of_genes_counts_by_its_names(files):
    def job_and_key(text):
        Path("genes.csv").write_text(text)
        [one] = planned(*files, "genes=genes.csv")
        return one.case.job.genes, one.result.key

    assert job_and_key("B\nA\n") == job_and_key(",0\n0,B\n1,A\n")
    assert job_and_key("B\nA\n")[1] != job_and_key("A\nB\n")[1]


@pytest.mark.parametrize(
    ("setting", "words"),
    [
        ("genes=0", "a count above 0"),
        ("genes=true", "a count above 0"),
        ("genes=7", "has only 6"),
        ("genes=[A,X]", "not in the data: 'X'"),
        ("genes=[A,A]", "'A' more than once"),
        ("genes=CD4", "no such file"),
        ("where=a", "where=a: should be a valid dictionary"),
        ("where.orig.indent=a", "Did you mean orig.ident?"),
        ("where.orig.ident=z", "No row has 'z'"),
        ("extras=[age]", "not obs/NAME"),
        ("extras=obsm/X_pca", "X_pca"),
        ("group_by=ag", "Did you mean age?"),
        ("balance=age shuffle=false", "needs shuffle=true"),
    ],
)
def test_a_job_that_the_data_cannot_serve_is_refused_before_anything_runs(files, setting, words):
    with pytest.raises(InputError) as refusal:
        planned(*files, *setting.split())
    assert words in str(refusal.value)


@pytest.mark.parametrize(
    ("typed", "names"),
    [
        ("where.sample=1_1", [["1_1"]]),
        ("where.sample=1.10,1e3,11", [["1.10"], ["1e3"], ["11"]]),
        ("where.sample=[1_1, 1.10,null,T cell]", [["1_1", "1.10", None, "T cell"]]),
        ("where={sample:1_1}", [["1_1"]]),
        ("where.sample='1_1'", [["1_1"]]),
    ],
)
def test_a_name_means_what_was_typed(typed, names):
    samples = ["1_1", "11", "1.10", "1.1", "1e3", "1000", "T cell", None]
    write("a.h5ad", counts(8), sample=pd.Categorical(samples), **{"1_0": range(8)})
    cases = [own.case for own in planned("dataset=files", "dataset.path=a.h5ad", "dataset.label=1_0", typed)]
    masks = [Selection(case.data.prepare().source, case.job).mask for case in cases]
    assert [set(np.array(samples)[mask]) for mask in masks] == list(map(set, names))


@pytest.mark.slow
def test_a_column_is_no_credential_and_its_value_is_found_as_typed_in_any_store(bench):
    obs = {"gene_signature": ["high", "low"] * 100, "dose": np.float32([0.1, 0.1, 1, 1] * 50), "ok": [True] * 200}
    write("a.h5ad", sp.csr_matrix(counts(200)), **obs)
    where = ["where.gene_signature=high", "where.dose=0.10", "where.ok=true"]
    outcome = bench(
        *QUICK[1:], "dataset=files", "dataset.path=a.h5ad", "loader=direct", *where, "store=h5ad,zarr", "-m"
    )
    for result in outcome.all_ok(2):
        assert (result["dataset"]["n_selected"], "***" in json.dumps(result)) == (50, False)
    job = {"where": {"gene_signature": ("high",)}, "url": "s3://a?X-Amz-Signature=abc"}
    assert "'gene_signature': ('high',)" in snippets.call("f", job)
    assert "abc" not in snippets.call("f", job)


@pytest.mark.slow
def test_totals_and_combinations_are_audited_for_the_loaders_that_can_do_them(bench):
    job = ["genes=100", "extras=[total]", "dataset.n_obs=1500", "batch_size=32"]
    outcome = bench(*QUICK, *job, "loader=direct,annbatch,scdataset", "-m")
    assert outcome.statuses == ["ok", "ok", "skipped"]
    results = bench(*QUICK, *job[2:], "group_by=[plate,cell_line]", "loader=direct,anndata_backed", "-m").all_ok(2)
    assert results[0]["conditions"]["job"] == "group by [plate,cell_line]"
