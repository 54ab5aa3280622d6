"""One case as one flat MLflow run."""

import json
import math
import re
import time
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Protocol

import numpy as np
from mlflow import MlflowClient
from mlflow.entities import Dataset, DatasetInput, Metric, Param, Run

from bench.results.claims import has_model_limit, keeps_model_busy
from bench.results.folder import ARTIFACTS, RESULT, CaseFolder
from bench.results.schema import Result, as_typed, flatten
from bench.system.redact import redact
from bench.tracking.mlflow_pages import FOLDER, KEEPS_MODEL_BUSY, REPORT, as_key

_LACKS_FILES = "lacks_files"  # A run has this tag until its artifacts are logged.
_REPLACED = "replaced"
_MOST_POINTS = 300  # In one series of the monitor's readings, over all trials.
_SECONDS_BETWEEN_TRIALS = 0.1
_RUN_STATUS = {"ok": "FINISHED", "skipped": "KILLED"}  # Any other status is FAILED.
_VERDICTS = {True: "true", False: "false", None: "unknown"}

# Longer text is cut to these lengths, which MLflow accepts.
_LONGEST_NAME = 250
_ROOM_FOR_A_SUFFIX = 10
_LONGEST_TAG = 5000
_LONGEST_PARAM = 6000
_LONGEST_LOG = 1_000_000


class LeftOut(Protocol):
    """Around a step that may fail without costing the rest. `is_missed` says that it is then worth another try."""

    def __call__(self, what: str, *, is_missed: bool) -> AbstractContextManager[None]: ...


def log_once(client: MlflowClient, experiment_id: str, folder: CaseFolder, result: Result, left_out: LeftOut) -> bool:
    """Log what MLflow lacks of the result, and return whether its run is new.

    It replaces the run of an earlier attempt at the same case, or one that was left half written.
    """
    earlier = _runs_of(client, experiment_id, result)
    whole = next((run for run in earlier if run.data.tags.get("result_id") == result.id), None)
    for run in earlier:
        if run is not whole:
            _retire(client, run, left_out)
    run_id = whole.info.run_id if whole else _log_figures(client, experiment_id, folder, result)
    if whole is None or _LACKS_FILES in whole.data.tags:
        with left_out("a run's files", is_missed=True):
            client.log_dict(run_id, result.config, "config.yaml")
            client.log_artifact(run_id, str(folder.path / RESULT))
            if folder.log.exists() and (log := folder.log.read_text(encoding="utf-8", errors="replace")):
                client.log_text(run_id, redact(log[-_LONGEST_LOG:]), folder.log.name)  # A library may have written it.
            if (folder.path / ARTIFACTS).is_dir():
                client.log_artifacts(run_id, str(folder.path / ARTIFACTS), ARTIFACTS)
            client.delete_tag(run_id, _LACKS_FILES)
    return whole is None


def _log_figures(client: MlflowClient, experiment_id: str, folder: CaseFolder, result: Result) -> str:
    """Make a run with all that goes into MLflow's database, and return its id."""
    started_ms = round(1000 * (result.started or time.time()))
    ended_ms = round(1000 * (result.ended or time.time()))
    tags = _tags(result) | {FOLDER: folder.campaign_name or result.campaign, _LACKS_FILES: "true"}
    run_id: str = client.create_run(experiment_id, started_ms, tags, result.name[:_LONGEST_NAME]).info.run_id
    metrics = [*_metrics(result, ended_ms), *_series(folder, result, started_ms)]
    client.log_batch(run_id, metrics=metrics, params=_params(result))
    client.log_inputs(run_id, [_dataset_input(result)])
    client.set_terminated(run_id, _RUN_STATUS.get(result.outcome, "FAILED"), ended_ms)
    client.set_tag(run_id, "result_id", result.id)  # Last, so that it marks the run as whole.
    return run_id


def _retire(client: MlflowClient, run: Run, left_out: LeftOut) -> None:
    """Delete a run, or for a user who may not, mark it so that it no longer counts."""
    with left_out("the removal of a replaced run, which gets the tag status=replaced instead", is_missed=False):
        client.delete_run(run.info.run_id)
        return
    client.set_tag(run.info.run_id, "status", _REPLACED)


def attach(client: MlflowClient, experiment_id: str, result: Result, files: Sequence[Path], description: str) -> None:
    """Add the report's files and its answer to a case's run, since a campaign has no run of its own."""
    for run in _runs_of(client, experiment_id, result):
        for file in files:
            client.log_artifact(run.info.run_id, str(file), "campaign")
        client.set_tag(run.info.run_id, "report", REPORT)
        if description:
            client.set_tag(run.info.run_id, "mlflow.note.content", description[:_LONGEST_TAG])


def _runs_of(client: MlflowClient, experiment_id: str, result: Result) -> list[Run]:
    query = f"tags.campaign = '{as_key(result.campaign)}' and tags.case_key = '{as_key(result.key)}'"
    return [run for run in client.search_runs([experiment_id], query) if run.data.tags.get("status") != _REPLACED]


def _tags(result: Result) -> dict[str, str]:
    tags = {
        "campaign": result.campaign,
        "case_key": result.key,
        "status": result.status,
        "reason": result.reason,
        KEEPS_MODEL_BUSY: _VERDICTS[keeps_model_busy(result)] if has_model_limit(result) else None,
        "warnings": " ".join(result.warnings) or None,
        "job_id": result.job_id,
        "overlapping_jobs": result.overlapping_jobs,
        "mlflow.source.name": "loaderbench",
        "mlflow.source.git.commit": result.commit,
        **flatten({"host": result.host, "version": result.versions}),
    }
    return {as_key(key): str(value)[:_LONGEST_TAG] for key, value in tags.items() if value is not None}


def _params(result: Result) -> list[Param]:
    texts = {key: as_typed(value) for key, value in result.parameters.items() if value is not None}
    # MLflow's charts leave out a run that lacks a parameter, so a swept one is logged even if it is null.
    texts |= {key: result.spelled(key) for key in result.varied if key not in texts}
    return [Param(as_key(key), text[:_LONGEST_PARAM]) for key, text in texts.items()]


def _dataset_input(result: Result) -> DatasetInput:
    facts = result.dataset
    source = json.dumps({"uri": facts.description})
    profile = json.dumps({"num_rows": facts.n_obs})
    return DatasetInput(Dataset(facts.name, facts.fingerprint, "local", source, profile=profile), [])


def _metrics(result: Result, timestamp_ms: int) -> list[Metric]:
    """The case's metrics. The rate comes first, because the comparison page draws the metric that was logged first."""
    names = sorted(result.metrics, key=lambda name: name != "samples_per_sec")
    values: dict[str, float] = {}
    for name in names:
        key = _metric_key(name)
        while key in values or (key != name and key in result.metrics):
            key += "_"
        values[key] = result.metrics[name]
    return [Metric(key, value, timestamp_ms, 0) for key, value in values.items()]


def _metric_key(name: str) -> str:
    """A loader's own metric may have any name. MLflow takes few characters, and reads the name as a path."""
    parts = re.sub(r"[^\w./: -]", "_", name[: _LONGEST_NAME - _ROOM_FOR_A_SUFFIX]).split("/")
    return "/".join(re.sub(r"^\.+|^$", "_", part) for part in parts)


def _series(folder: CaseFolder, result: Result, started_ms: int) -> Iterator[Metric]:
    """Each trial's rate, and the monitor's readings with the trials end to end. A reading's step is its millisecond."""
    offset = 0.0
    for trial, rate in enumerate(result.rates):
        yield Metric("trials/samples_per_sec", rate, started_ms, trial)
        if not folder.trial_arrays(trial).exists():
            continue
        with np.load(folder.trial_arrays(trial)) as arrays:
            readings = {name.removeprefix("monitor_"): arrays[name] for name in arrays if name.startswith("monitor_")}
        clock = readings.pop("seconds")
        seconds = clock - clock[0] + offset
        stride = math.ceil(len(seconds) * len(result.rates) / _MOST_POINTS)
        for name, values in readings.items():
            for moment, value in zip(seconds[::stride], values[::stride], strict=True):
                if math.isfinite(value):
                    step = round(1000 * moment)
                    yield Metric(f"monitor/{name}", float(value), started_ms + step, step)
        offset = seconds[-1] + _SECONDS_BETWEEN_TRIALS
