import gc
import importlib.util
import time
from types import SimpleNamespace

import pytest
import torch

# With the small package alone, the tests that ask for a fixture of the harness are left out.
HAS_HARNESS = importlib.util.find_spec("bench.cli") is not None
OF_THE_HARNESS = {"bench", "cache", "launch", "mine"}
pytest_plugins = ["harness_fixtures"] if HAS_HARNESS else []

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
    items[:] = [item for item in items if HAS_HARNESS or not OF_THE_HARNESS & set(item.fixturenames)]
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


@pytest.fixture(scope="module", autouse=True)
def _cheap_collections():
    """With every library imported, each full collection takes a second, and some libraries ask for many."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def clock():
    """Time that passes only in `sleep`, so that a test of times gets the same figures on any machine."""
    with pytest.MonkeyPatch.context() as patch:
        virtual = SimpleNamespace(now=0.0, stop=patch.undo)
        virtual.sleep = lambda seconds: setattr(virtual, "now", virtual.now + seconds)
        patch.setattr(time, "perf_counter", lambda: virtual.now)
        patch.setattr(time, "sleep", virtual.sleep)
        yield virtual
