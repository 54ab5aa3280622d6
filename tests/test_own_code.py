"""A user's own loader and store, as docs/own-loader.md has them."""

import re
import shutil
import sys
from pathlib import Path

import pytest

from support import QUICK, ROOT

pytestmark = pytest.mark.slow

PAGE = (ROOT / "docs" / "own-loader.md").read_text()
LOADER_COMMAND, STORE_COMMAND = (line.split() for line in re.findall(r"^    bench (--config-dir .*)$", PAGE, re.M))
BRIEF = [*QUICK, "hardware=cpu", "dataset.n_obs=300"]
ONE_STORE = ["--config-dir", "mine", "loader=npy_rows", *BRIEF, "data_dir=data"]


@pytest.fixture(autouse=True)
def _the_documented_files(monkeypatch):
    shutil.copytree(ROOT / "examples/own_store", "mine")
    for name, content in re.findall(r"`(mine/\S+)`:\n\n```\w+\n(.*?)```", PAGE, re.DOTALL):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(content)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    forget_modules()
    yield
    forget_modules()


def forget_modules():
    """As a new command would."""
    for name in ("blocks", "npy_store", "npy_loader"):
        sys.modules.pop(name, None)


def edit(file, old, new):
    text = Path(file).read_text()
    assert old in text
    Path(file).write_text(text.replace(old, new))
    forget_modules()


def test_the_loader_runs(bench):
    results = bench(*LOADER_COMMAND, *BRIEF).all_ok(2)
    assert [result["varied"] for result in results] == [{"loader.block_size": 16}, {"loader.block_size": 256}]
    assert all(result["audit"]["labels_checked"] for result in results)


def test_the_store_takes_its_settings_under_auto(bench):
    narrow, wide = bench(*STORE_COMMAND, *BRIEF).all_ok(2)
    assert (narrow["conditions"]["store"], wide["varied"]) == ("npy", {"store.dtype": "float64"})
    assert wide["metrics"]["store_size_mb"] == pytest.approx(2 * narrow["metrics"]["store_size_mb"], rel=0.01)
    assert wide["audit"]["labels_checked"]


def test_a_changed_writer_is_run_again_and_an_unchanged_one_is_not(bench):
    assert "as npy" in bench("prepare", *ONE_STORE).err
    edit("mine/npy_loader.py", "import numpy as np", "import numpy as np  # An edit to the loader alone.")
    assert "Writing" not in bench("prepare", *ONE_STORE).err
    edit("mine/npy_store.py", "x.flush()", "x += 1")
    assert bench(*ONE_STORE).statuses == ["invalid"]


def test_the_documented_reader_serves_the_workloads_without_a_loader(bench):
    bench("--config-dir", "mine", "store=npy", "workload=read,write", *BRIEF, "-m").all_ok(2)


def test_a_store_without_a_reader_is_skipped_by_the_workload_that_needs_one(bench):
    edit("mine/npy_store.py", "def reader", "def unused")
    outcome = bench("--config-dir", "mine", "store=npy", "workload=read", *BRIEF, "data_dir=data")
    assert (outcome.statuses, "no `reader` method" in outcome.out) == (["skipped"], True)


@pytest.mark.parametrize(
    ("file", "old", "new", "words"),
    [
        ("npy_store.py", "Npy(Store)", "Npy", ["npy_store.Npy", "subclass of bench.Store"]),
        ("npy_store.py", "def write(", "def save(", ["npy_store.Npy", "write"]),
        ("npy_store.py", 'format = "npy"', "", ["npy_store.Npy", "`format`"]),
        ("npy_store.py", 'format = "npy"', 'format = "numpy"', ["store/npy.yaml", "numpy"]),
        ("npy_store.py", "return [folder", "[folder", ["`write`", "list of its paths"]),
        ("npy_store.py", "x.flush()", "x.flsuh()", ["Could not write", "flsuh"]),
        ("npy_loader.py", '("npy",)', '("npy")', ["`formats`", "tuple"]),
        ("npy_loader.py", '("npy",)', '("npyy",)', ["store/npyy.yaml", "Did you mean npy?"]),
        ("store/npy.yaml", "dtype:", "dtpye:", ["store.dtpye", "Did you mean dtype?"]),
    ],
)
def test_a_mistake_is_named(bench, file, old, new, words):
    edit(f"mine/{file}", old, new)
    assert bench(*ONE_STORE).refused(*words)


def test_a_mistyped_setting_of_the_store_is_named(bench):
    assert bench(*ONE_STORE, "store.dtpye=float64").refused("store.dtpye", "Did you mean dtype?")
