"""Unlike files in a benchmark, in a converted store, and under scanpy."""

import re
import runpy
import shlex
from pathlib import Path

import anndata
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp

from bench.datasets.files import Files
from bench.direct import Atlas, DirectLoader
from bench.stores.prepare import Data
from support import QUICK, ROOT, SEEDS, dense, need_module, write
from support.corpus import READING, ids, scatter, write_cell_ranger
from support.formats import in_order
from support.loading import auto_store, built, loader_named, one_epoch

AS_TYPED = ["dataset.join=outer", "dataset.gene_key=[gene_ids,feature_id]", "dataset.layer=[counts,raw,X]"]


def as_dataset(clean, **settings):
    reading = {name: tuple(value) if isinstance(value, list) else value for name, value in READING.items()}
    return Files("corpus", genes=tuple(clean.var_names), **reading, **settings)


@pytest.mark.parametrize("seed", range(SEEDS))
def test_loaders_and_a_converted_store_give_what_the_one_clean_file_gives(seed, cache):
    clean = scatter(seed)
    dataset = as_dataset(clean, label="file")
    for loader in map(loader_named, ["annbatch", "scdataset", "direct"]):
        x, labels = one_epoch(loader, dataset, auto_store(loader, dataset), cache)
        assert (x.tolist(), labels) == (clean.X.tolist(), list(clean.obs["file"]))
    [path] = Data(dataset, built("store", "zarr_compact"), cache).prepare().stored.paths
    store = Atlas(path)
    store = store[store.obs["source_row"].to_numpy().argsort()]
    assert in_order(DirectLoader(store)).tolist() == clean.X.tolist()
    assert list(store.obs["file"].items()) == list(clean.obs["file"].items())
    assert list(anndata.read_zarr(path).var_names) == list(clean.var_names)


def test_a_campaign_on_a_corpus_with_a_vocabulary_and_metadata(bench):
    clean = scatter(1)
    Path("vocabulary.txt").write_text("\n".join(clean.var_names))
    pd.DataFrame({"file": [f"s{number}" for number in range(8)], "study": list("abcd") * 2}).to_csv("samples.csv")
    dataset = ["dataset=files", "dataset.path=corpus", "dataset.genes=vocabulary.txt", *AS_TYPED]
    job = ["dataset.metadata=samples.csv", "dataset.label=study", "where.study=[a,b,c]", "batch_size=16"]
    results = bench(*QUICK[1:], "hardware=cpu", *dataset, *job, "loader=annbatch,scdataset,direct", "-m").all_ok(3)
    assert all(result["audit"]["rows_checked_for_values"] for result in results)
    outcome = bench(*QUICK[1:], *dataset[:2], *AS_TYPED, "genes=vocabulary.txt")
    assert (outcome.status, "give the list as dataset.genes" in outcome.err) == (2, True)


def test_direct_reads_unlike_files_in_place_and_its_script_does_too(bench):
    need_module("optuna")
    x = np.random.default_rng(0).poisson(1, (64, 40))
    write_cell_ranger("a.h5", x, [f"S{number}" for number in range(40)], ids(range(40)))
    write("b.h5ad", np.log1p(x), ids(range(39, -1, -1)), layers={"counts": x + 1})
    Path("vocabulary.txt").write_text("\n".join(ids(range(5, 42))))
    dataset = ["dataset=files", "dataset.path=[a.h5,b.h5ad]", "dataset.genes=vocabulary.txt", *AS_TYPED]
    fixed = ["loader=direct", "loader.block_size=4", "shuffle=false", "tune.min_mixing=0", "batch_size=64"]
    outcome = bench("tune", *QUICK[1:], "hardware=cpu", *dataset, *fixed, "tune.finalists=1", "tune.budget_seconds=1")
    assert outcome.status == 0, outcome.err
    assert {(result["status"], result["conditions"]["in_place"]) for result in outcome.results} == {("ok", True)}
    Path("job.py").write_text(outcome.out.partition("In a training script:\n")[2])
    Path("vocabulary.txt").unlink()  # The script has a copy of its own.
    np.testing.assert_array_equal(runpy.run_path("job.py")["x"].to_dense(), np.c_[x[:, 34::-1] + 1, np.zeros((64, 2))])


def test_changed_metadata_makes_another_dataset():
    write("a.h5ad", np.ones((2, 2)))
    Path("samples.csv").write_text("file,study\na,one\n")
    before = Files("a.h5ad", metadata="samples.csv").outline()
    Path("samples.csv").write_text("file,study\na,two\n")
    after = Files("a.h5ad", metadata="samples.csv").outline()
    assert before.fingerprint != after.fingerprint
    assert before.content != after.content


@pytest.mark.slow
@pytest.mark.parametrize("on_a_cluster", [False, True])
def test_scanpys_quality_and_variable_genes_are_those_in_memory(on_a_cluster):
    sc, dask, distributed = map(need_module, ["scanpy", "dask", "distributed"])
    rng = np.random.default_rng(0)
    rates, shapes = rng.gamma(1, 2, 302) + 0.2, rng.uniform(0.5, 9, 302)
    clean = scatter(0, 6, 300, (150, 200), counts=lambda size: rng.poisson(rng.gamma(shapes, rates / shapes, size)))
    clean.obs["half"] = pd.Categorical(clean.obs["file"] < "s3")
    atlas = Atlas("corpus", genes=clean.var_names, **READING)
    atlas.obs["half"] = clean.obs["half"].array

    def statistics(adata):
        cells, genes = sc.pp.calculate_qc_metrics(adata, percent_top=None)
        variable = sc.pp.highly_variable_genes(
            adata, flavor="seurat_v3", n_top_genes=40, batch_key="half", inplace=False
        )
        return cells, genes, variable["highly_variable"]

    options = {"n_workers": 2, "threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
    with distributed.Client(**options) if on_a_cluster else dask.config.set(scheduler="threads"):
        found = statistics(atlas.to_anndata())
    for ours, theirs in zip(found, statistics(clean), strict=True):
        assert list(ours.index) == list(theirs.index)
        np.testing.assert_allclose(dense(ours).astype(float), dense(theirs).astype(float), rtol=1e-5)


@pytest.mark.slow
def test_the_manuals_examples_run(bench):
    mudata, rng = need_module("mudata"), np.random.default_rng(0)
    rates = rng.gamma(2, 1, 3000)
    genes = ids(range(3000))
    for number in range(4):
        x = rng.poisson(rng.gamma(2, rates / 2, (60, 3000)))
        write(f"corpus/s{number}.h5ad", sp.csr_matrix(x), [f"{gene}.{number}" for gene in genes])
    write_cell_ranger("corpus/s4.h5", x[::-1] + 1, [f"S{number}" for number in range(3000)], genes)
    Path("vocabulary.txt").write_text("\n".join(genes[:2500]))
    Path("samples.csv").write_text("file,tissue,study\ns0,gut,a\ns1,blood,a\ns2,blood,b\ns3,blood,b\ns4,blood,a\n")
    rna, protein = (anndata.read_h5ad(write(f"{name}.h5ad", x[:, :n])) for name, n in (("rna", 9), ("protein", 2)))
    Path("cite").mkdir()
    mudata.MuData({"rna": rna, "protein": protein[::-1].copy()}).write_h5mu("cite/a.h5mu")
    page, names = (ROOT / "docs/atlas.md").read_text(), {}
    for block in re.findall(r"```python\n(.*?)```", page, re.DOTALL):
        exec(block, names)
        if "proteins" in block:
            assert names["proteins"].tolist() == names["rna"].to_dense()[:, :2].tolist()
    assert names["loader"].shape == (240, 2000)
    [command] = re.findall(r"^    bench (.*\\\n.*)$", page, re.M)
    assert bench(*shlex.split(command.replace("\\\n", "")), "dry_run=true").status == 0


@pytest.mark.slow
def test_scanpy_never_joins_the_blocks(monkeypatch):
    sc, rng = need_module("scanpy"), np.random.default_rng(0)
    for number in range(3):
        write(f"{number}.h5ad", sp.csr_matrix(rng.poisson(rng.gamma(2, np.linspace(0.2, 3, 200), (50, 200)))))
    adata, heights, make = Atlas(".").to_anndata(), set(), sp.csr_matrix.__init__

    def noting_its_height(matrix, *arguments, **options):
        make(matrix, *arguments, **options)
        heights.add(matrix.shape[0])

    monkeypatch.setattr(sp.csr_matrix, "__init__", noting_its_height)
    sc.pp.calculate_qc_metrics(adata, percent_top=None)
    sc.pp.highly_variable_genes(adata, flavor="seurat_v3", n_top_genes=20)
    assert (50 in heights, 150 in heights) == (True, False)
