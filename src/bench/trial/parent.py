"""Start a trial's processes on this machine, watch them, and end them."""

import ctypes
import os
import signal
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from multiprocessing.connection import wait
from typing import Any

import psutil

from bench.trial.monitors.monitor import Monitor
from bench.trial.server import CONTEXT
from bench.trial.spec import DONE, FAILED, READY, STARTED, STOPPED, Spec, TrialFailed

_LEAST_STARTUP_SECONDS = 120


@dataclass(frozen=True)
class Usage:
    metrics: dict[str, float]
    series: dict[str, list[float]]


def run_ranks(specs: Sequence[Spec], check_peers: Callable[[], None]) -> Usage:
    """Each rank leaves its record in the scratch folder. `check_peers` raises if a rank on another task has failed."""
    with ExitStack() as cleanup:
        children = []
        for spec in specs:
            children.append(_Child(spec))
            cleanup.callback(children[-1].end)
        timeout = specs[0].timeout_seconds
        _watch(children, READY, max(timeout, _LEAST_STARTUP_SECONDS), check_peers)
        monitor = Monitor(
            roots=[child.pid for child in children],
            server=psutil.Process(children[0].pid).ppid(),
            cpus=sorted({cpu for spec in specs for cpu in spec.cpus}),
            gpus=[child.said[READY] for child in children if child.said[READY]],
            own_bytes=lambda: sum(child.progress.value for child in children),
        )
        cleanup.callback(_kill, monitor.processes)
        _release(children)
        for event in (STARTED, STOPPED):
            _watch(children, event, timeout, check_peers, monitor)
            monitor.mark_window()
        _release(children)
        _watch(children, DONE, timeout, check_peers)
        return Usage(monitor.metrics(), monitor.columns())


class _Child:
    def __init__(self, spec: Spec) -> None:
        self.spec = spec
        self.said: dict[str, Any] = {}
        self.progress = CONTEXT.RawValue(ctypes.c_int64, 0)
        self.connection, theirs = CONTEXT.Pipe()
        self.process = CONTEXT.Process(target=_enter, args=(spec, dict(os.environ), theirs, self.progress))
        self.process.start()
        theirs.close()
        assert self.process.pid is not None
        self.pid = self.process.pid

    def listen(self) -> None:
        """Take in what it has said, and raise if it has failed."""
        with suppress(EOFError, ConnectionError):
            while self.connection.poll():
                event, value = self.connection.recv()
                self.said[event] = value
        if FAILED in self.said:
            raise self.failure(*self.said[FAILED])
        if (code := self.process.exitcode) is not None and DONE not in self.said:
            raise self.failure("failed", _cause_of_death(code))

    def failure(self, status: Any, reason: str) -> TrialFailed:
        request = self.spec.request
        return TrialFailed(status, f"Rank {request.rank}: {reason}" if request.world_size > 1 else reason)

    def end(self) -> None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self.pid, signal.SIGKILL)
        self.process.kill()
        self.process.join(10)  # A process stuck in a dead file system cannot be killed.
        self.connection.close()


def _enter(*arguments: Any) -> None:
    from bench.trial import child  # Not at the top: this side has no use for torch.

    child.main(*arguments)


def _watch(
    children: Sequence[_Child],
    event: str,
    timeout: float,
    check_peers: Callable[[], None],
    monitor: Monitor | None = None,
) -> None:
    """Return once every child has said `event`."""
    latest = dict.fromkeys(children, (-1, time.monotonic()))
    while True:
        for child in children:
            child.listen()
        awaited = [child for child in children if event not in child.said]
        if not awaited:
            return
        check_peers()
        for child in awaited:
            if child.progress.value != latest[child][0]:
                latest[child] = child.progress.value, time.monotonic()
            elif time.monotonic() - latest[child][1] > timeout:
                with suppress(ProcessLookupError):
                    os.kill(child.pid, signal.SIGUSR1)
                time.sleep(0.2)
                raise child.failure(
                    "timeout", f"No progress for {timeout:g} s. If it is only slow, raise timeout_seconds."
                )
        if monitor and not monitor.seconds_until_due():
            monitor.sample()
        handles = [handle for child in awaited for handle in (child.connection, child.process.sentinel)]
        wait(handles, monitor.seconds_until_due() if monitor else 0.1)


def _release(children: Sequence[_Child]) -> None:
    for child in children:
        with suppress(ConnectionError):  # The next watch will name the cause.
            child.connection.send(None)


def _kill(processes: set[psutil.Process]) -> None:
    """Also reaches a worker that has left its process group."""
    for process in processes:
        with suppress(psutil.Error):
            process.kill()


def _cause_of_death(code: int) -> str:
    if code >= 0:
        return f"The trial's process exited with status {code}."
    if code == -signal.SIGKILL:
        return "The trial's process was killed (SIGKILL), most likely because memory ran out."
    return f"The trial's process crashed: {signal.strsignal(-code)} ({signal.Signals(-code).name})."
