"""Every loader does a training job as anndata would in memory, or says why it cannot."""

import runpy
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import scipy.sparse as sp

from bench import Unsupported, allocation
from bench.campaign.tune.command import winning_script
from bench.cells.selection import Selection
from bench.delivery.choose import open_delivery
from bench.delivery.tensors import as_numpy
from support.jobs import InMemory, annotated
from support.loading import LOADERS
from support.planning import planned

pytestmark = pytest.mark.slow

GENES = [f"g{index}" for index in np.random.default_rng(0).permutation(60)[:35]]
CHOICE = [f"genes=[{','.join(GENES)}]", "where.donor=[a,b,null]"]
OBS, MATRICES = "extras=[obs/donor,obs/age]", "extras=[obs/age,obsm/X_pca,layers/spliced]"
# The jobs that each loader can do beyond genes, where and extras from obs.
BY_ROW = {"balance", "group_by", "both"}
CAN_ALSO = {
    "direct": {*BY_ROW, "matrices"},
    "mapped_collection": {*BY_ROW, "matrices"},
    "scdataset": {"balance", "matrices"},
    "annbatch": {"balance", "both"},
    **dict.fromkeys(["anndata_backed", "cell_load", "cellstream", "hf_datasets", "homeobox"], BY_ROW),
    **dict.fromkeys(["memory", "scdl", "scvi"], BY_ROW),
}
JOBS = {
    "cut": [OBS],
    "matrices": [MATRICES],
    "balance": [OBS, "balance=kind"],
    "group_by": [OBS, "group_by=kind"],
    "both": [OBS, "balance=kind", "group_by=kind"],
}


@pytest.fixture(scope="module")
def atlas(tmp_path_factory):
    """The arguments that name two files, and the chosen genes and cells of them in memory."""
    folder, rng = tmp_path_factory.mktemp("jobs"), np.random.default_rng(0)
    adatas = [annotated(rng, 200, [f"g{index}" for index in range(60)], sp.csr_matrix) for _ in range(2)]
    for index, adata in enumerate(adatas):
        adata.write_h5ad(folder / f"{index}.h5ad")
    arguments = ["dataset=files", f"dataset.path={folder}", "dataset.label=kind", "batch_size=16", *CHOICE]
    return arguments, InMemory.of(adatas, genes=GENES, where={"donor": ["a", "b", None]})


def case_of(*arguments):
    [one] = planned(*arguments, *(["loader.chunk_size=1"] if "loader=annbatch" in arguments else []))
    return one.case.on(replace(allocation.limits(), cpus=1), gpu=False), one.result


def checked_epoch(case, expected):
    """The row numbers of each batch, which must be as in memory."""
    prepared = case.data.prepare()
    selection = Selection(prepared.source, case.request.job)
    batches = []
    with case.open_epochs(prepared.stored, replace(case.request, selection=selection)) as epochs:
        for batch in open_delivery("cpu", "native").deliver(epochs(0)):
            rows = as_numpy(batch.rows)
            rows = expected.rows[rows] if case.settings.cut_store else rows
            extras = {path: batch.extras[path] for path in case.job.extras}
            expected.check(rows, batch.x, extras, GENES, selection.extra_categories)
            assert [prepared.stored.categories[code] for code in batch.given_labels] == expected.values("kind", rows)
            batches.append(rows)
    return batches


@pytest.mark.parametrize("name", LOADERS)
def test_it_does_each_job_or_says_that_it_cannot(atlas, name):
    arguments, expected = atlas
    for job, settings in JOBS.items():
        if job != "cut" and job not in CAN_ALSO.get(name, ()):
            with pytest.raises(Unsupported, match=r"loader=direct|Add balance=kind"):
                case_of(*arguments, f"loader={name}", *settings)
            continue
        case, _ = case_of(*arguments, f"loader={name}", *settings)
        batches = checked_epoch(case, expected)
        rows = np.concatenate(batches)
        if case.job.balance:
            assert len(rows) == len(expected.rows)
            least = 1 if case.job.group_by else 0.35 * len(rows)
            drawn = Counter(expected.values("kind", rows))
            assert min(drawn[kind] for kind in expected.values("kind", expected.rows)) >= least, job
        else:
            assert sorted(rows) == expected.rows.tolist(), job
        if case.job.group_by:
            assert {len(set(expected.values("kind", rows))) for rows in batches} == {1}, job


@pytest.mark.parametrize(
    "settings",
    [
        f"loader=direct store=zarr_shuffled {OBS} group_by=depth",
        f"loader=direct store=zarr_compact store.obsm=[X_pca] store.layers=[spliced] {MATRICES} cut_store=true",
        f"loader=scdataset store=zarr_compact store.obsm=[X_pca] store.layers=[spliced] {MATRICES}",
        f"loader=scdataset loader.fetch=anncollection {MATRICES}",
        f"loader=annbatch cut_store=true {OBS}",
        f"loader=hf_datasets store=parquet store.shard_size=70 {OBS}",
    ],
)
def test_other_stores_and_routes(atlas, settings):
    arguments, expected = atlas
    case, _ = case_of(*arguments, *settings.split())
    assert sorted(np.concatenate(checked_epoch(case, expected))) == expected.rows.tolist()


@pytest.mark.parametrize(
    "settings",
    [
        f"loader=direct {MATRICES} balance=kind",
        f"loader=direct store=zarr {OBS}",
        f"loader=annbatch {OBS}",
        f"loader=scdataset {OBS} balance=kind cut_store=true",
    ],
)
def test_the_script_that_tune_prints_does_the_job(atlas, settings):
    arguments, expected = atlas
    case, result = case_of(*arguments, *settings.split())
    Path("train.py").write_text(winning_script(case, result, Path()))
    names = runpy.run_path("train.py", run_name="__main__")
    rows = expected.rows[names["batch"].rows] if case.settings.cut_store else names["batch"].rows
    categories = Selection(case.data.prepare().source, case.request.job).extra_categories
    assert {*names["extras"]} == {*case.job.extras}
    expected.check(rows, names["x"], names["extras"], GENES, categories)
    assert not case.job.balance or "balance='kind'" in Path("train.py").read_text()
