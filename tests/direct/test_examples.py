"""Each file of examples/ runs from the files to a saved model or its predictions."""

import json
import os
import runpy
import subprocess
import sys
from pathlib import Path

import anndata
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
import torch

from support import ROOT, need_module, on_two_ranks, write
from support.atlas import write_atlas

pytestmark = pytest.mark.slow


@pytest.fixture
def run(monkeypatch):
    def run(name, *arguments, **constants):
        script = (ROOT / "examples" / name).read_text()
        for old, new in constants.values():
            assert old in script
            script = script.replace(old, new)
        Path(name).write_text(script)
        monkeypatch.setattr(sys, "argv", [name, *arguments])
        torch.manual_seed(0)
        return runpy.run_path(name, run_name="__main__")

    return run


def test_scanvi_chooses_cells_and_genes_and_labels_a_file_from_a_new_site_that_lacks_two_genes(run):
    scvi, sc = need_module("scvi"), need_module("scanpy")
    scvi.settings.seed = 0
    atlas, new = write_atlas(), anndata.read_h5ad("atlas/9.h5ad")
    Path("atlas/9.h5ad").unlink()
    write("new.h5ad", new.X[:, :1:-1], list(new.var_names[:1:-1]), site="elsewhere")
    run("scanvi.py", "atlas/*.h5ad", "new.h5ad", epochs=("EPOCHS = 20", "EPOCHS = 6"), least=("200, 2000", "30, 50"))
    assert (pd.read_csv("labels.csv")["cell_type"].to_numpy() == new.obs["cell_type"]).mean() > 0.9
    known = atlas[:2250][atlas.X[:2250].getnnz(axis=1) >= 30].copy()
    sc.pp.highly_variable_genes(known, flavor="seurat_v3", n_top_genes=50, batch_key="site", subset=True)
    saved = anndata.read_h5ad("latents.h5ad")
    assert 1000 < len(saved) < 2250
    assert [f"{cell}-{file[0]}" for cell, file in saved.obs["file"].items()] == list(known.obs_names)
    latents = scvi.model.SCVI.load("scvi", known).get_latent_representation()
    np.testing.assert_allclose(saved.obsm["X_scVI"], latents, atol=1e-4)
    assert (scvi.model.SCANVI.load("scanvi", known).predict() == known.obs["cell_type"]).mean() > 0.9


@pytest.mark.parametrize("has_medians", [False, True])
def test_rank_tokens_are_those_of_numpy_with_sources_in_their_shares_and_the_transformer_learns(run, has_medians):
    x = write_atlas().X.toarray()
    shares = np.c_[x[:, 3:42], np.zeros(len(x))] / x.sum(axis=1, keepdims=True)
    medians = np.ma.median(np.ma.masked_equal(shares, 0), axis=0).filled(1)
    vocabulary = pd.DataFrame({"gene": [*(f"g{index}" for index in range(39)), "absent"]})
    if has_medians:
        medians = vocabulary["median"] = np.linspace(1, 9, 40)
    vocabulary.to_csv("vocabulary.csv", index=False)
    names = run("rank_tokens.py", "atlas", "vocabulary.csv")
    saved = torch.load("transformer.pt")["medians"].numpy()
    np.testing.assert_allclose(saved, medians, rtol=1e-4)
    for row, tokens in zip(names["batch"].rows, names["tokens"].tolist(), strict=True):
        ranked = (shares[row] / saved)[[token - 1 for token in tokens if token]]
        np.testing.assert_allclose(
            ranked, np.sort(shares[row] / saved)[::-1][:32][: shares[row].astype(bool).sum()], 1e-5
        )
        assert len(set(tokens) - {0}) == len(ranked)
    drawn = names["loader"].obs["tissue"].iloc[np.concatenate([batch.rows for batch in names["loader"]])]
    assert (drawn == "blood").mean() == pytest.approx(0.75, abs=0.05)
    assert np.mean(names["losses"][-5:]) < np.log(40)  # That of guessing.


def test_matched_controls_cancel_what_lines_and_plates_do(run, capsys):
    rng = np.random.default_rng(0)
    Path("screen").mkdir()
    for plate, drugs in enumerate([["DMSO", "up"], ["DMSO", "inert", None], ["orphan"]]):
        lines, drug = rng.integers(2, size=1500), rng.choice(drugs, 1500)
        rates = 50 * rng.lognormal(0, 1, (2, 30))[lines]
        rates[drug == "up", 0] *= 3
        obs = {"cell_line": lines, "plate": f"p{plate}", "drug": pd.Categorical(drug)}
        x = sp.csr_matrix(rng.poisson(rates), dtype=np.float32)[:, : 30 - plate]
        write(f"screen/{plate}.h5ad", x.log1p(), layers={"counts": x}, compression="gzip", **obs)
    layer = "LAYER = None", "LAYER = 'counts'"
    with pytest.raises(SystemExit, match="look like logarithms"):
        run("perturbation.py", "screen")
    with pytest.raises(SystemExit, match=r"No cell has drug=dmso\. Set CONTROL to one of .*DMSO"):
        run("perturbation.py", "screen", layer=layer, control=('"DMSO"', '"dmso"'))
    names = run("perturbation.py", "screen", layer=layer)
    assert "'p2') has no controls" in capsys.readouterr().out
    obs = names["loader"].obs
    for rows in names["paired_batches"](obs)(0):
        perturbed, controls = (obs.iloc[half] for half in np.split(rows, 2))
        assert len(obs.iloc[rows].groupby(["cell_line", "plate"])) == perturbed["drug"].nunique() == 1
        assert set(controls["drug"]) == {"DMSO"}
    effects = pd.read_csv("effects.csv", index_col=0)
    assert sorted(effects.index) == ["inert", "up"]
    assert effects.loc["up", "g0"] - effects.loc["up"].median() == pytest.approx(np.log(3), abs=0.05)
    assert effects.loc["inert"].abs().max() < 0.05


# The script's own steps, but the process ends without a word before the one that STOP_AT names.
STOPPING = """
import itertools, os, runpy, sys, torch
steps, loss = itertools.count(1), torch.nn.functional.cross_entropy
def stopping(*arguments, **options):
    torch.distributed.barrier()
    if next(steps) == int(os.environ["STOP_AT"]):
        os._exit(9)
    return loss(*arguments, **options)
torch.nn.functional.cross_entropy = stopping
sys.argv.pop(0)
runpy.run_path(sys.argv[0], run_name="__main__")
"""


@pytest.mark.parametrize("name", ["ranks_torchrun.py", "ranks_accelerate.py"])
def test_two_ranks_that_are_stopped_and_resumed_end_with_the_same_model(name):
    if "accelerate" in name:
        need_module("accelerate")
    atlas = write_atlas()
    Path("stopping.py").write_text(STOPPING)

    def launch(folder, stop_at):
        Path(folder).mkdir(exist_ok=True)
        command = [sys.executable, *on_two_ranks(), "../stopping.py", ROOT / "examples" / name, "../atlas"]
        settings = {"STOP_AT": str(stop_at), "GLOO_SOCKET_IFNAME": "lo", "ACCELERATE_USE_CPU": "true"}
        environment = os.environ | settings | {"CUDA_VISIBLE_DEVICES": ""}
        return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, timeout=600)

    assert launch("resumed", 17).returncode != 0  # An epoch has 10 steps, so the checkpoint is from step 14.
    for folder, stop_at in (("resumed", 17), ("whole", 0)):  # If it began anew, it would stop again.
        done = launch(folder, stop_at)
        assert done.returncode == 0, done.stderr
    resumed, whole = (torch.load(f"{folder}/classifier.pt") for folder in ("resumed", "whole"))
    torch.testing.assert_close(resumed["model"], whole["model"], rtol=0, atol=0)
    logits = torch.tensor(atlas.X.toarray()).log1p() @ whole["model"]["weight"].T + whole["model"]["bias"]
    assert (np.array(whole["labels"])[logits.argmax(1)] == atlas.obs["cell_type"]).mean() > 0.9


def test_a_trainer_that_was_stopped_on_two_ranks_ends_on_one():
    need_module("transformers")
    write_atlas()
    Path("stopping.py").write_text(STOPPING.replace("torch.distributed.barrier()", "pass"))
    settings = {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": "", "HF_HUB_OFFLINE": "1", "STOP_AT": "11"}

    def launch(*launcher):
        command = [sys.executable, *launcher, ROOT / "examples/transformers_trainer.py", "atlas"]
        return subprocess.run(command, env=os.environ | settings, capture_output=True, text=True, timeout=600)

    stopped = launch(*on_two_ranks(), "stopping.py")
    assert Path("checkpoints/checkpoint-8/trainer_state.json").exists(), stopped.stderr
    assert not Path("classifier").exists()
    done = launch()
    assert done.returncode == 0, done.stderr
    # Eight steps of two ranks leave 1,226 of the 2,250 cells, which are 20 batches. Each later epoch has 36.
    assert Path(f"checkpoints/checkpoint-{8 + 20 + 2 * 36}").exists()
    metrics = json.loads(Path("checkpoints/eval_results.json").read_text())
    assert (metrics["eval_cells"], metrics["eval_accuracy"] > 0.85) == (250, True)
    assert need_module("transformers").AutoConfig.from_pretrained("classifier").num_labels == 4
