import importlib.metadata
import re
import subprocess
import sys
from pathlib import Path

import pytest

from bench.cli import HYDRA_VERBS, OTHER_VERBS
from support.loading import LOADERS


def test_help_fits_one_screen_and_names_every_verb_and_loader(bench):
    lines = bench("--help").out.splitlines()
    assert len(lines) <= 34
    assert max(map(len, lines)) <= 110
    assert set(re.findall(r"\w+", " ".join(lines))) >= {*HYDRA_VERBS, *OTHER_VERBS, *LOADERS}


def test_importing_the_contract_is_cheap():
    heavy = "{'torch', 'hydra', 'mlflow', 'numpy'}"
    code = f"import sys; from bench import Batch, Request, Stored; print({heavy} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def test_doctor_tells_what_a_benchmark_would_find(bench):
    outcome = bench("doctor")
    assert outcome.status == 0
    assert all(word in outcome.out for word in ("Device", "CPUs", "Data", "Tracking", "lamindb 2", *LOADERS))


def test_stores_can_be_prepared_listed_and_removed(bench):
    prepared = bench("prepare", "dataset=tiny", "loader=annbatch,scdataset", "data_dir=data")
    assert (prepared.status, prepared.results) == (0, [])
    Path("data/notes").mkdir()
    names = [line.split()[0] for line in bench("cache", "--data-dir", "data").out.splitlines()[:-1]]
    assert [name.partition("-")[0] for name in names] == ["generated", "zarr_shuffled"]
    assert bench("cache", "remove", "../data", "--data-dir", "data").refused("There is no")
    assert bench("cache", "remove", names[1], "--data-dir", "data").status == 0
    assert sorted(path.name for path in Path("data").glob("[!.]*")) == [names[0], "notes"]
    bench("cache", "remove", "--all", "--data-dir", "data")
    assert [path.name for path in Path("data").glob("[!.]*")] == ["notes"]


@pytest.mark.parametrize(("word", "hint"), [("docter", "Did you mean doctor?"), ("--multi", "no option --multi")])
def test_an_unknown_word_gets_a_hint(bench, word, hint):
    assert bench(word).refused(hint)


def test_the_config_can_be_shown(bench):
    assert "block_size: 8" in bench("loader=scdataset", "loader.block_size=8", "--cfg", "job").out


def test_the_version_is_the_installed_one(bench):
    assert bench("--version").out == f"loaderbench {importlib.metadata.version('loaderbench')}\n"
