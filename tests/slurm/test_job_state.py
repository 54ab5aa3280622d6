"""Ends that the test cluster cannot bring about, from what SLURM says of them."""

import os
from pathlib import Path

import pytest

from bench.results.folder import CaseFolder
from bench.slurm import commands
from bench.slurm.job_state import how_it_ended, is_alive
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
