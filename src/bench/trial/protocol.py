"""What a case's processes say to each other: the two sides of a trial, and the tasks that run the case.

There is a single task, or one SLURM task for each rank. Those talk through files.
"""

import json
import os
import time
from dataclasses import dataclass
from enum import Enum, auto
from pathlib import Path
from typing import Any

from bench.contracts import Request, Stored
from bench.plan.case import OpenEpochs
from bench.results.folder import SCRATCH, CaseFolder
from bench.results.schema import Status
from bench.system.disk import write_atomically
from bench.system.user_code import UserCall
from bench.workloads.window import Window

_GRACE_SECONDS = 120


class Event(Enum):
    """The child sends each of these with a value. After READY and STOPPED it waits for the parent's answer."""

    VERSIONS = auto()  # The value is those of the code that it runs. It comes again at the end, with later imports.
    READY = auto()  # It has set itself up, and is about to open the loader. The value is its GPU's UUID, if any.
    STARTED = auto()  # The clock has started.
    STOPPED = auto()  # The clock has stopped.
    DONE = auto()  # Its record is saved.
    FAILED = auto()  # The value is the status and the reason.


@dataclass(frozen=True)
class TrialSpec:
    """All that the process for one rank of one trial is told.

    Attributes
    ----------
    preload
        Modules to import before anything is timed, unless the fork server has done so.
    code
        The distributions and modules whose versions it reports, besides the user's own.
    build_folders
        The first folders on its path, from PYTHONPATH in `hydra.job.env_set`.
    cold
        Whether to evict the store from the page cache before each epoch.
    cpus
        The CPUs that it may run on.
    command_dir
        The folder in which the command was typed, where the user's own modules are found.
    scratch
        A folder that all ranks of the trial can reach.
    """

    open_epochs: OpenEpochs
    preload: tuple[str, ...]
    code: tuple[str, ...]
    build_folders: tuple[str, ...]
    stored: Stored
    request: Request
    window: Window
    warmup_seconds: float
    model: UserCall | None
    output: str
    step_ms: float
    cold: bool
    holds_dataset: bool
    fresh_batches: bool
    cpus: tuple[int, ...]
    one_node: bool
    timeout_seconds: float
    working_dir: Path
    command_dir: Path
    scratch: Path
    log: Path


def record_path(scratch: Path, rank: int) -> Path:
    return scratch / f"rank-{rank}.npz"


class TrialFailed(Exception):
    def __init__(self, status: Status, reason: str) -> None:
        super().__init__(status, reason)
        self.status = status
        self.reason = reason


@dataclass(frozen=True)
class Tasks:
    """The group as task number `task` sees it. `scratch` is a folder that all of them can reach."""

    scratch: Path
    timeout_seconds: float
    task: int = 0
    n_tasks: int = 1
    on_slurm: bool = False

    @classmethod
    def of_this_job(cls, folder: CaseFolder, timeout_seconds: float, *, on_slurm: bool, part: str = "") -> "Tasks":
        """`part` keeps apart the messages of the several things that one job does for a case, such as its turns."""
        if not on_slurm:
            return cls(folder.path / SCRATCH, timeout_seconds)
        attempt = f"{os.environ['SLURM_JOB_ID']}-{os.environ.get('SLURM_RESTART_COUNT', 0)}"
        return cls(
            folder.path / f"{SCRATCH}-{attempt}{part}",
            timeout_seconds,
            task=int(os.environ["SLURM_PROCID"]),
            n_tasks=int(os.environ["SLURM_NTASKS"]),
            on_slurm=True,
        )

    @property
    def is_leader(self) -> bool:
        """The first task audits the trials and writes the result."""
        return self.task == 0

    def ranks(self, world_size: int) -> list[int]:
        """The ranks that this task runs."""
        return list(range(world_size)) if self.n_tasks == 1 else [self.task]

    def gather(self, topic: str, value: Any = None, *, time_limit: bool = True) -> list[Any]:
        """Share a value, wait until every task has shared one, and return them all."""
        if self.n_tasks == 1:
            return [value]
        files = [self.scratch / f"{topic}-{task}.json" for task in range(self.n_tasks)]
        write_atomically(files[self.task], json.dumps(value))
        deadline = time.monotonic() + self.timeout_seconds + _GRACE_SECONDS
        # Listing the folder makes NFS forget that it found a file absent.
        while absent := sorted(set(files) - set(self.scratch.iterdir())):
            self.raise_if_one_failed()
            if time_limit and time.monotonic() > deadline:
                raise TrialFailed("timeout", f"Rank {files.index(absent[0])} stopped answering.")
            time.sleep(0.05)
        return [json.loads(file.read_text()) for file in files]

    def share_failure(self, failure: TrialFailed) -> TrialFailed:
        """Tell the other tasks. Returns the first failure of any task, since later ones tend to follow from it."""
        if self.n_tasks == 1:
            return failure
        if first := self._first_failure():
            return first
        write_atomically(self.scratch / "failure.json", json.dumps(failure.args))
        return failure

    def raise_if_one_failed(self) -> None:
        if self.n_tasks > 1 and (failure := self._first_failure()):
            raise failure

    def _first_failure(self) -> TrialFailed | None:
        file = self.scratch / "failure.json"
        return TrialFailed(*json.loads(file.read_text())) if file in self.scratch.iterdir() else None
