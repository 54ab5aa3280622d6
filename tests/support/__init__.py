"""What several test modules share. It needs only the library, whose tests also run without the harness."""

import importlib.util
import json
import os
import socket
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import anndata
import numpy as np
import pandas as pd
import psutil
import pytest

from bench.cells.groups import has_zarr
from network import ISOLATED

ROOT = Path(__file__).parents[2]
CONF = str(ROOT / "tests" / "conf")
EVERY_LOADER = sorted(file.stem for file in (ROOT / "conf" / "loader").glob("*.yaml"))
HAS_DEEPLAKE = ISOLATED and importlib.util.find_spec("deeplake") is not None
RECORDED = "+hydra.callbacks.recorder={_target_:recorder.Recorder,file:events}"  # See tests/conf/recorder.py.
SEEDS = int(os.environ.get("BENCH_TEST_SEEDS", 2))  # The property tests try more with a higher number.
QUICK = ["dataset=tiny", "repeats=1", "n_samples=-1", "workload.warmup_seconds=0"]


@dataclass
class Outcome:
    status: int
    out: str
    err: str
    results: list[dict]

    @property
    def statuses(self):
        return [result["status"] for result in self.results]

    def all_ok(self, count):
        assert self.statuses == ["ok"] * count, self.out + self.err
        assert self.status == 0
        return self.results

    def refused(self, *words):
        """Exit status 2, no result, and a message of at most two lines with these words in it."""
        message = self.err[self.err.find("Error: ") :]
        assert (self.status, self.results) == (2, []), self.out + self.err
        assert len(message.splitlines()) <= 2, message
        assert all(word in message for word in words), message
        return True


def own_warnings(result):
    """Without the one that other tests cause, by running beside this one."""
    return [warning for warning in result["warnings"] if not warning.startswith("Something else")]


def results_in(folder):
    files = sorted(Path(folder).rglob("result.json"), key=lambda file: (file.parent.parent, file.parent.name.zfill(4)))
    return [json.loads(file.read_text()) for file in files if not {"mlruns", "mlartifacts"} & {*file.parts}]


def runs_of(campaign, uri=None):
    import mlflow

    client = mlflow.MlflowClient(uri)
    experiments = [experiment.experiment_id for experiment in client.search_experiments()]
    return client.search_runs(experiments, f"tags.campaign = '{campaign}'")


def need(present, what):
    """Skip for want of a program, but never in CI."""
    if not present:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {what}")


def need_module(name):
    """Import it, or skip the test module that asks, but never in CI."""
    return importlib.import_module(name) if os.environ.get("CI") else pytest.importorskip(name)


def need_zarr():
    need(has_zarr(), "zarr 3")


def need_disk():
    """Skip unless the current folder is on a disk, whose pages can be evicted."""
    if sys.platform != "linux" or subprocess.check_output(["stat", "-fc%T", "."], text=True).strip() == "tmpfs":
        pytest.skip("needs a temporary folder on a disk")


def need_isolation():
    need(ISOLATED, "root, for a network namespace")


def need_deeplake():
    need(HAS_DEEPLAKE, "the extra `deeplake`, and root for a network namespace")


def until(condition, seconds=300):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.05)
    return value


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def on_two_ranks():
    """What comes between `python` and a script, to run it as torchrun does."""
    address = ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    return ["-m", "torch.distributed.run", "--nproc-per-node=2", *address]


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def write(path, x, genes=None, layers=None, compression=None, **obs):
    """An AnnData file, as anndata itself writes it, with the columns of obs left as they are given."""
    adata = anndata.AnnData(x, obs=pd.DataFrame(obs, index=[f"c{i}" for i in range(x.shape[0])]), layers=layers)
    adata.var_names = genes or [f"g{i}" for i in range(x.shape[1])]
    return save(adata, path, compression)


def save(adata, path="a.h5ad", compression=None):
    Path(path).parent.mkdir(exist_ok=True)
    adata.strings_to_categoricals = lambda *frame: None  # anndata 0.10 has no argument for that.
    if str(path).endswith(".zarr"):
        need_zarr()
        adata.write_zarr(path)
    else:
        adata.write_h5ad(path, compression=compression)
    return path


def counts(n_obs=40, n_vars=6, seed=0):
    return np.random.default_rng(seed).poisson(0.8, (n_obs, n_vars)).astype(np.float32)


def dense(x):
    return x.toarray() if hasattr(x, "toarray") else np.asarray(x)
