"""The tasks that run one case: a single one, or one SLURM task for each rank. They talk through the case's folder."""

import json
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bench.io.disk import write_atomically
from bench.trial.spec import TrialFailed


@dataclass(frozen=True)
class Team:
    folder: Path
    timeout_seconds: float
    task: int = 0
    n_tasks: int = 1
    scheduled: bool = False  # Then SLURM has chosen each task's CPUs.

    @property
    def leads(self) -> bool:
        """The first task audits, and writes the result."""
        return self.task == 0

    def gather(self, topic: str, value: Any = None, *, patient: bool = False) -> list[Any]:
        """Every task's value, once all have one."""
        if self.n_tasks == 1:
            return [value]
        files = [self.folder / f"{topic}-{task}.json" for task in range(self.n_tasks)]
        write_atomically(files[self.task], json.dumps(value))
        deadline = time.monotonic() + self.timeout_seconds + 120
        # Listing the folder makes NFS forget that it found a file absent.
        while absent := sorted(set(files) - set(self.folder.iterdir())):
            self.check()
            if not patient and time.monotonic() > deadline:
                raise TrialFailed("timeout", f"Rank {files.index(absent[0])} stopped answering.")
            time.sleep(0.05)
        return [json.loads(file.read_text()) for file in files]

    def fail(self, failure: TrialFailed) -> TrialFailed:
        """Tell the others. Returns the team's first failure, since the later ones tend to follow from it."""
        if self.n_tasks == 1:
            return failure
        if not (first := self._failure()):
            write_atomically(self.folder / "failure.json", json.dumps(failure.args))
        return first or failure

    def check(self) -> None:
        if self.n_tasks > 1 and (failure := self._failure()):
            raise failure

    def _failure(self) -> TrialFailed | None:
        file = self.folder / "failure.json"
        return TrialFailed(*json.loads(file.read_text())) if file in self.folder.iterdir() else None
