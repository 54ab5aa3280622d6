"""Campaigns on this machine, when things go well and when they die."""

import itertools
import json
import re
import signal
from pathlib import Path

import numpy as np
import pytest

from bench import load_results
from bench.results.metrics import METRICS
from support import CONF, QUICK, ROOT, is_gone, results_in, runs_of, until


def opened():
    """For each time that the faulty loader was opened: its fault, and the ids of its processes."""
    lines = Path("opened").read_text().splitlines() if Path("opened").exists() else []
    return [(line.split()[0], [int(pid) for pid in line.split()[1:]]) for line in lines]


@pytest.mark.slow
def test_a_result_holds_what_happened(mine):
    outcome = mine("loader=faulty", "dataset=tiny", "max_seconds=0.3", "step_ms=1", "repeats=3", "hydra.run.dir=here")
    [result] = outcome.all_ok(1)
    assert json.loads(Path("here/result.json").read_text()) == result
    assert result["metrics"]["samples_per_sec"] == pytest.approx(
        np.exp(np.mean(np.log([trial["metrics"]["samples_per_sec"] for trial in result["trials"]])))
    )
    assert result["metrics"].keys() >= {"mixing", "peak_memory_mb", "latency_p99_ms", "wait_share", "epoch_repeat"}
    assert result["metrics"].keys() <= METRICS.keys()
    assert all(f"`{name}`" in (ROOT / "docs/methodology.md").read_text() for name in METRICS)
    assert len({trial["seed"] for trial in result["trials"]}) == len({pids[0] for _, pids in opened()}) == 3
    assert result["versions"].keys() >= {"python", "torch", "h5py"}
    with np.load("here/trial-0.npz", allow_pickle=False) as arrays:
        assert arrays["batch_samples"].sum() == result["trials"][0]["samples"]
    assert "noise from a library" in Path("here/case.log").read_text()
    assert "noise" not in outcome.out + outcome.err


@pytest.mark.slow
def test_the_window_ends_at_the_first_limit(mine):
    common = ["loader=faulty", *QUICK, "batch_size=100", "loader.delay_ms=5"]
    assert mine(*common, "n_samples=250", "max_seconds=60").all_ok(1)[0]["trials"][0]["samples"] == 300
    assert mine(*common, "n_samples=-1").all_ok(1)[0]["trials"][0]["samples"] == 6000
    assert mine(*common, "n_samples=-1", "max_seconds=0.05").all_ok(1)[0]["trials"][0]["samples"] <= 1000


@pytest.mark.slow
def test_each_failure_is_a_row_with_its_cause_and_the_rest_run(mine):
    faults = "loader.fault=raise,segfault,exit,hang,refuse,null"
    outcome = mine("loader=faulty", *QUICK, faults, "loader.worker_mb=1", "timeout_seconds=5", "-m")
    assert outcome.statuses == ["failed", "failed", "failed", "timeout", "skipped", "ok"]
    assert outcome.status == 1
    for cause in (
        "RuntimeError: the library broke",
        "SIGSEGV",
        "status 3",
        "No progress for 5 s",
        "It cannot do that.",
    ):
        assert cause in outcome.out
    assert all(not result["metrics"] for result in outcome.results[:-1])
    assert "in spoil" in next(Path().rglob("3/case.log")).read_text()
    until(lambda: all(is_gone(pid) for _, pids in opened() for pid in pids), 10)
    assert len(runs_of(outcome.results[0]["campaign"])) == 6


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["loader=absent"], "pip install loaderbench-absent-library"),
        (["loader.chunk_size=100", "loader.preload_nchunks=7"], "Try loader.preload_nchunks=256"),
        (["loader.use_torch_loader=true", "loader.num_workers=2"], "drop_last=true"),
        (["loader.preload_to_gpu=true", "hardware=cpu"], "needs a GPU"),
        (["store=h5ad"], "Use store=zarr_shuffled"),
        (["drop_last=true", "batch_size=7000"], "Lower batch_size"),
        (["loader=mapped_collection", "loader.num_workers=1000000"], "GB of memory"),
    ],
)
def test_what_cannot_run_is_skipped_with_the_cure_and_costs_no_conversion(mine, arguments, words):
    outcome = mine(*QUICK, *arguments, "data_dir=data")
    assert (outcome.statuses, outcome.status) == (["skipped"], 1)
    assert words in outcome.out
    assert not Path("data").exists()


def test_a_resume_that_adds_a_case_reports_the_earlier_ones_too(mine):
    mine(*QUICK, "loader=faulty", "hydra.sweep.dir=out").all_ok(1)
    mine(*QUICK, "loader=anndata_backed", "hydra.sweep.dir=out", "resume=true").all_ok(1)
    assert len(Path("out/results.csv").read_text().splitlines()) == 3


def test_skips_beside_a_measurement_are_no_failure(mine):
    outcome = mine(*QUICK, "loader=absent,faulty", "-m")
    assert (outcome.statuses, outcome.status) == (["skipped", "ok"], 0)


def test_a_killed_launcher_leaves_no_process_and_resume_completes_the_campaign(launch, mine, bench):
    command = [
        "loader=faulty",
        *QUICK,
        "loader.fault=null,wait,unlabelled",
        "loader.worker_mb=1",
        "hydra.sweep.dir=out",
        "-m",
    ]
    launcher = launch(*command, "--config-dir", CONF, mlflow=True)
    until(lambda: len(opened()) == 2)
    assert load_results("out")["status"].tolist() == ["ok", "running", "queued"]
    assert re.search(r"wait .* running\s+.*unlabelled .* queued", bench("sync", "out").out)
    assert mine(*command, "resume=true").status == 2
    launcher.kill()
    until(lambda: all(map(is_gone, opened()[1][1])), 10)
    [first] = results_in("out")

    assert mine(*command).refused("resume=true")
    Path("go").touch()
    mine(*command, "resume=true").all_ok(2)
    assert results_in("out")[0] == first
    assert [fault for fault, _ in opened()] == ["None", "wait", "wait", "unlabelled"]
    assert mine(*command, "resume=true").status == 0
    assert len(opened()) == 4
    assert len(runs_of(first["campaign"])) == 3


def test_ctrl_c_keeps_what_was_measured_and_a_second_attempt_replaces_the_first_run(launch, mine, bench):
    command = ["loader=faulty", *QUICK, "loader.fault=null,wait", "hydra.sweep.dir=out", "-m"]
    launcher = launch(*command, "--config-dir", CONF, mlflow=True)
    until(lambda: len(opened()) == 2)
    launcher.send_signal(signal.SIGINT)
    outcome = launcher.finish()
    assert (outcome.statuses, outcome.status) == (["ok", "failed"], 1)
    assert "resume=true hydra.sweep.dir=out" in outcome.err
    assert "Traceback" not in outcome.err

    assert "Logged 1 new of 2" in bench("sync", "out").out
    Path("go").touch()
    mine(*command, "resume=true").all_ok(1)
    assert [run.data.tags["status"] for run in runs_of(outcome.results[0]["campaign"])] == ["ok", "ok"]


def test_four_processes_convert_once_measure_alone_and_log_four_runs(launch):
    uri = f"sqlite:///{Path.cwd()}/new.db"
    launchers = [
        launch(*QUICK, "hardware=cpu", "data_dir=data", mlflow=True, MLFLOW_TRACKING_URI=uri) for _ in range(4)
    ]
    outcomes = [launcher.finish() for launcher in launchers]
    assert [outcome.status for outcome in outcomes] == [0] * 4
    assert sum(outcome.err.count("Writing") for outcome in outcomes) == 2  # The dataset, and its store.
    results = sorted(results_in("multirun"), key=lambda result: result["started"])
    assert [len(runs_of(result["campaign"], uri)) for result in results] == [1] * 4
    assert all(earlier["ended"] <= later["started"] for earlier, later in itertools.pairwise(results))


def test_credentials_reach_no_file_and_no_screen(mine):
    secrets = ["loader.api_token=hunter2", "mlflow.tracking_uri=http://me:hunter2@127.0.0.1:9"]
    outcome = mine("loader=faulty", *QUICK, *secrets)
    outcome.all_ok(1)
    assert "hunter2" not in outcome.out + outcome.err
    assert not [file for file in Path().rglob("*") if file.is_file() and b"hunter2" in file.read_bytes()]


def test_a_store_can_be_staged(bench, monkeypatch):
    monkeypatch.setenv("SCRATCH", "node")
    [result] = bench(*QUICK, "hardware.stage_dir=$SCRATCH/me").all_ok(1)
    assert result["conditions"]["staged"]
    assert list(Path("node/me").glob("staged-*/*/X/data"))
