"""What the two sides of a trial say to each other."""

from dataclasses import dataclass
from pathlib import Path

from bench.contracts import Request, Stored
from bench.loaders.base import Loader
from bench.results.schema import Status
from bench.workloads import Workload
from bench.workloads.window import Window

# The child sends each with a value, and waits for an answer to READY and STOPPED.
READY, STARTED, STOPPED, DONE, FAILED = "ready", "started", "stopped", "done", "failed"


@dataclass(frozen=True)
class Spec:
    """One rank of one trial. `scratch` is a folder that all its ranks can reach."""

    loader: Loader
    stored: Stored
    request: Request
    workload: Workload
    window: Window
    output: str
    step_ms: float
    cold: bool
    cpus: tuple[int, ...]
    one_node: bool
    timeout_seconds: float
    scratch: Path
    log: Path


def record_path(scratch: Path, rank: int) -> Path:
    return scratch / f"rank-{rank}.npz"


class TrialFailed(Exception):
    def __init__(self, status: Status, reason: str) -> None:
        super().__init__(status, reason)
        self.status, self.reason = status, reason
