"""Measure one case on this machine: start a fresh process for each rank of each trial, and write the result.

Meanwhile the parent listens to those processes, monitors them, notices a hang, and ends them.
"""

import ctypes
import itertools
import os
import resource
import shutil
import signal
import time
import traceback
from collections.abc import Callable, Sequence
from contextlib import ExitStack, nullcontext, suppress
from dataclasses import replace
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

import psutil

from bench import allocation
from bench.cells.errors import InputError
from bench.cells.selection import Selection
from bench.contracts import Invalid, Unsupported
from bench.metrics import scoring
from bench.metrics.record import Record
from bench.plan.case import Case
from bench.results.claims import has_unsure_waiting
from bench.results.estimator import LEAST_ROUNDS
from bench.results.folder import INTERRUPTED, CaseFolder
from bench.results.schema import Result, Status, describe_job
from bench.stores.prepare import Prepared
from bench.system import host
from bench.system.console import explained, say
from bench.system.host import changed
from bench.trial import machine, page_cache
from bench.trial.host_limits import add_host_limits
from bench.trial.machine import measuring_alone
from bench.trial.monitor import Monitor
from bench.trial.page_cache import Evictor
from bench.trial.protocol import Event, Tasks, TrialFailed, TrialSpec, record_path
from bench.trial.server import CONTEXT, SERVER, ServerDied, last_error
from bench.workloads.base import model_of

_LEAST_STARTUP_SECONDS = 120


def run_case(build: Callable[[], Case], folder: CaseFolder, tasks: Tasks, working_dir: Path, *, by_turns: bool) -> None:
    """Run the trials that the case lacks, in `working_dir`, or `by_turns` only the next one.

    Whatever goes wrong becomes the result's status and reason.
    """
    result = folder.read()
    result.state, result.job_id = "running", folder.job_id
    result.status = result.reason = result.ended = None
    tasks.scratch.mkdir(exist_ok=True)
    try:
        if tasks.is_leader:
            folder.save_progress(result)
        if not tasks.gather("settled", result.settled, time_limit=False)[0]:
            _measure(build(), result, folder, tasks, working_dir, by_turns=by_turns)
        if result.has_all_trials:
            result.warnings = [warning for warning in result.warnings if warning != INTERRUPTED]
            result = result.ended_as("ok", None)
    except Exception as error:
        failure = tasks.share_failure(_as_failure(error, folder))
        result = result.ended_as(failure.status, failure.reason)
    finally:
        if tasks.n_tasks == 1:  # Otherwise other tasks may still read it, and it is removed when the job is collected.
            shutil.rmtree(tasks.scratch, ignore_errors=True)
    if tasks.is_leader and result.state == "ended":
        result.ended = result.ended or time.time()
        folder.save(result)


class RankProcess:
    """The parent's handle on one rank. `progress` is a counter that the rank raises as it delivers batches."""

    def __init__(self, spec: TrialSpec, process: BaseProcess, connection: Connection, progress: ctypes.c_int64) -> None:
        assert process.pid is not None
        self.pid = process.pid
        self.spec = spec
        self.process = process
        self.connection = connection
        self.progress = progress
        self.events: dict[Event, Any] = {}
        self._last_progress = progress.value
        self._last_active = time.monotonic()

    def listen(self) -> None:
        """Take in the events that it has sent, and raise if it has failed."""
        exit_code = self.process.exitcode
        with suppress(EOFError, ConnectionError):
            while self.connection.poll():
                event, value = self.connection.recv()
                self.events[event] = value
        if Event.FAILED in self.events:
            raise self._failure(*self.events[Event.FAILED])
        if exit_code is not None and Event.DONE not in self.events:
            raise self._failure("failed", self._cause_of_death(exit_code))

    def note_activity(self) -> None:
        self._last_progress = self.progress.value
        self._last_active = time.monotonic()

    def raise_if_hung(self, timeout: float) -> None:
        if self.progress.value != self._last_progress:
            self.note_activity()
        elif time.monotonic() - self._last_active > timeout:
            with suppress(ProcessLookupError):
                os.kill(self.pid, signal.SIGUSR1)  # It writes its stack to the log.
            time.sleep(0.2)
            raise self._failure("timeout", f"No progress for {timeout:g} s. If it is only slow, raise timeout_seconds.")

    def release(self) -> None:
        """Answer the event that it is waiting on."""
        with suppress(ConnectionError):  # The next `listen` will name the cause.
            self.connection.send(None)

    def end(self) -> None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self.pid, signal.SIGKILL)
        self.process.kill()
        self.process.join(10)  # A process stuck in a dead file system cannot be killed.
        self.connection.close()

    def _failure(self, status: Status, reason: str) -> TrialFailed:
        request = self.spec.request
        return TrialFailed(status, f"Rank {request.rank}: {reason}" if request.world_size > 1 else reason)

    def _cause_of_death(self, exit_code: int) -> str:
        if Event.READY not in self.events:  # It may have died before it had a log, and so printed to the server's.
            output = SERVER.take_output()
            CaseFolder(self.spec.log.parent).add_to_log(output)
            if error := last_error(output):
                return f"The trial's process could not start: {error}"
        if exit_code >= 0:
            return f"The trial's process exited with status {exit_code}."
        if exit_code == -signal.SIGKILL:
            return "The trial's process was killed (SIGKILL), most likely because memory ran out."
        return f"The trial's process crashed: {signal.strsignal(-exit_code)} ({signal.Signals(-exit_code).name})."


def supervise(ranks: Sequence[RankProcess], tasks: Tasks) -> Monitor:
    """Follow the ranks until they are done, and return the monitor that saw what they used."""
    timeout = ranks[0].spec.timeout_seconds
    _wait_for(Event.READY, ranks, tasks, max(timeout, _LEAST_STARTUP_SECONDS))
    monitor = Monitor(
        roots=[rank.pid for rank in ranks],
        server=psutil.Process(ranks[0].pid).ppid(),
        cpus=sorted({cpu for rank in ranks for cpu in rank.spec.cpus}),
        gpus=[rank.events[Event.READY] for rank in ranks if rank.events[Event.READY]],
        own_bytes=lambda: sum(rank.progress.value for rank in ranks),
    )
    try:
        for rank in ranks:
            rank.release()
        for event in (Event.STARTED, Event.STOPPED):
            _wait_for(event, ranks, tasks, timeout, monitor)
            monitor.mark_window()
        for rank in ranks:
            rank.release()
        _wait_for(Event.DONE, ranks, tasks, timeout)
    finally:
        for process in monitor.processes:  # This also reaches a worker that has left its process group.
            with suppress(psutil.Error):
                process.kill()
    return monitor


def _measure(
    case: Case, result: Result, folder: CaseFolder, tasks: Tasks, working_dir: Path, *, by_turns: bool
) -> None:
    node = machine.node_limits(case, tasks)
    earlier_host, result.host = result.host, host.describe(node)
    result.commit = host.commit()
    if case.data.outline.fingerprint != result.dataset.fingerprint:
        raise InputError("The dataset's files changed after this case was planned. Run the command again.")
    if describe_job(case.job) != result.conditions.job:
        raise InputError("The file of genes changed after this case was planned. Run the command again.")

    SERVER.start(case.preload)
    ranks = tasks.ranks(case.hardware.ranks)
    ranks_per_node = case.hardware.ranks_per_node
    gpus = machine.usable_gpus(case, needed=len(ranks))
    if gpus:
        result.host["gpu"] = gpus[0]
    if any(earlier_host.get(key) != result.host.get(key) for key in ("cpu", "cpus", "gpu")):
        result.forget_trials()  # It was resumed or requeued on another kind of machine.
    del result.trials[result.most_trials - 1 :]  # If it was stopped just after its last trial, that runs again.
    case = case.on(node, gpu=bool(gpus))
    prepared = machine.place_store(case)
    cache_state = machine.page_cache_to_attempt(case, prepared, node)
    selection = Selection(prepared.source, case.request.job)
    selection.check()
    scoring.add_conditions(result, case, selection)
    with suppress(ValueError, OSError):  # Each open file and each tensor from a worker takes a descriptor.
        _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))

    def spec(trial: int, rank: int, scratch: Path) -> TrialSpec:
        request = replace(
            case.request,
            seed=case.trial_seed(trial),
            rank=rank,
            device=machine.device_of(case, rank),
            artifacts=folder.artifacts(trial, rank),
            # One of its own, so that the trial pays for reading the job's columns.
            selection=Selection(prepared.source, case.request.job) if case.request.job.parts else None,
        )
        return TrialSpec(
            open_epochs=case.open_epochs,
            preload=case.preload,
            code=case.code,
            build_folders=tuple(SERVER.build_folders),
            stored=prepared.stored,
            request=request,
            window=case.window,
            warmup_seconds=case.warmup_seconds,
            model=model_of(case.workload),
            output=case.output,
            step_ms=case.settings.step_ms,
            cold=cache_state == "cold",
            holds_dataset=case.loader is not None and case.loader.holds_dataset(),
            fresh_batches=case.loader is not None and case.loader.fresh_batches,
            cpus=machine.cpus_of(case, rank, tasks),
            one_node=case.hardware.nodes == 1,
            timeout_seconds=case.settings.timeout_seconds,
            working_dir=working_dir,
            command_dir=Path.cwd(),
            scratch=scratch,
            log=folder.log,
        )

    with measuring_alone() if tasks.is_leader else nullcontext():
        result.started = (by_turns and result.started) or time.time()
        if cache_state == "warm":
            page_cache.warm(prepared.stored.paths)
        if tasks.is_leader:
            folder.save_progress(result)
        n_before = len(result.trials)
        for attempt in itertools.count():
            is_done = result.has_all_trials or (by_turns and len(result.trials) > n_before)
            # The leader says which trial is next, since it has the results. Staging and auditing take their time.
            trial = tasks.gather(f"start{attempt}", None if is_done else len(result.trials), time_limit=False)[0]
            if trial is None:
                break
            scratch = tasks.scratch / f"attempt{attempt}"
            scratch.mkdir(exist_ok=True)
            evictor = None
            if cache_state == "out_of_core":  # Each task sees only its own reads, and a node's tasks share its cache.
                evictor = Evictor(prepared.stored.paths, prepared.epoch_bytes * len(ranks) // ranks_per_node)
            monitor = _run_trial([spec(trial, rank, scratch) for rank in ranks], tasks, evictor, result)
            usages = tasks.gather(f"usage{attempt}", monitor.metrics())
            if tasks.is_leader:
                records = [Record.load(record_path(scratch, rank)) for rank in range(case.hardware.ranks)]
                shutil.rmtree(scratch, ignore_errors=True)
                if trial == attempt == 0 and any(record.compiled for record in records):
                    continue  # That is paid once after installing, and not by each job. So the trial runs again.
                scoring.add_trial(result, case, selection, records, usages, folder.artifacts(trial, 0))
                result.trials[-1].round = f"{result.campaign}/{trial}" if by_turns else None
                scoring.save_arrays(folder.trial_arrays(trial), records, monitor.columns())
                _summarise(result, case, prepared, node, cache_state)
                add_host_limits(result, case, prepared, ranks)
                if case.settings.repeats is None and not by_turns:  # Alone, only its waiting can be open.
                    result.settled = trial + 1 >= LEAST_ROUNDS and not has_unsure_waiting(result)
                folder.save_progress(result)
                say(".", end="")
        result.ended = time.time()


def _run_trial(specs: Sequence[TrialSpec], tasks: Tasks, evictor: Evictor | None, result: Result) -> Monitor:
    """Run this task's ranks to their end. Each leaves a record in the scratch folder. `result` gets the versions."""
    with ExitStack() as cleanup:
        environment = dict(os.environ) | SERVER.variables
        if evictor:
            environment |= cleanup.enter_context(evictor).environment
        processes = []
        for spec in specs:
            ours, theirs = CONTEXT.Pipe()
            progress = CONTEXT.RawValue(ctypes.c_int64, 0)
            with theirs:
                process = SERVER.fork(_enter_child, spec, environment, theirs, progress)
            processes.append(RankProcess(spec, process, ours, progress))
            cleanup.callback(processes[-1].end)
        try:
            monitor = supervise(processes, tasks)
        finally:  # A case that fails records its code too.
            versions = processes[0].events.get(Event.VERSIONS, {})
            result.versions = versions | result.versions if result.trials else versions
    if names := changed(result.versions, versions):
        raise InputError(f"The code of {', '.join(names)} changed between its trials. To start over, add resume=true.")
    return monitor


def _enter_child(*arguments: Any) -> None:
    from bench.trial import child  # Not at the top, because the parent has no use for torch.

    child.main(*arguments)


def _summarise(result: Result, case: Case, prepared: Prepared, node: allocation.Limits, cache_state: str) -> None:
    read_share = scoring.disk_read_share(result, prepared)
    reached = "remote" if case.streams else page_cache.reached(cache_state, read_share, prepared.stored.paths[0])
    if cache_state == "out_of_core" and result.conditions.holds_dataset:  # Only its first epoch had to read.
        reached = cache_state
    result.conditions.page_cache = reached
    scoring.summarise_case(result, case, prepared, node, cache_state)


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
        case ServerDied():
            folder.add_to_log(str(error))
            cause = last_error(str(error)) or "it gave no reason"
            return TrialFailed("failed", f"The process that imports torch for the trials died: {cause}")
    folder.add_to_log("".join(traceback.format_exception(error)))
    return TrialFailed("failed", explained(error))


def _wait_for(
    event: Event, ranks: Sequence[RankProcess], tasks: Tasks, timeout: float, monitor: Monitor | None = None
) -> None:
    """Return once every rank has sent `event`, and meanwhile let the monitor take its samples."""
    for rank in ranks:
        rank.note_activity()
    while True:
        for rank in ranks:
            rank.listen()
        awaited = [rank for rank in ranks if event not in rank.events]
        if not awaited:
            return
        tasks.raise_if_one_failed()
        for rank in awaited:
            rank.raise_if_hung(timeout)
        if monitor and not monitor.seconds_until_due():
            monitor.sample()
        handles = [handle for rank in awaited for handle in (rank.connection, rank.process.sentinel)]
        wait(handles, monitor.seconds_until_due() if monitor else 0.1)
