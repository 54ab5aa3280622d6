"""Follow jobs to their end: whether one is still alive, what became of it, and closing its case."""

import math
import shutil
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from bench.cells.errors import InputError
from bench.results.folder import SCRATCH, CaseFolder, find_cases
from bench.results.schema import Result, Status
from bench.slurm import commands
from bench.slurm.commands import Queue
from bench.system.console import say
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
_MOST_SILENT_SECONDS = 600
_LONGEST_POLL_SECONDS = 15
# A job that is pending for one of these reasons waits only for the campaign itself.
_ORDINARY_WAITS = frozenset({"None", "Dependency", "JobArrayTaskLimit", "BeginTime"})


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


def watch_queue(root: Path, job_ids: Sequence[str]) -> Iterator[Queue]:
    """Yield the queue again and again, ever less often. A controller that restarts is waited for, but not for ever."""
    started = last_answer = time.monotonic()
    while True:
        try:
            queue = commands.queue(cluster_of(root), job_ids)
        except commands.SlurmUnreachable:
            if time.monotonic() - last_answer > _MOST_SILENT_SECONDS:
                raise
        else:
            last_answer = time.monotonic()
            yield queue
        minutes_waited = (time.monotonic() - started) / 60
        time.sleep(min(1 + minutes_waited, _LONGEST_POLL_SECONDS))


def job_ids_of(folders: Sequence[CaseFolder]) -> list[str]:
    return [job_id for folder in folders if (job_id := folder.job_id)]


def follow(root: Path, folders: Sequence[CaseFolder]) -> Iterator[CaseFolder]:
    """Wait for these cases' jobs, and yield each case once it is collected."""
    waiting = list(folders)
    reasons_told = set(_ORDINARY_WAITS)
    queues = watch_queue(root, job_ids_of(folders))
    while waiting:
        queue = next(queues)
        for folder in collect_ended(waiting, queue):
            waiting.remove(folder)
            yield folder
        for folder in waiting:
            entry = queue.get(folder.job_id or "")
            is_waiting = entry and (entry.state == "PENDING" or entry.reason == commands.ONLY_ACCOUNTED)
            if entry and is_waiting and entry.reason not in reasons_told:
                reasons_told.add(entry.reason)
                say(f"Waiting in the queue ({entry.reason})")


def collect_ended(folders: Sequence[CaseFolder], queue: Queue) -> list[CaseFolder]:
    """Complete the result of each case whose job is gone, and return those cases."""
    gone = [folder for folder in folders if folder.job_id and not has_live_job(folder, queue)]
    for folder in gone:
        _explain_failure(folder, queue)
        for scratch in folder.path.glob(f"{SCRATCH}*"):
            shutil.rmtree(scratch, ignore_errors=True)
    # Only now do all of them have an end time.
    started_in = {root: _started_cases(root) for root in {folder.campaign_root for folder in gone}}
    for folder in gone:
        result = folder.read()
        if result.collected:  # Another `bench sync` was quicker.
            continue
        result.collected = True
        result.job_id = folder.job_id
        result.overlapping_jobs = sum(_overlap(result, other) for other in started_in[folder.campaign_root])
        if result.overlapping_jobs and result.status == "ok":
            result.warnings.append(
                "Other jobs of this campaign ran beside it, and may have shared its storage. Use hardware.max_jobs=1."
            )
        folder.save(result)
    return gone


def _explain_failure(folder: CaseFolder, queue: Queue) -> None:
    """Give a case the reason why its job ended, if it left no result or the scheduler ended it."""
    result = folder.read()
    if result.status == "ok" or result.collected or folder.job_id is None:
        return
    ending = how_it_ended(folder.job_id, queue, folder.campaign_root / LOGS / folder.job_id)
    if ending.by_scheduler or not folder.ended:
        folder.end_without_result(ending.status, ending.reason)


def _started_cases(root: Path) -> list[Result]:
    results = []
    for folder in find_cases([root]):
        with suppress(InputError):
            results.append(folder.read())
    return [result for result in results if result.started]


def _overlap(result: Result, other: Result) -> bool:
    """Whether another job of the campaign was measuring at some moment when this one was."""
    if other.campaign != result.campaign or other.job_id == result.job_id or not (result.started and other.started):
        return False
    return other.started < (result.ended or math.inf) and result.started < (other.ended or math.inf)
