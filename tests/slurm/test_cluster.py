"""Campaigns on a real SLURM."""

import itertools
import json
import os
import shlex
import shutil
import signal
from pathlib import Path

import pytest

from bench import load_results
from bench.results.standard import load_runs
from bench.slurm import commands
from bench.slurm.collect import is_alive
from support import CONF, QUICK, RECORDED, counts, free_port, results_in, runs_of, until, write
from support.cluster import running_cluster
from support.pbmc import put_counts
from support.web import serving

SLURM = [*QUICK, "hardware=slurm_cpu", "hardware.cpus=2", "hydra.sweep.dir=out"]


@pytest.fixture(scope="module")
def cluster():
    with running_cluster() as running:
        yield running


@pytest.fixture
def submit(cluster, launch):
    yield lambda *arguments, **options: launch(*arguments, prefix=cluster.prefix, **options)
    cluster.cancel_all()


def faults():
    return [line.split()[0] for line in Path("opened").read_text().splitlines()] if Path("opened").exists() else []


def job_of(case):
    return until(lambda: (file := Path(f"out/{case}/job_id")).exists() and file.read_text(), 120)


def test_a_sweep_is_one_array_after_one_job_that_prepares_its_data(submit, cluster):
    command = ["loader=annbatch", "loader.chunk_size=64,256", "hardware=slurm_cpu", "-m", *QUICK, "data_dir=data"]
    Path("train.py").write_text("def make_step(n_genes, n_classes, device):\n    return lambda batch: batch.x.sum()")
    outcome = submit(*command, "workload.model=train.make_step", "--config-dir", CONF, RECORDED, mlflow=True).finish()
    first, second = outcome.all_ok(2)
    assert first["metrics"]["compute_ms"] > 0  # The node found the step, and ran it.
    array = first["job_id"].removesuffix("_0")
    assert second["job_id"] == f"{array}_1"
    assert (first["overlapping_jobs"], second["overlapping_jobs"]) == (0, 0)
    assert {run.data.tags["job_id"] for run in runs_of(first["campaign"])} == {first["job_id"], second["job_id"]}
    assert "Writing" not in outcome.err
    assert "hardware.by_turns=true" in outcome.out
    ended = [event[1:] for event in map(json.loads, Path("events").read_text().splitlines()) if event[0] == "job_end"]
    assert ended == [[0, first["metrics"]["samples_per_sec"]], [1, second["metrics"]["samples_per_sec"]]]
    assert [log.read_text().count("Writing") for log in sorted(Path().rglob("*_log.out"))] == [2, 0, 0]
    assert "JobName=bench-prepare" in cluster.ask("scontrol", "show", "job", str(int(array) - 1))


def test_cases_take_turns_in_one_job_in_which_a_failure_ends_only_its_own_case(submit, cluster):
    command = ["--config-dir", CONF, "loader=faulty", "loader.fault=null,raise,unlabelled", "repeats=2", "-m"]
    ranks = ["hardware.ranks=2", "hardware.cpus=1"]
    outcome = submit(*SLURM, *command, *ranks, "hardware.by_turns=true", "hardware.timeout_min=4").finish()
    assert outcome.statuses == ["ok", "failed", "ok"], outcome.out + outcome.err
    assert [fault for fault, _ in itertools.groupby(faults())] == ["None", "raise", "unlabelled", "None"]
    assert faults().count("unlabelled") == 4  # Two ranks, at the end of one round and at the start of the next.
    first, _, last = outcome.results
    assert [trial["round"] for trial in first["trials"]] == [trial["round"] for trial in last["trials"]]
    assert last["started"] < first["ended"]
    assert {(result["job_id"], result["overlapping_jobs"]) for result in outcome.results} == {(job_of(0), 0)}
    assert "TimeLimit=00:12:00" in cluster.ask("scontrol", "show", "job", job_of(0))
    assert "take turns" not in outcome.out


def test_a_job_of_turns_with_several_tasks_ends_its_cases_once_they_are_settled(submit):
    command = ["--config-dir", CONF, "loader=clocked", "loader.name=c,d,e", "loader.wobble=1e-9", "repeats=null", "-m"]
    outcome = submit(*SLURM, *command, "hardware.ranks=2", "hardware.cpus=1", "hardware.by_turns=true").finish()
    assert [(len(result["trials"]), result["settled"]) for result in outcome.all_ok(3)] == [(3, True)] * 3


def test_a_campaign_can_be_submitted_from_inside_a_gpu_allocation_to_a_hidden_partition(cluster, launch):
    """As root, sinfo lists a hidden partition anyway. So this one hides it as it would from a user."""
    sinfo = f'{shutil.which("sinfo")} "$@"'
    hiding = f'case " $* " in *" -a "*) exec {sinfo};; esac\n{sinfo} | grep -v urgent'
    Path("sinfo").write_text(f"#!/bin/sh\n{hiding}\n")
    Path("sinfo").chmod(0o755)
    allocation = ["srun", "--gpus-per-task=1", "--ntasks=1", "--cpus-per-task=1", "--mem-per-gpu=1G", "--nodelist=n2"]
    settings = ["hardware.partition=urgent", "+hydra.launcher.additional_parameters.nodelist=n1"]
    path = f"{Path.cwd()}:{os.environ['PATH']}"
    outcome = launch(*SLURM, *settings, prefix=[*cluster.prefix, *allocation], PATH=path).finish()
    cluster.cancel_all()
    [result] = outcome.all_ok(1)
    assert cluster.ask("sacct", "-nXPj", result["job_id"], "-o", "Partition") == "urgent"


def test_a_node_without_a_working_gpu_fails_clearly(submit, cluster):
    """It gets that far in spite of sbatch's variables, and with its CPUs counted by the GPU."""
    variables = {"SBATCH_EXPORT": "NONE", "SBATCH_PARTITION": "urgent", "SBATCH_TIMELIMIT": "1", "SBATCH_QOS": "two"}
    settings = ["hardware=slurm_gpu", "hardware.partition=main", "hydra.launcher.cpus_per_gpu=2"]
    outcome = submit(*SLURM, *settings, "hardware.setup=[export CUDA_VISIBLE_DEVICES=]", **variables).finish()
    [result] = outcome.results
    assert cluster.ask("sacct", "-nXPj", result["job_id"], "-o", "Partition,QOS,AllocCPUS") == "main|two|2"
    assert "and not SBATCH_EXPORT=NONE, SBATCH_PARTITION=urgent, SBATCH_TIMELIMIT=1.\n" in outcome.err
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
    refused = submit(
        *SLURM, *command, "seed=0,1", "resume=true", "+hydra.launcher.additional_parameters.reservation=absent"
    ).finish()
    assert "SLURM refused the job" in refused.err
    shutil.rmtree("out/2")
    shutil.rmtree("out/3")
    assert load_results("out")["status"].tolist() == ["running", "queued"]  # The earlier jobs go on.
    cluster.ask("scontrol", "update", f"JobId={job_of(0)}", "EndTime=now+1")
    until(lambda: not cluster.ask("squeue", "-h"), 200)
    collected = submit("sync", "out", mlflow=True).finish()
    assert collected.statuses == ["timeout", "ok"]
    assert "hardware.timeout_min" in collected.out
    assert len(runs_of(collected.results[0]["campaign"])) == 2


def test_a_detached_standard_run_leaves_its_folder_when_it_is_collected(submit, cluster, cache):
    put_counts(cache)
    command = ["sweep=standard", "loader=direct", "hardware=slurm_cpu", "hardware.cpus=1", "hardware.by_turns=true"]
    small = ["dataset.copies=1", "dataset.studies=2", "repeats=1", "max_seconds=0.3", "batch_size=64"]
    assert submit(*command, *small, f"data_dir={cache.root}", "hydra.sweep.dir=out", "detach=true").finish().status == 0
    until(lambda: not cluster.ask("squeue", "-h"), 400)
    submit("sync", "out", mlflow=True).finish().all_ok(5)
    [run] = load_runs([Path("out")]).values()
    assert (run.machine.cpus, [entry.status for entry in run.entries]) == (1, ["ok"] * 10)


def test_two_ranks_on_two_nodes_cover_an_epoch_exactly_once_and_fail_together(submit, cluster):
    two = ["hardware.ranks=2", "hardware.cpus=1", "hardware.max_jobs=2", "dataset.n_obs=2001", "batch_size=50"]
    loaders = ["loader=annbatch,faulty", "loader.fault=raise", "loader.on_rank=1", "hardware.nodes=2"]
    outcome = submit(*SLURM, "--config-dir", CONF, *two, *loaders, "-m").finish()
    assert outcome.statuses == ["ok", "failed"], outcome.out
    result = outcome.results[0]
    assert (result["trials"][0]["samples"], result["audit"]["epochs_checked_for_gaps"]) == (2001, 1)
    assert outcome.results[1]["reason"].startswith("Rank 1: RuntimeError")
    assert cluster.ask("sacct", "-nXPj", result["job_id"], "-o", "NodeList") == "n[1-2]"


def test_a_requeued_a_preempted_and_a_lost_job_keep_their_trials_within_a_limit_on_jobs(submit, cluster):
    command = ["--config-dir", CONF, "loader=faulty", "loader.fault=wait_in_the_second_trial", "seed=0,1,2", "-m"]
    launcher = submit(*SLURM, *command, "repeats=2", "hardware.qos=two", "hardware.max_jobs=2", mlflow=True)
    first_trials = []

    def in_its_second_trial(case):
        until(Path(f"out/{case}/artifacts/trial-1-rank-0/waited").exists)
        first_trials.extend(json.loads(Path(f"out/{case}/pending.json").read_text())["trials"])
        return job_of(case), cluster.ask("squeue", "-h", "-j", job_of(case), "-o", "%N")

    job, _ = in_its_second_trial(0)
    cluster.ask("scontrol", "requeue", job)
    _, node = in_its_second_trial(1)
    cluster.ask("srun", "--partition=urgent", f"--nodelist={node}", "--exclusive", "true")
    job, node = in_its_second_trial(2)
    cluster.ask("scontrol", "update", f"JobId={job}", "Requeue=0")
    cluster.ask("scontrol", "update", f"NodeName={node}", "State=DOWN", "Reason=test")
    outcome = launcher.finish()
    cluster.ask("scontrol", "update", f"NodeName={node}", "State=RESUME")

    assert outcome.statuses == ["ok", "failed", "failed"], outcome.out + outcome.err
    assert "SLURM takes no more jobs for now" in outcome.err
    assert outcome.results[1]["reason"].endswith("was preempted.")
    assert outcome.results[2]["reason"].endswith("was lost with its node.")
    assert [len(result["trials"]) for result in outcome.results] == [2, 1, 1]
    assert [result["trials"][0] for result in outcome.results] == first_trials
    assert len(faults()) == 7  # Two trials of each, and the second one again after the requeue.
    runs = runs_of(outcome.results[0]["campaign"])
    assert sorted(run.data.tags["result_id"] for run in runs) == sorted(result["id"] for result in outcome.results)


def test_a_job_on_another_cluster_is_followed_there_and_needs_no_route_to_what_is_downloaded(submit, cluster):
    Path("served").mkdir()
    write("served/a.h5ad", counts(300, 20))
    with serving("served", free_port(), cluster.prefix) as url:
        data = ["dataset=files", f"dataset.path={url}/plain/a.h5ad", "dataset.stream=false", "loader=anndata_backed"]
        assert submit("prepare", *data).finish().status == 0
        elsewhere = [f"+hydra.launcher.additional_parameters.{option}" for option in ("clusters=other", "hold=true")]
        assert submit(*SLURM, *data, *elsewhere, "detach=true").finish().status == 0
    assert not cluster.ask("squeue", "-h")
    assert "1 of 1 cases are still queued" in submit("sync", "out").finish().err
    cluster.ask("scontrol", "--cluster=other", "release", job_of(0))
    until(lambda: "COMPLETED" in cluster.ask("sacct", "--clusters=other", "-Xj", job_of(0)))
    [result] = submit("sync", "out", mlflow=True).finish().all_ok(1)
    assert result["host"]["memory_mb"] > 1000
    assert result["config"]["dataset"]["path"].startswith(url)


def test_accounting_tells_of_jobs_that_squeue_does_not_list(cluster, monkeypatch):
    """Here they are another user's to squeue. A site's hidden partitions and private data have the same effect."""
    array = cluster.ask("sbatch", "--parsable", "--hold", "--array=0-2", "--wrap=true")
    cluster.ask("scancel", f"{array}_1")
    for program in ("squeue", "sacct"):
        Path(program).write_text(f'#!/bin/sh\nexec {shlex.join(cluster.prefix)} {shutil.which(program)} "$@"\n')
        Path(program).chmod(0o755)
    monkeypatch.setenv("PATH", f"{Path.cwd()}:{os.environ['PATH']}")
    monkeypatch.setattr(os, "getuid", lambda: 65534)
    jobs = [f"{array}_{task}" for task in range(3)]
    assert not commands.queue(None)
    until(lambda: [is_alive(job, commands.queue(None, jobs)) for job in jobs] == [True, False, True], 30)
    cluster.cancel_all()


def test_prepare_is_a_cpu_job(submit, cluster):
    for_gpus = ["hardware=slurm_gpu", "hardware.qos=two", "+hydra.launcher.additional_parameters.gpus=1"]
    outcome = submit(
        "prepare", "dataset=tiny", *for_gpus, "hardware.prepare_partition=urgent", "data_dir=data"
    ).finish()
    assert (outcome.status, results_in(".")) == (0, [])
    assert "written in" in outcome.out
    job = cluster.ask("scontrol", "show", "job", outcome.err.split("job ")[1].partition(",")[0])
    assert "COMPLETED" in job
    assert "gpu:" not in job
    assert "QOS=normal" in job


@pytest.mark.parametrize(
    ("setting", "words"),
    [("hardware.partition=mian", "Did you mean main?"), ("hardware.timeout_min=500", "allows (120)")],
)
def test_what_the_partition_cannot_give_is_refused_before_submitting(submit, setting, words):
    assert submit(*SLURM, setting).finish().refused(words)
