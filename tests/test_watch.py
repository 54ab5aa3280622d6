"""`bench.watch`, on a clock that moves only when a test says so, and under the trainers that people use."""

import copy
import itertools
import json
import pickle
import subprocess
import sys
import tracemalloc
import weakref
from collections import namedtuple
from collections.abc import Sized
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import scipy.sparse as sp
import torch
from torch.utils.data import DataLoader, TensorDataset

import bench
from bench.delivery.device import device_named
from bench.direct import DirectLoader
from late_cuda import late_cuda
from support import counts, need_module, until, write

X = torch.ones(8, 3)
QUIET = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "accelerator": "cpu"}


def slow(clock, seconds, n_batches=100):
    for _ in range(n_batches):
        clock.sleep(seconds)
        yield X


def through(loader, step=lambda: None):
    for _ in loader:
        step()
    return loader.summary()


@pytest.mark.parametrize("step_seconds", [0.25, 3])
def test_the_figures_and_the_line(clock, capsys, step_seconds):
    found = through(bench.watch(slow(clock, 1)), lambda: clock.sleep(step_seconds))
    period = 1 + step_seconds
    expected = {"samples_per_sec": 8 / period, "wait_share": 1 / period, "most_speedup": period / step_seconds}
    assert found == pytest.approx(expected | {"samples": 800, "seconds": 100 * period})
    printed = capsys.readouterr()
    [line] = printed.err.splitlines()
    assert all(
        part in line for part in ("Epoch 1: ", f"{1 / period:.0%} of the time", f"{period / step_seconds:.2f} times")
    )
    assert printed.out == ""


@pytest.mark.parametrize("load_seconds", [0, 1])
def test_the_command_that_it_prints_runs(bench, clock, capfd, load_seconds):
    from bench import watch

    through(watch(slow(clock, load_seconds)), lambda: clock.sleep(1))
    clock.stop()
    command = capfd.readouterr().err.partition(": bench ")[2].split()
    assert (command[0] == "tune") == (load_seconds == 0)
    script = next(word for word in command if word.startswith("workload.model=")).split("=")[1].split(".")[0]
    Path(f"{script}.py").touch()
    write("YOUR_FILES.h5ad", counts())
    assert bench(*(word.replace("FILES", "FILES.h5ad") for word in command), "dry_run=true").status == 0


@pytest.mark.parametrize("gpu", [0, 1])
@pytest.mark.parametrize(("step_seconds", "wait_share"), [(0.25, 0.75), (3, 1 / 301)])
def test_time_in_which_the_gpu_has_work_queued_is_not_waiting(clock, gpu, step_seconds, wait_share):
    """The host spends all of its time in the loader here, since a step only queues work."""
    with late_cuda(gpu=gpu) as cuda:
        X.to(f"cuda:{gpu}")
        idle, asked_for = device_named(f"cuda:{gpu}").idle_step(step_seconds), []
        cuda.stalls = cuda.event_waits = 0

        def step():
            assert cuda.stalls == cuda.event_waits == 0
            idle()

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(torch.cuda, "current_stream", lambda gpu: asked_for.append(gpu) or cuda.default)
            found = through(bench.watch(slow(clock, 1)), step)
    assert found["wait_share"] == pytest.approx(wait_share, abs=0.001)
    assert found["samples_per_sec"] == pytest.approx(8 / max(1, step_seconds), rel=0.01)
    assert (asked_for, cuda.stalls, cuda.event_waits) == ([gpu], 0, 1)


def test_events_are_used_again(clock):
    with late_cuda() as cuda:
        X.to("cuda")
        live = [cuda.live_events for _ in bench.watch(slow(clock, 1, n_batches=1000))]
    assert 0 < max(live) < 10


def test_its_memory_does_not_grow_and_it_holds_no_batch():
    tracemalloc.start()
    through(bench.watch(itertools.repeat(X, 50_000)))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 50_000

    made = []

    def make(_):
        assert not any(earlier() is not None for earlier in made)
        made.append(weakref.ref(batch := np.ones(2)))
        return batch

    batches = iter(bench.watch(map(make, range(3))))
    assert [len(next(batches)) for _ in range(3)] == [2, 2, 2]


@pytest.mark.parametrize(
    ("batch", "samples"),
    [
        (sp.csr_matrix((8, 3)), 8),
        (X.to_sparse_csr(), 8),
        ([X, torch.ones(8)], 8),
        ({"name": "a", "weight": torch.tensor(1), "inputs": {"x": X}}, 8),
        (namedtuple("Pair", "x y")(X.numpy(), None), 8),
        (bench.Batch(X, None), 8),
        (["one text", "another"], 2),
        ([{"x": X}] * 100, 100),
        (SimpleNamespace(name="a", x=X), 8),
        (object(), 1),
    ],
    ids=lambda value: type(value).__name__,
)
def test_any_type_of_batch_is_passed_on_and_counted(batch, samples):
    loader = bench.watch([batch, batch])
    assert all(given is batch for given in loader)
    assert loader.summary()["samples"] == 2 * samples
    assert through(bench.watch([batch], count=lambda _: 5))["samples"] == 5


@pytest.mark.parametrize("batch_size", [4, 64])
@pytest.mark.parametrize("collate_fn", [None, list])
def test_a_list_of_samples_is_not_taken_for_a_list_of_fields(batch_size, collate_fn):
    loader = DataLoader([(np.zeros(200), 1)] * 130, batch_size, collate_fn=collate_fn)
    assert through(bench.watch(loader))["samples"] == 130


def test_an_endless_iterator_can_be_stepped_through(clock):
    batches = bench.watch(itertools.cycle([X]))
    for _ in range(5):
        assert next(batches) is X
        clock.sleep(1)
    assert batches.summary()["samples_per_sec"] == pytest.approx(8)


def test_a_pass_that_is_left_counts_and_a_look_at_one_batch_does_not(clock, capsys):
    loader = bench.watch([X] * 10)
    with pytest.raises(ValueError, match="No batch has been timed"):
        loader.summary()
    for number, _ in enumerate(loader):
        clock.sleep(1)
        if number == 3:
            break
    clock.sleep(100)
    next(iter(loader))
    assert (loader.summary()["samples"], loader.summary()["seconds"]) == (24, pytest.approx(3))
    assert through(loader)["samples"] == 80
    assert [line[:8] for line in capsys.readouterr().err.splitlines()] == ["Epoch 1:", "Epoch 2:"]


def test_a_loaders_error_reaches_the_script():
    with pytest.raises(ZeroDivisionError):
        list(bench.watch(1 / number for number in (1, 0)))


def test_length_and_attributes_are_the_loaders():
    direct = DirectLoader(write("a.h5ad", counts()), 8)
    loader = bench.watch(direct)
    loader.transform = len_of_rows
    loader.set_epoch(3)
    assert (len(loader), loader.shape, direct.state_dict()["epoch"], list(loader)) == (5, (40, 6), 3, [8] * 5)
    assert not isinstance(bench.watch(iter([X])), Sized)
    assert list(pickle.loads(pickle.dumps(loader))) == [8] * 5


def len_of_rows(batch):
    return len(batch.rows)


@pytest.mark.parametrize("workers", [0, 1])
def test_a_data_loader_stays_one_and_gives_the_same_batches(workers):
    plain = DataLoader(range(50), batch_size=8, shuffle=True, num_workers=workers)
    loader = bench.watch(plain)
    assert isinstance(loader, DataLoader)
    epochs = []
    for each in (plain, loader, copy.copy(loader), pickle.loads(pickle.dumps(loader))):
        torch.manual_seed(0)
        epochs.append([batch.tolist() for batch in each])
    assert epochs == [epochs[0]] * 4
    assert (len(loader), loader.summary()["samples"], type(plain)) == (7, 50, DataLoader)


def test_it_imports_nothing_heavy():
    code = "import sys, bench; list(bench.watch([[1]])); print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert "bench.watch" in loaded
    assert not loaded & {"hydra", "omegaconf", "mlflow", "torch", "numpy", "pandas", "rich"}


LIGHTNING = """
import json, os, pathlib, bench, lightning, torch

class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight, self.seen = torch.nn.Parameter(torch.ones(1)), []
    def training_step(self, batch):
        self.seen += batch.tolist()
        return self.weight.sum()
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())

if __name__ == "__main__":
    model, loader = Model(), bench.watch(torch.utils.data.DataLoader(range(40), batch_size=4, shuffle=True))
    trainer = lightning.Trainer(max_epochs=2, devices=2, strategy="ddp", enable_checkpointing=False, **{QUIET})
    trainer.fit(model, loader)
    pathlib.Path(f"rank{{trainer.global_rank}}").write_text(json.dumps([model.seen, loader.summary()]))
    os._exit(0)  # Lightning 2.6 leaves gloo's threads running, and they sometimes abort Python as it ends.
"""


@pytest.mark.slow
def test_lightning_still_shares_out_the_rows_and_each_rank_is_watched(monkeypatch):
    need_module("lightning")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    Path("train.py").write_text(LIGHTNING.format(QUIET=QUIET))
    done = subprocess.run([sys.executable, "train.py"], capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    (first, summary), (second, _) = (json.loads(until(Path(f"rank{rank}").read_text)) for rank in (0, 1))
    assert sorted(first[:20] + second[:20]) == sorted(first[20:] + second[20:]) == list(range(40))
    assert summary["samples"] == 16  # Lightning leaves the loop with its last batch.
    assert all(f"Epoch {epoch}, rank {rank}:" in done.stderr for epoch in (1, 2) for rank in (0, 1))
    assert "workload.model=train.make_step" in done.stderr


@pytest.mark.slow
def test_lightning_still_saves_a_loaders_position():
    lightning = need_module("lightning")

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.ones(1))

        def training_step(self, batch):
            return self.weight.sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())

    trainer = lightning.Trainer(max_steps=3, enable_checkpointing=False, **QUIET)
    trainer.fit(Model(), bench.watch(DirectLoader(write("a.h5ad", counts()), 8)))
    trainer.save_checkpoint("saved")
    [state] = torch.load("saved")["loops"]["fit_loop"]["state_dict"]["combined_loader"]
    assert state["batches"] == 3


@pytest.mark.slow
def test_accelerate_keeps_its_own_loaders_behaviour():
    accelerator = need_module("accelerate").Accelerator(cpu=True, gradient_accumulation_steps=2)
    plain = DataLoader(TensorDataset(torch.ones(40, 2)), batch_size=8)
    loader, synchronised = bench.watch(accelerator.prepare(plain)), []
    for _ in loader:
        with accelerator.accumulate():
            synchronised.append(accelerator.sync_gradients)
    assert synchronised == [False, True, False, True, True]  # It knows that the last batch is the last.
    assert (loader.summary()["samples"], loader.total_batch_size) == (40, 8)
    assert len(list(accelerator.skip_first_batches(loader, 2))) == 3

    with pytest.warns(UserWarning, match=r"bench.watch\(accelerator.prepare\(loader\)\)"):
        assert type(accelerator.prepare(bench.watch(plain))) is type(accelerator.prepare(plain))
