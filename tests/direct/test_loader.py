"""DirectLoader as a training script meets it."""

import json
import pickle
import re
import runpy
import subprocess
import sys
import threading
import tracemalloc
from itertools import islice
from pathlib import Path

import anndata
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
import torch

from bench import Batch
from bench.direct import DirectLoader
from bench.direct.fill import threads as fill_threads
from support import QUICK, ROOT, counts, write

X = counts(600, 30)
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.fixture
def files():
    names = [["b", "a", None] * 100, ["c", "a"] * 150]
    halves = zip(np.split(X, 2), names, strict=True)
    return [write(f"{i}.h5ad", sp.csr_matrix(x), kind=pd.Categorical(own)) for i, (x, own) in enumerate(halves)]


def rows_of(batches):
    return [batch.rows.tolist() for batch in batches]


def test_batches_are_csr_with_labels_over_all_files(files):
    direct = DirectLoader(files, 600, shuffle=False, label="kind")
    [batch] = direct
    assert (batch.x.layout, batch.labels.dtype, direct.categories) == (torch.sparse_csr, torch.int64, ("a", "b", "c"))
    assert batch.labels.tolist() == [1, 0, -1] * 100 + [2, 0] * 150
    [other] = DirectLoader(files[1], 600, shuffle=False, label="kind", categories=direct.categories)
    assert other.labels.tolist() == [2, 0] * 150
    assert np.array_equal(next(iter(DirectLoader(files, 600, shuffle=False, dense=True))).x, X)


def test_the_seed_and_the_epoch_alone_decide_the_batches(files, monkeypatch):
    monkeypatch.setattr(fill_threads, "_LEAST_VALUES_IN_TASK", 1)
    make = lambda **own: DirectLoader(files, 32, block_size=8, buffer_size=128, **own)  # noqa: E731
    one, many = make(threads=1), make(threads=7)
    first = list(one)
    assert all(torch.equal(a.x.to_dense(), b.x.to_dense()) for a, b in zip(first, many, strict=True))
    assert rows_of(first) != rows_of(one) == rows_of(many)
    one.set_epoch(0)
    assert rows_of(first) == rows_of(one) != rows_of(make(seed=1))


@pytest.mark.parametrize("taken", [0, 5, 8, 10])
def test_it_resumes_in_mid_epoch_on_any_rank(files, taken):
    make = lambda rank: DirectLoader(files, 32, block_size=8, buffer_size=128, rank=rank, world_size=2)  # noqa: E731
    saver, whole, resumed = make(0), make(1), make(1)
    saver.set_epoch(3)
    whole.set_epoch(3)
    list(islice(saver, taken))
    resumed.load_state_dict(json.loads(json.dumps(saver.state_dict())))
    resumed.set_epoch(3)
    assert rows_of(resumed) == rows_of(whole)[taken:]
    assert rows_of(resumed) == rows_of(whole)
    with pytest.raises(ValueError, match="seed=0, not 1"):
        DirectLoader(files, 32, seed=1).load_state_dict(saver.state_dict())


def test_each_pass_keeps_its_own_epoch_and_position(files):
    direct = DirectLoader(files, 100)
    epochs = [rows_of(islice(direct, len(direct))) for _ in range(3)]  # None of these runs to its end.
    assert epochs[0] != epochs[1] != epochs[2]
    direct.set_epoch(0)
    older = iter(direct)
    direct.set_epoch(2)
    newer = iter(direct)
    assert (rows_of(islice(newer, 2)), rows_of(older)) == (epochs[2][:2], epochs[0])
    assert (direct.state_dict()["epoch"], direct.state_dict()["batches"]) == (2, 2)


def test_ranks_follow_torch_distributed_even_in_a_loader_from_before_it(files, monkeypatch):
    early = DirectLoader(files, 100)
    for name, value in {"is_initialized": True, "get_world_size": 2, "get_rank": 1}.items():
        monkeypatch.setattr(torch.distributed, name, lambda value=value: value)
    monkeypatch.setattr(torch.distributed.distributed_c10d, "_get_default_store", torch.distributed.HashStore)
    expected = rows_of(DirectLoader(files, 100, rank=1, world_size=2))
    assert rows_of(DirectLoader(files, 100)) == rows_of(pickle.loads(pickle.dumps(early))) == rows_of(early) == expected


@pytest.mark.parametrize("view", [lambda x: x, lambda x: x.values()[3:], lambda x: x.col_indices().numpy()[::2]])
def test_a_view_outlives_its_batch_while_other_buffers_are_used_again(files, view):
    direct = DirectLoader(files, 20, buffer_size=20)
    batches = iter(direct)
    held = view(next(batches).x)
    before = torch.as_tensor(held).to_dense().clone()
    places = {batch.x.values().data_ptr() for batch in batches}
    assert torch.equal(torch.as_tensor(held).to_dense(), before)
    assert len(places) < len(direct) / 3


def test_memory_follows_the_buffer_and_not_the_dataset():
    direct = DirectLoader(write("a.h5ad", np.ones((8000, 500), np.float32)), 100, buffer_size=200)
    next(iter(direct))  # Compiles.
    tracemalloc.start()
    total = sum(batch.x.sum() for batch in direct)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert total == 8000 * 500
    assert peak < 5 * 200 * 500 * 4


@pytest.mark.parametrize("direct_io", [False, True])
def test_breaking_out_ends_its_threads(files, direct_io):
    before = set(threading.enumerate())
    for _ in DirectLoader(files, 16, buffer_size=16, direct_io=direct_io):
        started = set(threading.enumerate()) - before
        break
    assert started
    assert not any(thread.is_alive() for thread in started)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", ["uint8", "uint16", "float64", "bool"])
@pytest.mark.parametrize("layout", [sp.csr_matrix, np.asarray])
def test_narrow_values_are_widened_on_the_device(device, dtype, layout):
    path = write("a.h5ad", layout(X.astype(dtype)), kind=np.arange(600) % 2)
    for batch in list(DirectLoader(path, 16, buffer_size=32, device=device, dense=True, label="kind")):
        assert (batch.x.device.type, batch.labels.device.type, batch.x.dtype) == (device, device, torch.float32)
        assert np.array_equal(batch.x.cpu(), X.astype(dtype)[batch.rows])


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("layout", "dense"), [(sp.csr_matrix, True), (sp.csr_matrix, False), (np.asarray, False)])
def test_batches_can_be_bfloat16(device, layout, dense):
    x = X * 1001
    for batch in DirectLoader(write("a.h5ad", layout(x)), 100, device=device, dense=dense, dtype=torch.bfloat16):
        assert (batch.x.dtype, batch.x.is_sparse_csr) == (torch.bfloat16, layout is sp.csr_matrix and not dense)
        assert torch.equal(batch.x.cpu().to_dense(), torch.from_numpy(x[batch.rows]).bfloat16())


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dense", [True, False])
def test_a_training_job_reaches_the_device_whole_and_resumes_there(device, dense):
    kinds, spliced = np.arange(600) % 3, counts(600, 30, seed=1)
    path = write("a.h5ad", sp.csr_matrix(X), layers={"spliced": sp.csr_matrix(spliced)}, kind=kinds, age=X[:, 0])
    job = {"genes": ["g7", "g2"], "extras": ["obs/age", "layers/spliced"], "balance": "kind", "group_by": "kind"}
    first, resumed = (DirectLoader(path, 16, buffer_size=32, device=device, dense=dense, **job) for _ in range(2))
    batches = []
    for batch in first:
        batches.append(batch)  # All are held, while the buffers behind them are used again.
        if len(batches) == 5:
            resumed.load_state_dict(first.state_dict())
    assert rows_of(resumed) == rows_of(batches[5:])
    for batch in batches:
        assert {tensor.device.type for tensor in (batch.x, *batch.extras.values())} == {device}
        assert np.array_equal(batch.x.cpu().to_dense(), X[batch.rows][:, [7, 2]])
        assert np.array_equal(batch.extras["layers/spliced"].cpu().to_dense(), spliced[batch.rows][:, [7, 2]])
        assert np.array_equal(batch.extras["obs/age"].cpu(), X[batch.rows, 0])


@pytest.mark.parametrize(
    "wrong",
    [{"dtype": "bfloat16"}, {"batch_size": 0}, {"block_size": 1.5}, {"threads": 0}, {"rank": 1}, {"world_size": 4}],
)
def test_a_wrong_argument_is_named(files, wrong):
    with pytest.raises(ValueError, match=f"{next(iter(wrong))}="):
        DirectLoader(files, **wrong)


@pytest.mark.slow
def test_importing_it_loads_neither_hydra_nor_mlflow():
    code = "import sys, bench.direct.loader; print({'hydra', 'omegaconf', 'mlflow'} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


@pytest.mark.slow
def test_the_result_says_which_route_ran_and_what_the_defaults_came_to(bench):
    results = bench(*QUICK, "loader=direct", "store.compressor=none,gzip,lzf", "-m").all_ok(3)
    assert [result["conditions"]["route"] for result in results] == ["mmap", "gzip", "general"]
    assert [result["conditions"]["loader_settings"]["block_size"] for result in results] == [1, 9, 9]


def test_the_documented_classifier_learns_as_well_as_with_shuffling_in_memory():
    """Each file holds one type of cell, which is the worst case for a poor shuffle."""
    rng = np.random.default_rng(0)
    rates = rng.gamma(0.5, 1, 100) * rng.lognormal(0, 0.25, (6, 100))
    Path("atlas").mkdir()
    for kind, own in enumerate(rates):
        x = sp.csr_matrix(rng.poisson(own, (2000, 100)).astype(np.float32))
        write(f"atlas/{kind}.h5ad", x, compression="gzip", cell_type=[f"t{kind}"] * 2000)
    truth = np.arange(6000) % 6
    unseen = torch.tensor(rng.poisson(rates[truth]), dtype=torch.float32).log1p()
    example = re.search(r"```python\n(.*?)```", (ROOT / "docs" / "direct.md").read_text(), re.DOTALL)[1]

    def accuracy(script, **names):
        Path("train.py").write_text(script)
        torch.manual_seed(0)
        model = runpy.run_path("train.py", names)["model"].cpu()
        return (model(unseen).argmax(1).numpy() == truth).mean()

    def in_memory():
        x = torch.tensor(np.concatenate([anndata.read_h5ad(f"atlas/{kind}.h5ad").X.toarray() for kind in range(6)]))
        device = "cuda" if torch.cuda.is_available() else "cpu"
        for rows in torch.randperm(12000).split(256):
            yield Batch(x[rows].to(device), rows, (rows // 2000).to(device))

    shuffled = accuracy(example.replace("in loader:", "in in_memory():"), in_memory=in_memory)
    assert shuffled > 0.6  # Chance is a sixth.
    assert accuracy(example) == pytest.approx(shuffled, abs=0.02)
    assert accuracy(example.replace("batch_size=256", "batch_size=256, shuffle=False")) < shuffled - 0.05
