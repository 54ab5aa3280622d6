"""The loader is a guest in someone's training process."""

import importlib.util
import json
import pickle
import subprocess
import sys
from pathlib import Path

import fsspec.config
import pytest
import scipy.sparse as sp

import bench
from bench.cells import groups
from bench.cells.errors import with_package
from bench.cells.remote import locate
from bench.direct import DirectLoader, InputError
from support import counts, need_module, write

TRAINING = """
import copy, json, sys, fsspec.config, torch, zarr
before = copy.deepcopy((zarr.config.config, fsspec.config.conf))

from bench.direct import DirectLoader
from bench.cells.remote import locate

loader = DirectLoader("a.h5ad", 8, label="kind")
model = torch.nn.Linear(loader.shape[1], len(loader.categories))
for batch in loader:
    torch.nn.functional.cross_entropy(model(batch.x.to_dense()), batch.labels).backward()
list(DirectLoader("a.zarr"))
if "s3" in sys.argv:
    locate("s3://bucket/a.h5ad")  # This makes no request.
assert (zarr.config.config, fsspec.config.conf) == before
print(json.dumps({name: hasattr(module, "__path__") for name, module in sys.modules.copy().items()}))
"""


@pytest.mark.slow
def test_training_loads_nothing_of_the_harness_and_changes_no_config():
    write("a.h5ad", sp.csr_matrix(counts()), compression="gzip", kind=["a", "b"] * 20)
    write("a.zarr", sp.csr_matrix(counts()))
    command = [sys.executable, "-c", TRAINING, *(["s3"] if importlib.util.find_spec("s3fs") else [])]
    is_package = json.loads(subprocess.check_output(command))
    ours = {name for name in is_package if name.startswith("bench.") and name.count(".") == 1}
    assert {name for name in ours if is_package[name]} == {"bench.cells", "bench.delivery", "bench.direct"}
    assert {name for name in ours if not is_package[name]} == {"bench.allocation", "bench.watch"}
    assert not is_package.keys() & {"hydra", "omegaconf", "mlflow", "plotly", "optuna"}


WITHOUT_ZARR = """
import sys
from bench.direct import DirectLoader

assert len(list(DirectLoader("a.h5ad", 8))) == 5
assert not [name for name in sys.modules if name.startswith("bench.") and "zarr" in name]
"""


@pytest.mark.slow
def test_an_h5ad_needs_none_of_the_code_for_zarr():
    write("a.h5ad", sp.csr_matrix(counts()), compression="gzip")
    subprocess.run([sys.executable, "-c", WITHOUT_ZARR], check=True)


def test_with_an_old_zarr_such_a_file_gets_the_cure(monkeypatch):
    if groups.has_zarr():
        monkeypatch.setattr(groups, "has_zarr", lambda: False)
    Path("a.zarr").mkdir()
    Path("a.zarr/.zgroup").write_text('{"zarr_format": 2}')
    with pytest.raises(InputError, match=r"needs zarr 3.*pip install --upgrade zarr"):
        DirectLoader("a.zarr")


def test_advice_to_run_a_command_says_if_that_is_not_installed():
    assert ("needs the whole package" in with_package("bench tune")) == (importlib.util.find_spec("bench.cli") is None)


def test_a_pickled_path_holds_no_credentials(monkeypatch):
    need_module("s3fs")
    monkeypatch.setitem(fsspec.config.conf, "s3", {"key": "me", "secret": "hunter2"})
    path = locate("s3://bucket/a.h5ad")
    assert (path.fs.secret, b"hunter2" in pickle.dumps(path)) == ("hunter2", False)


@pytest.mark.parametrize(
    "mistake",
    [
        lambda: DirectLoader("absent.h5ad"),
        lambda: DirectLoader("a.h5ad", batch_size=0),
        lambda: DirectLoader("a.h5ad", genes=["absent"]),
        lambda: DirectLoader("a.h5ad", rows=[99]),
        lambda: DirectLoader("a.h5ad", batch_size=1, world_size=3, rank=0),
        lambda: DirectLoader("a.h5ad").split(0.5, 0.4),
        lambda: DirectLoader("a.h5ad").load_state_dict({}),
    ],
)
def test_every_mistake_raises_the_one_exported_error(mistake):
    write("a.h5ad", counts())
    with pytest.raises(InputError) as raised:
        mistake()
    assert isinstance(raised.value, ValueError)
    assert InputError is bench.InputError


COLLECTED = """
import gc, threading, time
from bench.direct import DirectLoader
from bench.direct.fill.threads import Threads

gc.disable()
dropped, run = threading.Event(), Threads.run
cycle = [iter(DirectLoader("a.h5ad", 10, buffer_size=10, threads=1, in_memory=False))]
cycle.append(cycle)
next(cycle[0])
Threads.run = lambda *arguments: (dropped.wait(), gc.collect(), run(*arguments))
next(cycle[0])
del cycle
dropped.set()
while threading.active_count() > 1:
    time.sleep(0.01)
"""


@pytest.mark.slow
def test_a_pass_that_is_collected_on_its_own_thread_ends_without_waiting_for_it():
    write("a.h5ad", counts(100))
    done = subprocess.run([sys.executable, "-c", COLLECTED], capture_output=True, text=True, timeout=300)
    assert (done.returncode, done.stderr) == (0, "")
