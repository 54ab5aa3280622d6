"""Whether a job is still alive, and if not, what became of it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from bench.cells.errors import InputError
from bench.results.folder import CaseFolder
from bench.results.schema import Status
from bench.slurm import commands
from bench.slurm.commands import Queue
from bench.system.disk import write_atomically

LOGS = ".submitit"
_CLUSTER = "cluster"
_ACCOUNTING_LAG_SECONDS = 60
_CAUSES: dict[str, tuple[Status, str]] = {
    "CANCELLED": ("failed", "was cancelled."),
    "TIMEOUT": ("timeout", "reached its time limit. Raise hardware.timeout_min."),
    "DEADLINE": ("timeout", "reached its deadline."),
    "OUT_OF_MEMORY": ("failed", "ran out of memory. Raise hardware.mem_gb."),
    "PREEMPTED": ("failed", "was preempted."),
    "NODE_FAIL": ("failed", "was lost with its node."),
    "BOOT_FAIL": ("failed", "was lost with its node."),
}
_ENDED = {*_CAUSES, "COMPLETED", "FAILED"}
# What slurmstepd writes to a job's log, for when neither the queue nor accounting remembers it. The first match wins.
_IN_LOG = {
    "DUE TO TIME LIMIT": "TIMEOUT",
    "DUE TO PREEMPTION": "PREEMPTED",
    "DUE TO NODE FAILURE": "NODE_FAIL",
    "oom-kill": "OUT_OF_MEMORY",
    "oom_kill": "OUT_OF_MEMORY",
    "*** JOB ": "CANCELLED",
}
_LOG_TAIL = 20_000  # Characters.


@dataclass(frozen=True)
class Ending:
    """If the scheduler ended the job, that explains more than whatever the job made of it itself."""

    status: Status
    reason: str
    by_scheduler: bool


def cluster_of(root: Path) -> str | None:
    """The cluster to which the campaign in this folder submitted, if it named one."""
    file = root / LOGS / _CLUSTER
    return (file.read_text() or None) if file.exists() else None


def record_cluster(root: Path, cluster: str | None) -> None:
    (root / LOGS).mkdir(exist_ok=True)
    write_atomically(root / LOGS / _CLUSTER, cluster or "")


def ask_queue(root: Path, job_ids: Sequence[str]) -> Queue:
    try:
        return commands.queue(cluster_of(root), job_ids)
    except commands.SlurmUnreachable as error:
        raise InputError(f"Cannot ask SLURM about this campaign's jobs: {error}.") from None


def is_alive(job_id: str, queue: Queue, *, age_seconds: float = math.inf, has_result: bool = False) -> bool:
    """Whether a job that was submitted `age_seconds` ago may still be queued or running."""
    if job_id not in queue:  # squeue may hide it, and accounting hears of a job some seconds late.
        return not has_result and age_seconds <= _ACCOUNTING_LAG_SECONDS
    if has_result and queue[job_id].reason == commands.ONLY_ACCOUNTED:  # Accounting can miss a job's end for good.
        return False
    return queue[job_id].state not in _ENDED


def has_live_job(folder: CaseFolder, queue: Queue) -> bool:
    if not (job_id := folder.job_id):
        return False
    return is_alive(job_id, queue, age_seconds=folder.seconds_since_submitted, has_result=folder.ended)


def how_it_ended(job_id: str, queue: Queue, logs: Path) -> Ending:
    """For a job that is not ok. If SLURM no longer knows it, its log is read."""
    text = "".join(file.read_text(errors="replace")[-_LOG_TAIL:] for file in sorted(logs.glob("*_log.*"))).strip()
    logged = next((state for phrase, state in _IN_LOG.items() if phrase in text), None)
    state = queue[job_id].state if job_id in queue else logged
    if state in _CAUSES:
        status, cause = _CAUSES[state]
        return Ending(status, f"SLURM job {job_id} {cause}", by_scheduler=True)
    if not text:
        cause = "was cancelled before it started, or its node cannot write to this folder: it left no log."
    elif ": Killed" in text:
        cause = "was killed (SIGKILL)."
    else:
        cause = f"ended without a result. Its log in {logs} ends: {text.splitlines()[-1][:200]}"
    return Ending("failed", f"SLURM job {job_id} {cause}", by_scheduler=False)
