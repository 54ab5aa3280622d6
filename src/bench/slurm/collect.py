"""Close the cases whose jobs have left the queue, whatever became of them."""

import math
import shutil
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from bench.cells.errors import InputError
from bench.results.folder import SCRATCH, CaseFolder, find_cases
from bench.results.schema import Result
from bench.slurm import commands
from bench.slurm.commands import Queue
from bench.slurm.job_state import LOGS, cluster_of, has_live_job, how_it_ended
from bench.system.console import say

_MOST_SILENT_SECONDS = 600
_LONGEST_POLL_SECONDS = 15
# A job that is pending for one of these reasons waits only for the campaign itself.
_ORDINARY_WAITS = frozenset({"None", "Dependency", "JobArrayTaskLimit", "BeginTime"})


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
