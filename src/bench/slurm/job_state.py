"""Whether a job is still alive, and if not, what became of it."""

from dataclasses import dataclass
from pathlib import Path

from bench.results.schema import Status
from bench.slurm import commands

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


@dataclass(frozen=True)
class Fate:
    """`imposed` tells that the scheduler ended the job, which outranks whatever the job made of that itself."""

    status: Status
    reason: str
    imposed: bool


def is_alive(job_id: str, queue: dict[str, tuple[str, str]]) -> bool:
    return job_id in queue and queue[job_id][0] not in _ENDED


def fate(job_id: str, queue: dict[str, tuple[str, str]], logs: Path) -> Fate:
    text = "".join(file.read_text(errors="replace")[-20_000:] for file in sorted(logs.glob("*_log.*"))).strip()
    state = queue[job_id][0] if job_id in queue else commands.accounted_state(job_id)
    state = state or next((state for sign, state in _IN_LOG.items() if sign in text), None)
    if state in _CAUSES:
        status, cause = _CAUSES[state]
        return Fate(status, f"SLURM job {job_id} {cause}", imposed=True)
    if not text:
        cause = "was cancelled before it started, or its node cannot write to this folder: it left no log."
    elif ": Killed" in text:
        cause = "was killed (SIGKILL)."
    else:
        cause = f"ended without a result. Its log in {logs} ends: {text.splitlines()[-1][:200]}"
    return Fate("failed", f"SLURM job {job_id} {cause}", imposed=False)
