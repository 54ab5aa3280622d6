"""Campaigns on a real slurmctld and slurmd."""

import json
import shutil
import signal
from pathlib import Path

import pytest

from bench import load_results
from support import CONF, QUICK, RECORDED, results_in, runs_of, until
from support.cluster import running_cluster

SLURM = [*QUICK, "hardware=slurm_cpu", "hardware.cpus=2", "hydra.sweep.dir=out"]


@pytest.fixture(scope="module")
def cluster():
    with running_cluster() as running:
        yield running


@pytest.fixture
def submit(cluster, launch):
    yield lambda *arguments, **options: launch(*arguments, prefix=cluster.prefix, **options)
    cluster.ask("scancel", "--partition=main")


def faults():
    return [line.split()[0] for line in Path("opened").read_text().splitlines()] if Path("opened").exists() else []


def job_of(case):
    return until(lambda: (file := Path(f"out/{case}/job_id")).exists() and file.read_text())


def test_a_sweep_is_one_array_after_one_job_that_prepares_its_data(submit, cluster):
    command = ["loader=annbatch", "loader.chunk_size=64,256", "hardware=slurm_cpu", "-m", *QUICK, "data_dir=data"]
    outcome = submit(*command, "--config-dir", CONF, RECORDED, mlflow=True).finish()
    first, second = outcome.all_ok(2)
    array = first["job_id"].removesuffix("_0")
    assert second["job_id"] == f"{array}_1"
    assert (first["overlapping_jobs"], second["overlapping_jobs"]) == (0, 0)
    assert {run.data.tags["job_id"] for run in runs_of(first["campaign"])} == {first["job_id"], second["job_id"]}
    assert "Writing" not in outcome.err
    ended = [event[1:] for event in map(json.loads, Path("events").read_text().splitlines()) if event[0] == "job_end"]
    assert ended == [[0, first["metrics"]["samples_per_sec"]], [1, second["metrics"]["samples_per_sec"]]]
    assert [log.read_text().count("Writing") for log in sorted(Path().rglob("*_log.out"))] == [2, 0, 0]
    assert "JobName=bench-prepare" in cluster.ask("scontrol", "show", "job", str(int(array) - 1))


def test_a_node_without_a_working_gpu_fails_clearly(submit, cluster):
    outcome = submit(*SLURM, "hardware=slurm_gpu", "hardware.setup=[export CUDA_VISIBLE_DEVICES=]").finish()
    [result] = outcome.results
    assert "gres:gpu:1" in cluster.ask("scontrol", "show", "job", result["job_id"]).replace("gres/", "gres:")
    assert (result["status"], result["metrics"], outcome.status) == ("failed", {}, 1)
    assert "A GPU was asked for" in result["reason"]


def test_every_death_is_a_row_with_its_cause(submit, cluster):
    command = ["--config-dir", CONF, "loader=faulty", "loader.fault=raise,segfault,hang,null,wait,unlabelled", "-m"]
    launcher = submit(*SLURM, *command, "hardware.max_jobs=2", "timeout_seconds=8", mlflow=True)
    cluster.ask("scancel", job_of(5))
    until(lambda: "wait" in faults(), 200)
    cluster.ask("scancel", job_of(4))
    outcome = launcher.finish()
    assert (outcome.statuses, outcome.status) == (["failed", "failed", "timeout", "ok", "failed", "failed"], 1)
    assert all(cause in outcome.out for cause in ("the library broke", "SIGSEGV", "No progress"))
    assert all(f"job {job_of(case)} was cancelled" in outcome.out for case in (4, 5))
    assert outcome.results[2]["overlapping_jobs"] >= 1
    assert len(runs_of(outcome.results[0]["campaign"])) == 6


def test_resume_adopts_the_jobs_of_a_killed_launcher_which_no_edit_can_change(submit):
    shutil.copytree(CONF, "mine")
    command = [*SLURM, "--config-dir", "mine", "loader=faulty", "loader.fault=wait,null", "-m"]
    launcher = submit(*command)
    jobs = [job_of(0), job_of(1)]
    until(faults)
    launcher.kill()
    launcher.wait()
    original = Path("mine/loader/faulty.yaml").read_text()
    resumed = submit(*command, "resume=true", mlflow=True)
    assert "0 to run" in resumed.stderr.readline()
    Path("mine/loader/faulty.yaml").write_text(original + "delay_ms: 1e9\n")
    Path("go").touch()
    results = resumed.finish().all_ok(2)
    assert [result["job_id"] for result in results] == jobs
    assert faults() == ["wait", "None"]
    assert len(runs_of(results[0]["campaign"])) == 2


def test_ctrl_c_cancels_what_was_submitted(submit, cluster):
    launcher = submit(*SLURM, "--config-dir", CONF, "loader=faulty", "loader.fault=wait", "seed=0,1,2", "-m")
    job_of(2)
    launcher.send_signal(signal.SIGINT)
    outcome = launcher.finish()
    assert (outcome.statuses, outcome.status) == (["failed"] * 3, 1)
    until(lambda: not cluster.ask("squeue", "-h"), 30)


def test_a_detached_campaign_is_collected_later_with_jobs_that_died_meanwhile(submit, cluster):
    command = ["--config-dir", CONF, "loader=faulty", "loader.fault=wait,null", "detach=true", "-m"]
    detached = submit(*SLURM, *command).finish()
    assert (detached.status, detached.results) == (0, [])
    assert "bench sync out" in detached.out
    assert "2 of 2 cases are still queued or running" in submit("sync", "out").finish().err
    until(faults)
    assert load_results("out")["status"].tolist() == ["running", "queued"]
    cluster.ask("scontrol", "update", f"JobId={job_of(0)}", "EndTime=now+1")
    until(lambda: not cluster.ask("squeue", "-h"), 200)
    collected = submit("sync", "out", mlflow=True).finish()
    assert collected.statuses == ["timeout", "ok"]
    assert "hardware.timeout_min" in collected.out
    assert len(runs_of(collected.results[0]["campaign"])) == 2


def test_two_tasks_cover_an_epoch_exactly_once_and_fail_together(submit):
    two = ["hardware.ranks=2", "hardware.cpus=1", "hardware.max_jobs=2", "dataset.n_obs=2001", "batch_size=50"]
    loaders = ["loader=annbatch,faulty", "loader.fault=raise", "loader.on_rank=1"]
    outcome = submit(*SLURM, "--config-dir", CONF, *two, *loaders, "-m").finish()
    assert outcome.statuses == ["ok", "failed"], outcome.out
    result = outcome.results[0]
    assert (result["trials"][0]["samples"], result["audit"]["epochs_checked_for_gaps"]) == (2001, 1)
    assert outcome.results[1]["reason"].startswith("Rank 1: RuntimeError")


def test_prepare_is_a_cpu_job(submit, cluster):
    outcome = submit("prepare", "dataset=tiny", "hardware=slurm_gpu", "data_dir=data").finish()
    assert (outcome.status, results_in(".")) == (0, [])
    assert "written in" in outcome.out
    job = cluster.ask("scontrol", "show", "job", outcome.err.split("job ")[1].partition(",")[0])
    assert "COMPLETED" in job
    assert "gpu:" not in job


@pytest.mark.parametrize(
    ("setting", "words"),
    [("hardware.partition=mian", "Did you mean main?"), ("hardware.timeout_min=500", "allows (120)")],
)
def test_what_the_partition_cannot_give_is_refused_before_submitting(submit, setting, words):
    assert submit(*SLURM, setting).finish().refused(words)
