"""The examples of docs/training.md, and what it promises of Lightning."""

import json
import pickle
import re
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import scipy.sparse as sp
import torch

from bench.direct import DirectLoader
from bench.direct.trainers.lightning import Hooks
from support import ROOT, counts, need_module, write
from support.atlas import write_atlas

lightning = need_module("lightning")
pytestmark = pytest.mark.slow

OWN_LOOP, OWN_BATCHES, LIGHTNING, _ = re.findall(
    r"```python\n(.*?)```", (ROOT / "docs" / "training.md").read_text(), re.DOTALL
)
QUIET = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "accelerator": "cpu"}


@pytest.fixture
def atlas():
    return write_atlas()


def run(script):
    Path("train.py").write_text(script)
    return runpy.run_path("train.py")


def test_the_example_of_a_plain_loop(atlas):
    names = run(OWN_LOOP)
    cells = atlas[names["batch"].rows]
    assert names["x"].to_dense().tolist() == cells.X[:, :3].toarray().tolist()
    assert (names["ages"].tolist(), set(cells.obs["tissue"])) == (cells.obs["age"].tolist(), {"blood"})
    assert (names["train"].shape, names["validation"].shape) == ((1000, 3), (250, 3))


def test_the_example_of_own_batches(atlas):
    names = run(OWN_BATCHES)
    assert [atlas.obs["donor"].iloc[batch.rows].nunique() for batch in names["loader"]] == [2] * 100


@pytest.mark.parametrize("more", ["", pytest.param(', device="cuda"', marks=pytest.mark.gpu)])
def test_the_example_of_lightning_learns(atlas, monkeypatch, more):
    # Its logger would import TensorFlow, after which Deep Lake 4.7 aborts the process when it is first used.
    connector = "lightning.pytorch.trainer.connectors.logger_connector.logger_connector"
    monkeypatch.setattr(f"{connector}._TENSORBOARD_AVAILABLE", False)
    names = run(LIGHTNING.replace("dense=True", "dense=True" + more))
    guesses = names["model"].linear(torch.tensor(atlas.X.toarray()).log1p()).argmax(1)
    assert (np.array(names["loader"].categories)[guesses] == atlas.obs["cell_type"]).mean() > 0.95


class Recorder(lightning.LightningModule):
    """Notes the rows of each step."""

    def __init__(self):
        super().__init__()
        self.weight, self.seen = torch.nn.Parameter(torch.ones(1)), {}

    def training_step(self, batch):
        self.seen[self.global_step] = batch.rows.tolist()
        return self.weight * batch.x.to_dense().sum()

    def validation_step(self, batch):
        assert len(batch.rows) == len(batch.x)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0)


@pytest.mark.parametrize(
    ("job", "settings"),
    [
        ({}, {"limit_val_batches": 0}),
        ({}, {"limit_train_batches": 3}),
        ({"balance": "kind", "group_by": "kind"}, {"val_check_interval": 2}),
    ],
)
def test_a_run_that_resumes_at_any_step_or_epochs_end_sees_the_same_batches(job, settings):
    from lightning.pytorch.callbacks import ModelCheckpoint

    write("a.h5ad", sp.csr_matrix(counts(50)), kind=["a"] * 40 + ["b"] * 10)

    def fit(callbacks=(), checkpoint=None):
        model, loaders = Recorder(), DirectLoader("a.h5ad", 10, **job).split(0.8, 0.2)
        options = QUIET | settings | {"callbacks": list(callbacks), "enable_checkpointing": bool(callbacks)}
        lightning.Trainer(max_epochs=3, **options).fit(model, *loaders, ckpt_path=checkpoint)
        return model.seen

    each_step = ModelCheckpoint("steps", every_n_train_steps=1, save_top_k=-1)
    each_epoch = ModelCheckpoint("epochs", save_on_train_epoch_end=True, save_top_k=-1)
    each_validation = ModelCheckpoint("validations", save_on_train_epoch_end=False, save_top_k=-1)
    whole = {}
    for callback in (each_step, each_epoch, each_validation):  # Together, each would skip a step that another saved.
        whole = fit([callback])
    assert len(whole) == len(set(map(tuple, whole.values()))) == 3 * settings.get("limit_train_batches", 4)
    checkpoints = sorted(Path().glob("*/*.ckpt"))
    assert len(checkpoints) >= len(whole) + 3
    for checkpoint in checkpoints:
        step = int(re.search(r"step=(\d+)", checkpoint.name)[1])
        assert fit(checkpoint=checkpoint) == {later: whole[later] for later in range(step, len(whole))}, checkpoint


class PairRecorder(Recorder):
    def training_step(self, batch):
        return super().training_step(batch["short"])


def test_the_shorter_of_two_loaders_is_never_replayed_and_resumes():
    from lightning.pytorch.callbacks import ModelCheckpoint

    write("a.h5ad", sp.csr_matrix(counts(641)))

    def fit(checkpoint=None):
        model, callback = PairRecorder(), ModelCheckpoint("steps", "{step}", every_n_train_steps=1, save_top_k=-1)
        loaders = {name: DirectLoader("a.h5ad", 50, rows=range(n)) for name, n in {"long": 641, "short": 150}.items()}
        lightning.Trainer(max_epochs=3, callbacks=[callback], **QUIET).fit(model, loaders, ckpt_path=checkpoint)
        return model.seen

    whole = fit()
    assert len(set(map(tuple, whole.values()))) == 39
    for step in (13, 17, 19):
        assert fit(f"steps/step={step}.ckpt") == {later: whole[later] for later in range(step, 39)}


TWO_RANKS = """
import json, pathlib, sys
import lightning, torch
from lightning.pytorch.callbacks import ModelCheckpoint
from bench.direct import DirectLoader

class Recorder(lightning.LightningModule):
    def __init__(self, name):
        super().__init__()
        self.weight, self.name, self.seen = torch.nn.Parameter(torch.ones(1)), name, []
    def training_step(self, batch):
        self.seen.append(batch.rows.tolist())
        return self.weight * batch.x.to_dense().sum()
    def on_train_end(self):
        pathlib.Path(f"{self.name}-{self.global_rank}.json").write_text(json.dumps(self.seen))
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0)

for name, checkpoint in ("whole", None), ("resumed", "whole/epoch=0-step=2.ckpt"):
    callback = ModelCheckpoint(name, every_n_train_steps=1, save_top_k=-1)
    trainer = lightning.Trainer(accelerator="cpu", devices=2, strategy="ddp_fork", max_epochs=2, callbacks=[callback])
    trainer.fit(Recorder(name), DirectLoader("a.h5ad", 10, where={"kind": "a"}), ckpt_path=checkpoint)
"""


def test_the_ranks_of_a_trainer_share_each_epoch_and_resume(monkeypatch):
    write("a.h5ad", sp.csr_matrix(counts(80)), kind=["a"] * 55 + ["b"] * 25)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    done = subprocess.run([sys.executable, "-c", TWO_RANKS], capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    whole, resumed = (
        [json.loads(Path(f"{name}-{rank}.json").read_text()) for rank in (0, 1)] for name in ("whole", "resumed")
    )
    for epoch in (slice(3), slice(3, 6)):
        assert sorted(row for batches in whole for batch in batches[epoch] for row in batch) == list(range(55))
    assert resumed == [batches[2:] for batches in whole]


@pytest.mark.parametrize("package", ["lightning.pytorch", "pytorch_lightning"])
def test_each_of_lightnings_packages_finds_a_callback_that_can_be_sent_to_a_rank(package):
    module = need_module(package)
    callbacks = module.Trainer(enable_checkpointing=False, **QUIET).callbacks
    [ours] = [callback for callback in callbacks if isinstance(callback, Hooks)]
    assert isinstance(pickle.loads(pickle.dumps(ours)), module.Callback)
