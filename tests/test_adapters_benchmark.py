"""benchmarks/adapters.py, which holds each adapter against a plain loop."""

import importlib
import re
import subprocess
import sys

import pytest

from support import EVERY_LOADER, ROOT


@pytest.fixture
def script(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    return importlib.import_module


def test_every_loader_has_a_plain_loop(script):
    assert sorted(script("adapters").ROWS) == EVERY_LOADER
    assert all(callable(getattr(script("plain_loops"), name)) for name in EVERY_LOADER)


@pytest.mark.slow
def test_an_adapter_and_its_plain_loop_take_turns_and_each_gets_a_rate():
    command = [sys.executable, ROOT / "benchmarks/adapters.py", "1", "anndata_backed", "dataset=tiny"]
    table = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert re.fullmatch(r"\| `anndata_backed` \| [\d.]+k? \| [\d.]+k? \| [\d.]+ \(.*\) \|", table.splitlines()[-1])
