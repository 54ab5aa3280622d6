import gc
import importlib
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from types import SimpleNamespace

import pytest
import torch

from bench import cli
from bench.io.cache import Cache
from bench.trial.server import SERVER
from support import CONF, ROOT, Outcome, results_in

# These take longest. Started last, one of them would keep a single worker busy at the end.
FIRST = [
    "test_cluster.py",
    "test_remote.py",
    "test_running.py",
    "test_conformance.py",
    "test_hydra.py",
    "test_lamin.py",
]

gc.set_threshold(100_000)  # As the command line does for itself.


@pytest.hookimpl(tryfirst=True)  # Before `-m` selects by the marks.
def pytest_collection_modifyitems(items):
    for item in items:
        if "launch" in item.fixturenames:
            item.add_marker("slow")
    slow_files = {item.path for item in items if item.get_closest_marker("slow")}
    items.sort(key=lambda item: (item.path.name not in FIRST, item.path not in slow_files))


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


def pytest_unconfigure():
    gc.unfreeze()  # Triton lists the objects that were never collected as leaks.


@pytest.fixture(scope="session", autouse=True)
def _isolated(tmp_path_factory):
    """One data folder, database and fork server for all tests, and none of the user's."""
    home = tmp_path_factory.mktemp("shared")
    os.environ.update(
        BENCH_DATA_DIR=str(home / "data"),
        BENCH_LOCK_DIR=str(home),
        MLFLOW_TRACKING_URI=f"sqlite:///{home}/mlflow.db",
        MLFLOW_DISABLE_TELEMETRY="true",
        LAMIN_SETTINGS_DIR=str(home / "lamin"),
        LAMIN_CACHE_DIR=str(home / "lamin"),
        AWS_EC2_METADATA_DISABLED="true",
    )
    signal.signal(signal.SIGINT, signal.default_int_handler)  # Or commands inherit a shell's `&`, and ignore it.
    with suppress(ImportError):  # Some peers import it, and it would close pytest's stderr when logging is set up anew.
        importlib.import_module("absl.logging").get_absl_handler().python_handler.stream = sys.__stderr__
    SERVER.start(["annbatch", "scdataset", "bench.loaders.numbered_collection", "bench.direct.host"])


@pytest.fixture(scope="module", autouse=True)
def _cheap_collections():
    """With every library imported, each full collection takes a second, and some libraries ask for many."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def cache(tmp_path):
    return Cache(tmp_path / "cache")


@pytest.fixture
def bench(tmp_path, capfd):
    """The command line, in this process. The outcome holds the results that this call wrote or rewrote."""

    def run(*arguments):
        before = results_in(tmp_path)
        capfd.readouterr()
        status = cli.main(list(map(str, arguments)))
        return Outcome(status, *capfd.readouterr(), [result for result in results_in(tmp_path) if result not in before])

    return run


@pytest.fixture
def mine(bench):
    """The same, with the loaders of tests/conf."""
    return lambda *arguments: bench(*arguments, "--config-dir", CONF)


@pytest.fixture
def launch(tmp_path):
    """The command line in a process of its own, with `.finish()` to wait for its outcome.

    It can import MLflow only with `mlflow=True`, and also finds the modules in the folders of `path`.
    """
    started = []

    def start(*arguments, prefix=(), mlflow=False, path=(), **environment):
        folders = [*path, *([] if mlflow else [ROOT / "tests/without_mlflow"]), os.environ.get("PYTHONPATH")]
        environment["PYTHONPATH"] = os.pathsep.join(str(folder) for folder in folders if folder)
        command = [*prefix, sys.executable, "-m", "bench", *map(str, arguments)]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        process = subprocess.Popen(command, env=os.environ | environment, **pipes)

        def finish():
            out, err = process.communicate(timeout=400)
            return Outcome(process.returncode, out, err, results_in(tmp_path))

        process.finish = finish
        started.append(process)
        return process

    yield start
    for process in started:
        process.kill()
        process.communicate()


@pytest.fixture
def clock():
    """Time that passes only in `sleep`, so that a test of times gets the same figures on any machine."""
    with pytest.MonkeyPatch.context() as patch:
        virtual = SimpleNamespace(now=0.0, stop=patch.undo)
        virtual.sleep = lambda seconds: setattr(virtual, "now", virtual.now + seconds)
        patch.setattr(time, "perf_counter", lambda: virtual.now)
        patch.setattr(time, "sleep", virtual.sleep)
        yield virtual
