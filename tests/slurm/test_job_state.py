"""Ends that the test cluster cannot bring about, from what SLURM says of them."""

import itertools
import os
import time
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import submitit
from submitit.core.utils import FailedJobError

from bench.campaign.planning import plan_in_folder
from bench.plan.campaign import Plan, Resources
from bench.results.folder import CaseFolder
from bench.slurm import collect, commands
from bench.slurm.collect import how_it_ended, is_alive
from bench.slurm.runner import SlurmRunner
from support.planning import planned
from support.results import made_up, saved


@pytest.mark.parametrize(
    ("state", "log", "words"),
    [
        ("OUT_OF_MEMORY", "", "hardware.mem_gb"),
        ("PREEMPTED", "", "preempted"),
        ("NODE_FAIL", "", "node"),
        ("FAILED", "srun: error: node1: task 0: Killed", "SIGKILL"),
        ("FAILED", "bash: module: command not found", "module: command not found"),
        (
            None,
            "slurmstepd: error: *** JOB 7 ON n1 CANCELLED AT 2026-01-01T00:00:00 DUE TO TIME LIMIT ***",
            "time limit",
        ),
        (None, "slurmstepd: error: Detected 1 oom_kill event in StepId=7.0.", "out of memory"),
        (None, "", "cancelled before it started"),
    ],
)
def test_a_dead_job_gets_its_reason_with_or_without_a_record_of_it(state, log, words, monkeypatch):
    monkeypatch.setenv("PATH", "")
    Path("7_0_log.out").write_text(log)
    queue = {"7": commands.QueueEntry(state, "None")} if state else {}
    assert not is_alive("7", queue)
    assert words in how_it_ended("7", queue, Path()).reason


def test_a_colleagues_job_is_not_given_up_for_being_absent_from_ones_own_queue(bench, monkeypatch):
    folder = CaseFolder(Path("0").absolute())
    folder.begin(made_up([], status=None, state="queued", collected=False))
    folder.record_job("7")
    monkeypatch.setattr(commands, "queue", lambda *_: {})
    assert bench("sync", ".").statuses == []  # Accounting may not have heard of it yet.
    os.utime("0/job_id", (0, 0))
    with monkeypatch.context() as colleague:
        colleague.setattr(os, "getuid", lambda: 12345)
        assert bench("sync", ".").statuses == []
    assert bench("sync", ".").statuses == ["failed"]


def test_a_cluster_without_accounting_still_has_a_queue(monkeypatch):
    for program, script in {"squeue": "echo '7|RUNNING|None'", "sacct": "echo storage is disabled >&2; exit 1"}.items():
        Path(program).write_text(f"#!/bin/sh\n{script}\n")
        Path(program).chmod(0o755)
    monkeypatch.setenv("PATH", str(Path.cwd()))
    assert commands.queue(None, ["7", "8"]) == {"7": ("RUNNING", "None")}


def test_a_requeued_job_takes_back_the_failure_that_it_wrote_as_it_was_ended():
    failed, ok = saved(".", [made_up([5], status=status, collected=False) for status in ("failed", "ok")])
    for folder in (failed, ok):
        folder.reopen()
    assert (failed.ended, failed.read().rates, ok.ended) == (False, [5], True)


@pytest.fixture
def new_job(monkeypatch):
    """Job 7, which sbatch takes and no other command has heard of. It ends well at the third look at the queue."""
    result = Path("7_result.pkl")
    paths = SimpleNamespace(result_pickle=result, stdout="7_log.out", folder=Path())
    job = SimpleNamespace(job_id="7", paths=paths, result=lambda: None)
    looks = itertools.count(1)

    def queue(*_):
        if next(looks) == 3:
            result.touch()
        return {}

    def submit_array(_, calls):
        if calls == ["measure"] and not result.exists():
            raise FailedJobError("QOSMaxSubmitJobPerUserLimit")
        return [job]

    monkeypatch.setattr(commands, "queue", queue)
    monkeypatch.setattr(commands, "partition", lambda *_: commands.Partition(4, None, None))
    monkeypatch.setattr(submitit.SlurmExecutor, "affinity", lambda *_: 2)
    monkeypatch.setattr(submitit.SlurmExecutor, "submit_array", submit_array)
    monkeypatch.setattr(time, "sleep", lambda _: None)
    [case] = planned("dataset=tiny", "loader=direct", f"data_dir={Path('data').absolute()}")
    queued = case.result.model_copy(update={"collected": False})
    case = replace(case, result=queued, runner="slurm", resources=Resources(1, 1, 1))
    plan = Plan((case,), Path.cwd(), root_is_fixed=True)
    return SlurmRunner(lambda *_: "measure", lambda *_: "take turns", lambda _: "prepare"), plan


def test_preparing_waits_for_a_job_that_slurm_does_not_list_yet(new_job):
    runner, plan = new_job
    assert runner.prepare(plan) is None


def test_cases_wait_for_room_that_a_job_takes_which_slurm_does_not_list_yet(new_job, monkeypatch):
    runner, plan = new_job
    folder = plan.folder(plan.cases[0])
    folder.begin(plan.cases[0].result)
    monkeypatch.setattr(collect, "follow", lambda _, folders: folders)
    runner.start(plan)
    assert folder.job_id is None
    assert list(runner.finish(plan)) == [folder]


def test_resuming_leaves_a_job_alone_that_slurm_does_not_list_yet(new_job):
    _, plan = new_job
    folder = CaseFolder(plan.root / "0")
    folder.begin(plan.cases[0].result)
    folder.record_job("7")
    assert plan_in_folder(plan.cases, plan.root, {}, root_is_fixed=True).live_jobs == ("7",)
    os.utime("0/job_id", (0, 0))
    assert plan_in_folder(plan.cases, plan.root, {}, root_is_fixed=True).live_jobs == ()
