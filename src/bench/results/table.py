"""Results as a table, with a row for each case."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pandas as pd

from bench.results.folder import CaseFolder, load_cases
from bench.results.metrics import METRICS
from bench.results.schema import Result, as_typed, flatten
from bench.system.console import command_line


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
