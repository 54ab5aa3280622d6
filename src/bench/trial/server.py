"""The fork server: it has imported the libraries and done nothing else, so it starts a fresh process in 40 ms."""

import json
import multiprocessing
import multiprocessing.forkserver
import os
import signal
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import IO, Any

CONTEXT = multiprocessing.get_context("forkserver")
_ALWAYS_PRELOADED = ("bench.trial.child", "bench.cells.columns")


class ServerDied(Exception):
    """The message is what the server printed."""


class ForkServer:
    """multiprocessing has one fork server for each process, so use the instance `SERVER`."""

    def __init__(self) -> None:
        self.variables: dict[str, str] = {}
        self.build_folders: list[str] = []
        self._own_pythonpath = build_folders(os.environ)  # This package itself may be found there.
        self._modules: list[str] = []
        self._output: IO[bytes] | None = None
        self._bytes_read = 0

    def set_variables(self, variables: Mapping[str, str]) -> None:
        """Add these to the server's environment. Libraries read many only on import, so a change restarts it."""
        variables, folders = dict(variables), build_folders(variables)
        if folders:
            variables["PYTHONPATH"] = os.pathsep.join([*folders, *self._own_pythonpath])
        if variables != self.variables:
            self._stop()
            self.variables, self.build_folders = variables, folders

    def start(self, modules: Iterable[str] = ()) -> None:
        """Start it in the background with these modules, unless it is running."""
        self._modules = list(dict.fromkeys([*self._modules, *modules]))
        self._output = self._output or tempfile.TemporaryFile("ab+")  # noqa: SIM115 (it outlives this call)
        CONTEXT.set_forkserver_preload(["bench.trial.preload"])
        preload = ",".join([*_ALWAYS_PRELOADED, *self._modules])
        # The server keeps the environment, stdout and stderr that it starts with, and libraries chat on both.
        ours = {"BENCH_PRELOAD": preload, "BENCH_BUILD_FOLDERS": json.dumps(self.build_folders)}
        with _environment(self.variables | ours), _output_to(self._output):
            multiprocessing.forkserver.ensure_running()

    def fork(self, target: Callable[..., None], *arguments: object) -> BaseProcess:
        try:
            return self._fork(target, arguments)
        except ServerDied:
            # A library may have crashed it on import. Without them, only the trials that need that one will fail.
            self._modules.clear()
            return self._fork(target, arguments)

    def take_output(self) -> str:
        """What the server has printed since the last call, with what its children printed before they had a log."""
        if self._output is None:
            return ""
        self._output.seek(self._bytes_read)
        printed = self._output.read()
        self._bytes_read += len(printed)
        return printed.decode(errors="replace")

    def _fork(self, target: Callable[..., None], arguments: tuple[object, ...]) -> BaseProcess:
        self.start()
        if multiprocessing.get_start_method(allow_none=True) == "loky":
            # A child takes over its parent's start method, and cannot find the one that joblib's workers set.
            multiprocessing.set_start_method(None, force=True)
        process = CONTEXT.Process(target=target, args=arguments)
        try:
            with _first_on_path(self.build_folders):  # The child takes this process's path.
                process.start()
        except (EOFError, ConnectionError):
            self._stop()
            raise ServerDied(self.take_output()) from None
        return process

    def _stop(self) -> None:
        """Python 3.12 and 3.13 have no public way to do this."""
        server: Any = multiprocessing.forkserver._forkserver
        if server._forkserver_pid is not None:
            os.kill(server._forkserver_pid, signal.SIGKILL)  # Or `_stop` would wait for its imports to end.
            server._stop()


def last_error(output: str) -> str | None:
    """The line that names the cause, if a process's output ends in a traceback or a crash report."""
    lines = output.strip().splitlines()
    for number in reversed(range(len(lines))):
        if lines[number].startswith("Fatal Python error"):
            return lines[number]
        if lines[number].startswith("Traceback (most recent call last)"):
            return next((line for line in lines[number + 1 :] if not line.startswith(" ")), lines[-1])
    return None


def build_folders(variables: Mapping[str, str]) -> list[str]:
    """The folders that come first on a trial's path. Relative ones start from the working folder.

    They are those of PYTHONPATH in `hydra.job.env_set`, which chooses the build of a library that a case runs. The
    variable alone would not do, since multiprocessing gives each child its parent's `sys.path`.
    """
    entries = variables.get("PYTHONPATH", "").split(os.pathsep)
    return [str(Path(entry).expanduser().absolute()) for entry in entries if entry]


SERVER = ForkServer()


@contextmanager
def _environment(variables: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            del os.environ[name]
        os.environ.update(before)


@contextmanager
def _first_on_path(folders: list[str]) -> Iterator[None]:
    sys.path[:0] = folders
    try:
        yield
    finally:
        del sys.path[: len(folders)]


@contextmanager
def _output_to(file: IO[bytes]) -> Iterator[None]:
    """Redirect the descriptors of stdout and stderr, which is what a new process inherits."""
    originals = {descriptor: os.dup(descriptor) for descriptor in (1, 2)}
    try:
        for descriptor in originals:
            os.dup2(file.fileno(), descriptor)
        yield
    finally:
        for descriptor, original in originals.items():
            os.dup2(original, descriptor)
            os.close(original)
