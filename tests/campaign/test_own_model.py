"""A user's own training step and Dataset, from the command line."""

import re
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
import scipy.sparse as sp
import torch

from bench import Batch
from bench.workloads import models
from support import QUICK, counts, need_module, runs_of, write
from support.browser import looked_at

pytestmark = pytest.mark.slow

SCRIPT = """
import json, os, pathlib, time
import anndata, numpy as np, torch

def make_step(n_genes, n_classes, device, ms=1, api_token=None):
    with open("made", "a") as file:
        print(n_genes, n_classes, device, ms, file=file)

    def step(batch):
        assert (batch.x.layout, batch.x.shape[1], batch.labels.dtype) == (torch.strided, n_genes, torch.int64)
        pathlib.Path("extras").write_text(" ".join(batch.extras))
        batch.x.log1p_()
        end = time.perf_counter() + ms / 1000
        while time.perf_counter() < end - 0.8 * ms / 1000:  # The system counts CPU time in ticks of 10 ms.
            pass
        time.sleep(max(0, end - time.perf_counter()))

    return step

def broken(**_):
    def step(batch):
        return batch.x @ torch.ones(3)  # The line to blame.
    return step

def returns_nothing(**_):
    pass

def without_keywords():
    pass

class Cells(torch.utils.data.Dataset):
    def __init__(self, path, log=False, skip=0, genes=None):
        self.x = anndata.read_h5ad(path)[skip:, genes or slice(None)].X.toarray()
        self.log = log
    def __len__(self):
        return len(self.x)
    def __getitem__(self, row):
        return (np.log1p(self.x[row]) if self.log else self.x[row]), "a label of its own"

def as_dicts(paths):
    x = np.concatenate([anndata.read_h5ad(path).X.toarray() for path in paths])
    return [{"name": "a", "X": row[None]} for row in x]

def label_first():
    return [{"label": 1, "counts": np.ones(6)}] * 128

class Broken(Cells):
    def __getitem__(self, row):
        return 1 / 0

class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        yield np.ones(6)
"""
FILES = [*QUICK[1:], "hardware=cpu", "dataset=files", "dataset.path=atlas", "dataset.label=kind", "batch_size=16"]


@pytest.fixture(autouse=True)
def _script_and_files():
    Path("script.py").write_text(SCRIPT)
    Path("atlas").mkdir()
    for seed in (0, 1):
        write(f"atlas/{seed}.h5ad", sp.csr_matrix(counts(64, seed=seed)), kind=list("abcd") * 16, age=1.5)
    Path("mine/loader").mkdir(parents=True)
    Path("mine/loader/cells.yaml").write_text(
        "_target_: bench.loaders.torch_dataset.TorchDataset\ndataset: script.Cells"
    )


def test_a_step_is_made_once_in_each_trial_with_its_swept_arguments(bench):
    model = ["workload.model.ms=1,2", "workload.model=script.make_step", "workload.model.api_token=hunter2"]
    job = [*FILES, "loader=direct", "genes=4", "extras=[obs/age]"]
    bench(*job, "output=dense").all_ok(1)  # Fills numba's cache, since a first trial that compiles is run again.
    outcome = bench(*job, *model, "-m")
    results = outcome.all_ok(2)
    assert Path("made").read_text().splitlines() == ["4 4 cpu 1", "4 4 cpu 2"]
    assert Path("extras").read_text() == "obs/age"
    assert [result["varied"] for result in results] == [{"workload.model.ms": 1}, {"workload.model.ms": 2}]
    assert all(result["audit"]["rows_checked_for_values"] for result in results)
    assert "script" not in sys.modules
    assert not any(b"hunter2" in file.read_bytes() for file in Path("multirun").rglob("*") if file.is_file())
    assert "hunter2" not in outcome.out + outcome.err


def test_the_terminal_the_page_and_mlflow_lead_with_the_answer(mine):
    need_module("mlflow")
    model = ["workload.model=script.make_step", "workload.model.ms=200"]
    loaders = ["loader=faulty", "loader.delay_ms=0,200", "dataset.n_obs=1200", "batch_size=200"]
    outcome = mine(*QUICK, "hardware=cpu", *model, *loaders, "repeats=3", "hydra.sweep.dir=out", "-m")
    quick, slow = outcome.all_ok(2)
    for metrics in (quick["metrics"], slow["metrics"]):
        assert metrics["wait_share"] == pytest.approx(
            1 - metrics["samples_per_sec"] / metrics["model_limit_samples_per_sec"]
        )
        assert metrics["epoch_hours"] == pytest.approx(1200 / metrics["samples_per_sec"] / 3600)
        assert metrics["job_memory_mb"] > metrics["peak_memory_mb"] + 200  # Python and torch alone take more.
        assert 0 < metrics["busy_cpus"] < 1
    headline = outcome.out.strip().splitlines()[0]
    assert re.search("faulty delay_ms=0.*(keeps the model busy|it waits)", headline)
    assert re.search(r"It waits \d+% with faulty delay_ms=200", outcome.out)
    text, _ = looked_at("out/report.html")
    assert text.index(headline) < text.index("All cases")
    runs = {run.data.params["loader.delay_ms"]: run.data for run in runs_of(quick["campaign"])}
    assert runs["200"].tags["keeps_model_busy"] == "false"
    assert runs["0"].tags["mlflow.note.content"].startswith(f"**{headline}**")
    command = re.search(r"^ +bench (tune .*)$", outcome.out, re.M)[1].split()
    assert mine(*command[:1], *command[3:], "dry_run=true").status == 0


def test_a_search_finds_the_fewest_cpus_and_ends_with_a_line_for_the_job(mine):
    need_module("optuna")
    model = ["workload.model=script.make_step", "workload.model.ms=400", "dataset.n_obs=400", "batch_size=100"]
    outcome = mine("tune", *QUICK, "hardware=cpu", "hardware.cpus=2", "loader=faulty", *model)
    assert outcome.status == 0, outcome.out + outcome.err
    assert [result["config"]["hardware"]["cpus"] for result in outcome.results[:3]] == [2, 1, 1]
    overrides, rest = outcome.out.partition("Overrides:\n")[2].split("\nIn a training script:\n")
    assert [word for word in overrides.split() if "cpus" in word] == ["hardware.cpus=1"]
    assert re.fullmatch(r"Ask for 1 CPU and (\d+) GB for each .*--cpus-per-task=1 --mem=\1G", rest.splitlines()[-1])
    Path("job.py").write_text(re.split(r"\n\n(?:The model|Ask for)", rest)[0])
    assert runpy.run_path("job.py", run_name="__main__")["x"].layout == torch.strided


def test_a_step_that_raises_fails_its_case_with_the_users_traceback(bench):
    names = ["broken", "returns_nothing", "without_keywords", "absent"]
    Path("unguarded.py").write_text("import argparse\nargparse.ArgumentParser().error('no arguments')")
    models = ",".join([*(f"script.{name}" for name in names), "unguarded.make_step", "vae"])
    outcome = bench(*FILES, "loader=direct", f"workload.model={models}", "-m")
    assert outcome.statuses == ["failed"] * 5 + ["ok"]
    broken, *others = (result["reason"] for result in outcome.results[:5])
    assert re.findall(r'File "(.*)", line', broken) == [str(Path("script.py").absolute())]
    assert all(words in broken and words in outcome.out for words in ("RuntimeError", "# The line to blame."))
    cures = ["should return a function", "n_genes, n_classes, device", "no attribute 'absent'", "__main__"]
    assert [cure in reason for cure, reason in zip(cures, others, strict=True)] == [True] * 4


@pytest.mark.parametrize(
    ("setting", "words"),
    [
        ("workload.model=absent.make_step", "there is no absent.py here"),
        ("workload.model=script.py:make_step", "write module.name"),
        ("workload.model=script.py", "write module.name"),
        ("workload.model=vea", "Built in: mlp, vae"),
        ("workload.model.hidden=8", "has arguments and no function"),
        ("workload.model={_target_:vae,optimizer:{_target_:torch.optim.SGD}}", "Give plain values"),
    ],
)
def test_a_model_that_cannot_be_found_is_refused_before_anything_runs(bench, setting, words):
    assert bench(*FILES, setting).refused(words)


def test_the_script_is_found_when_hydra_changes_the_folder(bench):
    bench(*FILES, "loader=direct", "workload.model=script.make_step", "hydra.job.chdir=true").all_ok(1)


@pytest.mark.parametrize("make", [models.mlp, models.vae])
def test_the_built_in_models_learn(make, monkeypatch):
    losses, backward = [], torch.Tensor.backward
    monkeypatch.setattr(torch.Tensor, "backward", lambda loss: losses.append(loss.item()) or backward(loss))
    torch.manual_seed(0)
    x = torch.from_numpy(counts(64, 20) * np.arange(20, dtype=np.float32))
    x[0] = 0
    step = make(n_genes=20, n_classes=2, device=torch.device("cpu"))
    for batch in [Batch(x, None, (x[:, 5] > 0).long())] * 50 + [Batch(x[:1].to_sparse_csr(), None)]:
        step(batch)
    assert np.isfinite(losses).all()
    assert losses[49] < losses[0] - 0.1


def cells(bench, *settings):
    return bench("--config-dir", "mine", *FILES, "loader=cells", *settings, "-m")


def test_a_dataset_is_a_case_and_is_audited(bench):
    for result in cells(bench, "loader.dataset=script.Cells,script.as_dicts", "loader.num_workers=0,2").all_ok(4):
        assert min(result["audit"].values()) > 0


def test_a_dataset_that_changes_values_says_so_and_the_result_does_too(bench):
    settings = ["loader.dataset=script.Cells", "loader.dataset.log=true", "loader.changes_values=false,true"]
    outcome = cells(bench, *settings)
    silent, declared = outcome.results
    assert (outcome.statuses, "`changes_values`" in silent["reason"]) == (["invalid", "ok"], True)
    assert (declared["conditions"]["changes_values"], declared["audit"]["rows_checked_for_values"]) == (True, 0)
    assert declared["audit"]["epochs_checked_for_gaps"]
    assert "its rows were audited and its values were not" in outcome.out


def test_a_dataset_may_cut_the_genes_itself_but_only_to_the_jobs(bench):
    own = ["loader.dataset=script.Cells", "loader.dataset.genes=null,[g3,g1],[g1,g3],[g1]"]
    outcome = cells(bench, *own, "genes=[g3,g1]", "where.kind=[a,b]")
    assert outcome.statuses == ["ok", "ok", "invalid", "invalid"]
    methods = [result["conditions"]["job_methods"]["genes"] for result in outcome.results[:2]]
    assert methods == ["after reading", "the Dataset"]


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        (["loader.dataset=script.label_first"], "The Dataset must give a cell's counts first"),
        (["loader.dataset=script.Broken", "loader.num_workers=1"], "The Dataset raised ZeroDivisionError"),
        (["loader.dataset=script.Stream"], "has no numbered items"),
        (["loader.dataset=script.Cells", "loader.dataset.skip=1"], "has 126 items, and the files have 128 rows"),
        (["loader.dataset=script.Cells", "loader.dataset.path=absent.h5ad"], "script.Cells raised FileNotFoundError"),
    ],
)
def test_a_dataset_that_cannot_be_a_case_says_why(bench, settings, words):
    [result] = cells(bench, *settings).results
    assert (result["status"], words in result["reason"].splitlines()[0]) == ("failed", True), result["reason"]
