"""Measure one case on this machine, and write its result."""

import resource
import shutil
import time
import traceback
from collections.abc import Callable
from contextlib import nullcontext, suppress

from bench import host
from bench.case import Case
from bench.console import one_line, say
from bench.contracts import InputError, Invalid, Unsupported
from bench.metrics.record import Record
from bench.results.folder import CaseFolder
from bench.results.schema import Result
from bench.trial import page_cache, scoring
from bench.trial.lock import measuring_alone
from bench.trial.parent import run_ranks
from bench.trial.setup import Setup, node_limits, set_up
from bench.trial.spec import TrialFailed, record_path
from bench.trial.tasks import Team


def run_case(build: Callable[[], Case], folder: CaseFolder, team: Team) -> None:
    """Whatever goes wrong becomes the result's status and reason."""
    result = folder.read()
    result.trials, result.audit, result.warnings = [], {}, []  # A requeued job starts afresh.
    result.job_id = folder.job_id
    team.folder.mkdir(exist_ok=True)
    try:
        _measure(build(), result, folder, team)
        result.status, result.reason = "ok", None
    except Exception as error:
        failure = team.fail(_as_failure(error, folder))
        result.status, result.reason = failure.status, failure.reason
    finally:
        if team.n_tasks == 1:  # Other tasks may still be reading it, so theirs is removed when the job is collected.
            shutil.rmtree(team.folder, ignore_errors=True)
    if team.leads:
        result.ended = result.ended or time.time()
        folder.save(result)


def _measure(case: Case, result: Result, folder: CaseFolder, team: Team) -> None:
    node = node_limits(case, team)
    result.host, result.versions = host.describe(node), host.versions(case.loader.requires)
    result.commit = host.commit()
    if case.data.outline.fingerprint != result.dataset.fingerprint:
        raise InputError("The dataset's files changed after this case was planned. Run the command again.")
    setup = set_up(case, node, team)
    scoring.note_conditions(result, setup)
    with suppress(ValueError, OSError):  # Each open part and each tensor from a worker takes a descriptor.
        resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)

    with measuring_alone() if team.leads else nullcontext():
        result.started = time.time()
        if setup.cache == "warm":
            page_cache.warm(setup.prepared.stored.paths)
        for trial in range(case.settings.repeats):
            if team.leads:
                folder.save_progress(result)
            _run_trial(trial, setup, result, folder, team)
        result.ended = time.time()
        if team.leads:
            scoring.add_ceilings(result, setup)
    if team.leads:
        scoring.conclude(result, setup)


def _run_trial(trial: int, setup: Setup, result: Result, folder: CaseFolder, team: Team) -> None:
    team.gather(f"start{trial}", patient=True)  # Staging and auditing take as long as they take.
    scratch = team.folder / f"trial{trial}"
    scratch.mkdir(exist_ok=True)
    usage = run_ranks([setup.spec(trial, rank, scratch, folder) for rank in setup.ranks], team.check)
    usages = team.gather(f"usage{trial}", usage.metrics)
    if team.leads:
        records = [Record.load(record_path(scratch, rank)) for rank in range(setup.case.hardware.ranks)]
        shutil.rmtree(scratch, ignore_errors=True)
        scoring.add_trial(result, setup, records, usages)
        scoring.add_reported(result, folder.artifacts(trial, 0))
        scoring.save_arrays(folder.trial_arrays(trial), records, usage.series)
        say(".", end="")


def _as_failure(error: Exception, folder: CaseFolder) -> TrialFailed:
    match error:
        case TrialFailed():
            return error
        case Unsupported():
            return TrialFailed("skipped", str(error))
        case Invalid():
            return TrialFailed("invalid", str(error))
        case InputError():
            return TrialFailed("failed", str(error))
    with folder.log.open("a") as log:
        traceback.print_exception(error, file=log)
    return TrialFailed("failed", one_line(error))
