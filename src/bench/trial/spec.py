"""What the two sides of a trial say to each other."""

from dataclasses import dataclass
from enum import Enum, auto
from pathlib import Path

from bench.contracts import Request, Stored
from bench.plan.case import OpenEpochs
from bench.results.schema import Status
from bench.system.user_code import UserCall
from bench.workloads.window import Window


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
