"""Close the cases whose jobs have ended, whatever became of them."""

import math
import shutil
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress

from bench.console import say
from bench.contracts import InputError
from bench.results.folder import CaseFolder, find_cases
from bench.slurm import commands
from bench.slurm.job_state import fate, is_alive

LOGS = ".submitit"
_PATIENCE_SECONDS = 600
_LONGEST_POLL_SECONDS = 15

type Queue = dict[str, tuple[str, str]]


def poll(done: Callable[[Queue], bool]) -> None:
    """Look at the queue, ever less often, until `done`. A controller that restarts is waited for, but not for ever."""
    started = answered = time.monotonic()
    while True:
        try:
            queue, answered = commands.queue(), time.monotonic()
        except commands.SlurmUnreachable:
            if time.monotonic() - answered > _PATIENCE_SECONDS:
                raise
        else:
            if done(queue):
                return
        time.sleep(min(1 + (time.monotonic() - started) / 60, _LONGEST_POLL_SECONDS))


def follow(folders: Sequence[CaseFolder], on_end: Callable[[CaseFolder], None]) -> None:
    waiting, told = list(folders), {"None", "Dependency", "JobArrayTaskLimit", "BeginTime"}

    def done(queue: Queue) -> bool:
        for folder in close_ended(waiting, queue):
            waiting.remove(folder)
            on_end(folder)
        for state, reason in (queue.get(folder.job_id or "", ("", "")) for folder in waiting):
            if state == "PENDING" and reason not in told:
                told.add(reason)
                say(f"Waiting in the queue ({reason})")
        return not waiting

    poll(done)


def close_ended(folders: Sequence[CaseFolder], queue: Queue) -> Iterator[CaseFolder]:
    """Yield each case whose job is gone, with a result that says why if it left none, and how many jobs overlapped."""
    gone = [folder for folder in folders if folder.job_id and not is_alive(folder.job_id, queue)]
    for folder in gone:
        result, job_id = folder.read(), folder.job_id or ""
        if result.status != "ok" and result.overlapping_jobs is None:
            outcome = fate(job_id, queue, folder.campaign_root / LOGS / job_id)
            if outcome.imposed or not folder.ended:
                folder.end_without_result(outcome.status, outcome.reason)
        for scratch in folder.path.glob(".scratch*"):
            shutil.rmtree(scratch, ignore_errors=True)

    spans = {root: _spans(find_cases([root])) for root in {folder.campaign_root for folder in gone}}
    for folder in gone:
        result = folder.read()
        if result.overlapping_jobs is None:
            start, end = result.started or math.inf, result.ended or math.inf
            others = [
                span
                for key, span in spans[folder.campaign_root].items()
                if key[0] == result.campaign and key[1] != result.key
            ]
            result.job_id, result.overlapping_jobs = folder.job_id, sum(a < end and start < b for a, b in others)
            if result.overlapping_jobs and result.status == "ok":
                result.warnings.append(
                    "Other jobs of this campaign ran beside it, and may have shared its storage. "
                    "Use hardware.max_jobs=1."
                )
            folder.save(result)
        yield folder


def _spans(folders: Sequence[CaseFolder]) -> dict[tuple[str, str], tuple[float, float]]:
    spans = {}
    for folder in folders:
        with suppress(InputError):
            result = folder.read()
            if result.started:
                spans[result.campaign, result.key] = result.started, result.ended or math.inf
    return spans
