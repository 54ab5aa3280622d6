"""Supervise a trial's processes from their parent: listen to them, monitor them, notice a hang, and end them."""

import ctypes
import os
import signal
import time
from collections.abc import Sequence
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import Any

import psutil

from bench.results.folder import CaseFolder
from bench.results.schema import Status
from bench.trial.monitors.monitor import Monitor
from bench.trial.server import SERVER, last_error
from bench.trial.spec import Event, TrialFailed, TrialSpec
from bench.trial.tasks import Tasks

_LEAST_STARTUP_SECONDS = 120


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
