"""The fixtures that need the whole package."""

import importlib
import os
import signal
import subprocess
import sys
from contextlib import suppress

import pytest

from bench import cli
from bench.trial.server import SERVER
from bench.writers.cache import Cache
from support import CONF, ROOT, Outcome, results_in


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
