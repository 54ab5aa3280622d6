"""The published table, and the command that makes it."""

import importlib
import json
import re
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest

from support import EVERY_LOADER, ROOT, need_module, results_in


@pytest.fixture
def script(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    return importlib.import_module


@pytest.fixture
def trials():
    return pd.read_csv(ROOT / "benchmarks/field.csv")


def test_the_manuals_tables_are_made_of_the_saved_results(script, trials):
    page = (ROOT / "docs/field.md").read_text()
    emptied, n_tables = re.subn(r"(?m)^(<!-- \w+ -->\n)(\|.*\n)+", r"\1", page)
    assert (n_tables, script("field_table").with_tables(emptied, trials)) == (3, page)


def test_every_loader_was_measured_in_every_regime_with_a_long_enough_window(trials):
    at_defaults = trials[(trials["settings"] == "defaults") & (trials["job"] == "all genes")].groupby("cache")["loader"]
    assert sorted(set(trials[trials["job"] == "model"]["loader"])) == EVERY_LOADER
    assert [sorted(set(loaders)) for _, loaders in at_defaults] == [EVERY_LOADER] * 2
    assert set(trials["status"]) == {"ok", "skipped"}
    assert not trials["short_window"].any()


def test_the_best_shuffles_well_and_a_conversion_pays_against_the_best_in_place(script):
    def case(loader, settings, rate, **more):
        usual = {"cache": "out_of_core", "job": "all genes", "store": "s", "status": "ok", "n_obs": 1000}
        flags = dict.fromkeys(table.FLAGS, 0)
        return usual | flags | {"loader": loader, "settings": settings, "samples_per_sec": rate, **more}

    table = script("field_table")
    converted = {"conversion_seconds": 45, "store_size_mb": 1}
    rows = [
        case("here", "defaults", 100),
        case("here", "in order", 900, shuffles_badly=1),
        case("there", "defaults", 50, **converted),
        *(case("there", "tuned", rate, **converted) for rate in (100, 200, 400)),
        case("slow", "defaults", 99, **converted, stands_in_for="another"),
    ]
    cases = table.cases_of(pd.DataFrame(rows).reindex(columns=table.as_rows([]).columns))
    assert list(table.best_of(cases)["settings"]) == ["tuned", "defaults", "defaults"]
    assert table.conversion_table(cases).splitlines()[2:] == [
        "| `there` | `s` | 45 s | 1.0 MB | 200 |  | 9 |",
        "| `slow` | `s` | 45 s¶ | 1.0 MB | 99 |  | never |",
    ]


def test_every_loader_has_a_plain_loop(script):
    assert sorted(script("adapters").ROWS) == EVERY_LOADER
    assert all(callable(getattr(script("plain_loops"), name)) for name in EVERY_LOADER)


@pytest.mark.slow
def test_an_adapter_and_its_plain_loop_take_turns_and_each_gets_a_rate():
    command = [sys.executable, ROOT / "benchmarks/adapters.py", "1", "anndata_backed", "dataset=tiny"]
    table = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert re.fullmatch(r"\| `anndata_backed` \| [\d.]+k? \| [\d.]+k? \| [\d.]+ \(.*\) \|", table.splitlines()[-1])


@pytest.mark.slow
def test_it_measures_a_users_choice_and_resumes(script):
    need_module("kaleido")
    command = ["dataset=tiny", "dataset.default_seconds=0.2", "loader=direct", "genes=50", "--rounds", "1"]
    script("field").main(command)
    first = json.dumps(results_in("multirun"))
    assert "| `direct` |" in Path("multirun/field/field.md").read_text()
    assert len(pd.read_csv("multirun/field/field.csv")) == 5
    assert "out of core" in Path("multirun/field/field.svg").read_text()
    script("field").main(command)
    assert json.dumps(results_in("multirun")) == first
