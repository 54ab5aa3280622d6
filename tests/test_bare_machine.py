"""A GPU machine often has no network and few packages. Its results are carried to one that has the rest."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from support import QUICK, ROOT, counts, need_module, runs_of, write

pytestmark = pytest.mark.slow

ABSENT = ("mlflow", "plotly", "optuna", "hdf5plugin")


@pytest.fixture
def bare(launch, tmp_path, monkeypatch):
    """The command line in processes that cannot import those."""
    (tmp_path / "site").mkdir()
    (tmp_path / "site/sitecustomize.py").write_text(f"import sys\nsys.modules.update(dict.fromkeys({ABSENT}))")
    monkeypatch.delenv("MLFLOW_TRACKING_URI")
    return lambda *arguments: launch(*arguments, path=[tmp_path / "site"]).finish()


def test_a_campaign_finishes_and_another_machine_logs_it_to_its_own_store(bare, bench, tmp_path, monkeypatch):
    for machine in ("bare", "home"):
        Path(machine).mkdir()
    monkeypatch.chdir("bare")
    outcome = bare(*QUICK, "loader=direct,annbatch", "-m", "hydra.sweep.dir=out")
    campaign = outcome.all_ok(2)[0]["campaign"]
    lines = (outcome.out + outcome.err).splitlines()
    assert [sum(name in line for line in lines) for name in ("MLflow", "Plotly", "samples/s  ")] == [1, 1, 1]
    assert "the fastest (direct led" in Path("out/report.html").read_text()
    assert [path.name for path in Path().iterdir()] == ["out"]

    monkeypatch.chdir(tmp_path / "home")
    shutil.move(tmp_path / "bare/out", "out")
    (tmp_path / "bare").rmdir()
    assert "Logged 2 new of 2" in bench("sync", "out").out
    assert len(runs_of(campaign, f"sqlite:///{tmp_path}/home/mlflow.db")) == 2
    assert "Plotly.newPlot" in Path("out/report.html").read_text()
    assert not (tmp_path / "bare").exists()


@pytest.mark.parametrize(
    ("host", "job", "expected"),
    [(None, None, "first/mlflow.db"), ("node7", "12", "first/mlflow.db"), ("another", None, "mlflow.db")],
)
def test_a_database_that_is_gone_is_made_anew_only_on_the_machine_that_had_it(bench, monkeypatch, host, job, expected):
    need_module("mlflow")
    monkeypatch.delenv("MLFLOW_TRACKING_URI")
    [result] = bench(*QUICK, "loader=direct", "mlflow.tracking_uri=first/old.db", "hydra.run.dir=out").all_ok(1)
    result["config"]["mlflow"]["tracking_uri"] = f"sqlite:///{Path.cwd()}/first/mlflow.db"
    result["host"]["name"] = host or result["host"]["name"]
    if job:
        result["overlapping_jobs"] = 0
        Path("out/job_id").write_text(job)
    Path("out/result.json").write_text(json.dumps(result))
    assert bench("sync", "out").status == 0
    assert [str(path) for path in Path().rglob("mlflow.db")] == [expected]


def test_the_gpu_tests_can_be_collected(monkeypatch):
    monkeypatch.delenv("CI", raising=False)
    code = f"import sys, pytest; sys.modules.update(dict.fromkeys({ABSENT})); sys.exit(pytest.main())"
    command = [sys.executable, "-c", code, "-m", "gpu", "--collect-only", "-q"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
    assert "test_every_loader_feeds_the_gpu" in done.stdout


def test_what_needs_a_missing_package_names_it(bare):
    write("a.h5ad", counts(), compression=need_module("hdf5plugin").FILTERS["zstd"])
    assert bare(*QUICK[1:], "dataset=files", "dataset.path=a.h5ad").refused("a.h5ad", "pip install hdf5plugin")
    assert bare("prepare", "dataset=tiny", "store=h5ad", "store.compressor=lz4").refused("pip install hdf5plugin")
    assert bare("tune", *QUICK).refused("pip install optuna")
    assert bare("ui").refused("pip install mlflow")
