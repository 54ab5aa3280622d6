"""Ends that the test cluster cannot bring about, from what SLURM says of them."""

import os
from pathlib import Path

import pytest

from bench.results.folder import CaseFolder
from bench.slurm import commands
from bench.slurm.job_state import how_it_ended, is_alive
from support.results import made_up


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
    monkeypatch.setattr(commands, "queue", dict)
    with monkeypatch.context() as colleague:
        colleague.setattr(os, "getuid", lambda: 12345)
        assert bench("sync", ".").statuses == []
    assert bench("sync", ".").statuses == ["failed"]


def test_accounting_is_asked_once_the_queue_has_forgotten(monkeypatch):
    Path("sacct").write_text("#!/bin/sh\necho 'CANCELLED by 1000'\n")
    Path("sacct").chmod(0o755)
    monkeypatch.setenv("PATH", str(Path.cwd()))
    assert commands.accounted_state("7") == "CANCELLED"
    assert how_it_ended("7", {}, Path()).reason == "SLURM job 7 was cancelled."
