import signal
import time
from pathlib import Path

import psutil
import pytest

from support import CONF, QUICK, free_port, is_gone, need_module, runs_of, until
from support.mlflow_server import mlflow_server
from support.mlflow_ui import check_links, forwarded
from support.results import made_up, saved

pytestmark = pytest.mark.slow

mlflow = need_module("mlflow")


def test_a_sweep_gives_flat_runs_that_the_ui_shows_through_a_forwarded_port(bench, launch, monkeypatch):
    monkeypatch.delenv("MLFLOW_TRACKING_URI")
    results = bench("loader=annbatch,direct", "loader.chunk_size=64,256", "-m", *QUICK).all_ok(3)
    uri = f"sqlite:///{Path.cwd()}/mlflow.db"
    runs = sorted(runs_of(results[0]["campaign"], uri), key=lambda run: run.info.start_time)
    assert [run.info.run_name for run in runs] == ["annbatch chunk_size=64", "annbatch chunk_size=256", "direct"]
    assert [run.data.params.get("loader.chunk_size") for run in runs] == ["64", "256", None]
    for run, result in zip(runs, results, strict=True):
        assert run.data.metrics["samples_per_sec"] == result["metrics"]["samples_per_sec"]
        assert "auto" not in run.data.params.values()
        assert run.data.tags.keys() >= {"host.cpu", "version.torch"}
        assert run.inputs.dataset_inputs[0].dataset.digest == result["dataset"]["fingerprint"]
        assert {file.path for file in mlflow.MlflowClient(uri).list_artifacts(run.info.run_id)} >= {
            "config.yaml",
            "result.json",
        }

    [folder] = Path().glob("multirun/*/*")
    bench(*QUICK, "hydra.sweep.dir=later").all_ok(1)
    ui = launch("ui", folder, "--port", port := free_port(), mlflow=True)
    links = "".join(ui.stdout.readline() for _ in range(10))
    assert links.startswith(f"Campaign {folder.relative_to('multirun')}\n")
    assert links.splitlines()[-1].startswith("later: http://127.0.0.1")
    servers = psutil.Process(ui.pid).children(recursive=True)
    try:
        with forwarded(port) as near_port:
            check_links(links.replace(f":{port}/", f":{near_port}/"), results, "loader.chunk_size")
    finally:
        ui.terminate()
    assert ui.finish().status == 0
    until(lambda: all(is_gone(server.pid) for server in servers), 30)


def test_the_ui_refuses_a_folder_that_is_not_one_logged_campaign(bench):
    bench(*QUICK).all_ok(1)
    saved("several/one", [made_up([1], campaign="one")]), saved("several/two", [made_up([1], campaign="two")])
    assert bench("ui", "several").refused("holds 2 campaigns")
    assert bench("ui", "several/one").refused("bench sync")


def test_ctrl_c_stops_the_ui_and_its_server(bench, launch):
    bench(*QUICK).all_ok(1)
    ui = launch("ui", "--port", free_port(), mlflow=True)
    assert any("Ctrl-C stops it" in line for line in ui.stderr)
    servers = psutil.Process(ui.pid).children(recursive=True)
    ui.send_signal(signal.SIGINT)
    assert ui.wait(60) == 0
    until(lambda: all(is_gone(server.pid) for server in servers), 30)


def test_a_server_that_dies_in_mid_sweep_costs_a_warning_and_sync_logs_each_run_once(launch, bench, monkeypatch):
    port = free_port()
    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri := f"http://127.0.0.1:{port}")
    with mlflow_server(port, "."):
        command = ["--config-dir", CONF, "loader=faulty", "loader.fault=null,wait,unlabelled", "hydra.sweep.dir=out"]
        sweep = launch(*command, *QUICK, "-m", mlflow=True)
        until(lambda: Path("opened").exists() and "wait" in Path("opened").read_text())
    Path("go").touch()
    stopped = time.monotonic()
    outcome = sweep.finish()
    assert time.monotonic() - stopped < 200  # MLflow's own retries would take four minutes for each call.
    campaign = outcome.all_ok(3)[0]["campaign"]
    assert outcome.err.count("Cannot log to MLflow") == 1
    assert "bench sync out" in outcome.out
    assert bench("sync", "out").status == 1

    with mlflow_server(port, "."):
        assert len(runs_of(campaign, uri)) == 1
        assert "Logged 2 new of 3" in bench("sync", "out").out
        assert "Logged 0 new of 3" in bench("sync", "out").out
        assert len(runs_of(campaign, uri)) == 3


def test_a_half_written_run_is_replaced_and_a_database_can_be_rebuilt(bench):
    [result] = bench(*QUICK, "hydra.sweep.dir=out").all_ok(1)
    [run] = runs_of(result["campaign"])
    mlflow.MlflowClient().delete_tag(run.info.run_id, "result_id")
    assert "Logged 1 new" in bench("sync", "out").out
    assert len(runs_of(result["campaign"])) == 1
    assert "Logged 1 new" in bench("sync", "out", "--experiment", "again").out


def test_a_failed_run_has_its_log_without_credentials(bench):
    [folder] = saved("out", [made_up([], status="failed", reason="It broke.", campaign="broke")])
    folder.log.write_bytes(b"Cannot open https://me:hunter2@127.0.0.1/a.h5ad \xff")
    bench("sync", "out")
    [run] = runs_of("broke")
    log = mlflow.artifacts.load_text(f"{run.info.artifact_uri}/case.log")
    assert ("Cannot open https://" in log, "hunter2" in log) == (True, False)
