"""A case's folder, and reading the results of many.

A folder holds `pending.json` from the moment its case is planned, and `result.json` once that has ended.
"""

import json
import os
import re
import shutil
import time
from collections.abc import Iterable, Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd
from filelock import FileLock, Timeout
from pydantic import ValidationError

from bench.cells.errors import InputError
from bench.results.metrics import METRICS
from bench.results.schema import SCHEMA_VERSION, Result, Status, as_typed, flatten
from bench.results.upgrade import upgrade, upgrade_together
from bench.system.console import command_line, warn
from bench.system.disk import write_atomically
from bench.system.redact import redact

RESULT = "result.json"
PENDING = "pending.json"
ARTIFACTS = "artifacts"
GENES = "saved-genes.csv"  # The names in the file that `genes` gave, if it gave one.
SCRATCH = ".scratch"
# These two lie in the campaign's folder.
CAMPAIGN_MARKER = ".campaign"
LAUNCHER_LOCK = ".launcher.lock"
INTERRUPTED = "The campaign was interrupted. Complete it with resume=true."


@dataclass(frozen=True, order=True)
class CaseFolder:
    path: Path

    @property
    def log(self) -> Path:
        return self.path / "case.log"

    @property
    def ended(self) -> bool:
        """Whether it holds a result. This lists the folder, since NFS remembers for a minute that a file was absent."""
        return self.path.is_dir() and self.path / RESULT in self.path.iterdir()

    @property
    def is_mine(self) -> bool:
        """Whether this user submitted its job."""
        return (self.path / "job_id").stat().st_uid == os.getuid()

    @property
    def seconds_since_submitted(self) -> float:
        return time.time() - (self.path / "job_id").stat().st_mtime

    @property
    def job_id(self) -> str | None:
        """The SLURM job. It has a file to itself, since the job may be writing its result before sbatch returns."""
        file = self.path / "job_id"
        return file.read_text() if file.exists() else None

    @property
    def campaign_root(self) -> Path:
        """The campaign's folder. For a single case in `hydra.run.dir` it is the case's folder too."""
        for folder in (self.path, *self.path.parents):
            if any(os.access(folder / name, os.F_OK) for name in (CAMPAIGN_MARKER, LAUNCHER_LOCK)):
                return folder
        return self.path.parent if self.path.name.isdigit() else self.path  # A copy may have lost the hidden files.

    @property
    def campaign_name(self) -> str:
        """The name of the campaign's folder, with the date before it if that name is a time of day."""
        root = self.campaign_root
        return f"{root.parent.name}/{root.name}" if re.match(r"\d\d-\d\d-\d\d", root.name) else root.name

    @property
    def has_launcher(self) -> bool:
        """Whether the command that planned this case is still running."""
        lock = self.campaign_root / LAUNCHER_LOCK
        try:
            with FileLock(lock, timeout=0) if lock.exists() else nullcontext():
                return False
        except Timeout:
            return True

    def record_job(self, job_id: str) -> None:
        write_atomically(self.path / "job_id", job_id)

    def add_to_log(self, text: str) -> None:
        with suppress(OSError), self.log.open("a", encoding="utf-8") as log:  # A full disk must not hide the cause.
            log.write(redact(text))

    def trial_arrays(self, trial: int) -> Path:
        return self.path / f"trial-{trial}.npz"

    def artifacts(self, trial: int, rank: int) -> Path:
        return self.path / ARTIFACTS / f"trial-{trial}-rank-{rank}"

    def read(self) -> Result:
        """The result, or else the case as far as it has come."""
        for name in (RESULT if self.ended else PENDING, RESULT):  # The job may end in between.
            try:
                result = read_result(self.path / name)
            except FileNotFoundError:
                continue
            return upgrade(result, is_pending=name == PENDING, has_job=bool(self.job_id))
        raise InputError(f"{self.path} holds no {RESULT}.")

    def begin(self, result: Result) -> None:
        """Clear away an earlier attempt, all but its log and the trials that `result` goes on from."""
        self.path.mkdir(parents=True, exist_ok=True)
        self.save_progress(result)
        for stale in (self.path / RESULT, self.path / "job_id"):
            stale.unlink(missing_ok=True)
        self._remove_trials(first=len(result.trials))

    def _remove_trials(self, first: int) -> None:
        """Remove the files of the trials from this one on."""
        for path in (*self.path.glob("trial-*.npz"), *self.path.glob(f"{ARTIFACTS}/trial-*-rank-*")):
            # With hydra.run.dir, users' files lie here too.
            ours = re.fullmatch(r"trial-(\d+)(\.npz|-rank-\d+)", path.name)
            if not ours or int(ours[1]) < first:
                continue
            if path.is_dir():
                shutil.rmtree(path, ignore_errors=True)
            else:
                path.unlink()

    def reopen(self) -> None:
        """Take back a result that is not ok, for a job that has been requeued. Its trials stay."""
        if self.ended and (result := self.read()).status in ("failed", "timeout") and not result.collected:
            self.save_progress(result.model_copy(update={"state": "running", "status": None, "reason": None}))
            (self.path / RESULT).unlink(missing_ok=True)

    def save_progress(self, result: Result) -> None:
        self._write(PENDING, result)

    def save(self, result: Result) -> None:
        self._write(RESULT, result)
        (self.path / PENDING).unlink(missing_ok=True)

    def end_without_result(self, status: Status, reason: str) -> None:
        """Close a case that could not do so itself. The trials that it finished are kept."""
        if (result := self.read()).status != "ok":
            self._close(result.ended_as(status, reason))

    def interrupt(self) -> None:
        """Close a case whose campaign was stopped. If it has any trials, it is ok with the figures of those."""
        result = self.read()
        if not result.metrics:
            self.end_without_result("failed", INTERRUPTED)
        elif result.status != "ok":
            if not result.has_all_trials and INTERRUPTED not in result.warnings:
                result.warnings.append(INTERRUPTED)
            self._close(result.ended_as("ok", None))

    def _close(self, result: Result) -> None:
        result.job_id = self.job_id
        result.collected |= result.job_id is None  # It was never submitted.
        if result.started and not result.ended:
            result.ended = time.time()
        self.save(result)

    def _write(self, name: str, result: Result) -> None:
        fields = result.model_dump(mode="json")
        fields = {key: value for key, value in fields.items() if value is not None or key in ("status", "reason")}
        write_atomically(self.path / name, json.dumps(redact(fields), indent=2, ensure_ascii=False) + "\n")


def read_result(path: Path) -> Result:
    try:
        result = Result.model_validate_json(path.read_bytes())
    except ValidationError as error:
        problem = error.errors()[0]
        raise InputError(f"{path} is damaged: {'.'.join(map(str, problem['loc']))} {problem['msg']}.") from None
    if result.schema_version > SCHEMA_VERSION:
        raise InputError(f"{path} was written by a newer loaderbench. Upgrade to read it.")
    return result


def read_all(folders: Iterable[CaseFolder]) -> dict[CaseFolder, Result]:
    """A result that cannot be read is named in a warning and left out."""
    results = {}
    for folder in folders:
        try:
            results[folder] = folder.read()
        except (InputError, OSError) as error:
            warn(f"{error} Passing over it.")
    upgrade_together(list(results.values()))
    return results


def load_cases(roots: Sequence[Path]) -> dict[CaseFolder, Result]:
    if not (cases := read_all(find_cases(roots))):
        raise InputError(
            f"There are no results in {', '.join(map(str, roots))}. "
            "Give a campaign's folder, such as one under multirun/."
        )
    return cases


def find_cases(roots: Iterable[Path]) -> list[CaseFolder]:
    """Every case at or below these folders, in the order in which they were numbered."""
    found = set()
    for root in roots:
        if not root.is_dir():
            raise InputError(f"{root} is not a folder. Give the folder of a campaign, such as one under multirun/.")
        for folder, below, names in os.walk(root.resolve()):
            below[:] = set(below) - {"mlruns", "mlartifacts"}  # MLflow keeps a copy of each result.
            if RESULT in names or PENDING in names:
                found.add(Path(folder))
    return [CaseFolder(path) for path in sorted(found, key=lambda path: (path.parent, path.name.zfill(9)))]


def load_results(*folders: str | os.PathLike[str]) -> pd.DataFrame:
    """Every case at or below these folders, with its metrics, settings, host and versions as columns.

    A result that cannot be read is named on stderr and passed over.
    """
    return as_frame(load_cases([Path(folder).expanduser() for folder in folders]))


def as_frame(cases: Mapping[CaseFolder, Result]) -> pd.DataFrame:
    frame = one_type_each(pd.DataFrame([_row(folder, result) for folder, result in cases.items()]))
    first = ["name", "loader", "status", "reason", "store", "layout", "device", "page_cache_reached"]
    first += [name for name in METRICS if name in frame or name == "samples_per_sec"]
    return frame.reindex(columns=[*first, *(name for name in frame if name not in first)])


def one_type_each(frame: pd.DataFrame) -> pd.DataFrame:
    """Parquet wants one type for a column, and a setting may be a number for one loader and text for another."""
    for name in frame.columns[frame.dtypes == "object"]:
        types = set(map(type, frame[name].dropna()))
        if len(types) > 1 or types & {list, dict}:
            frame[name] = frame[name].map(as_typed, na_action="ignore")
    return frame


def _row(folder: CaseFolder, result: Result) -> dict[str, Any]:
    return {
        "name": result.name,
        "status": result.outcome,
        "state": result.state,
        "reason": result.reason,
        **result.metrics,
        **result.parameters,
        "n_obs": result.dataset.n_obs,
        "n_vars": result.dataset.n_vars,
        "fingerprint": result.dataset.fingerprint,
        "trials": len(result.trials),
        "warnings": " ".join(result.warnings),
        "campaign": result.campaign,
        "job_id": result.job_id,
        "overlapping_jobs": result.overlapping_jobs,
        **flatten({"host": result.host, "version": result.versions}),
        "commit": result.commit,
        "command": command_line(["bench", *result.arguments]),
        "folder": str(folder.path),
    }
