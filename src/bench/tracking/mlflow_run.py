"""One case as one flat MLflow run."""

import json
import math
import re
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from mlflow import MlflowClient
from mlflow.entities import Dataset, DatasetInput, Metric, Param, Run

from bench.results.folder import ARTIFACTS, RESULT, CaseFolder
from bench.results.schema import Result, as_typed, flatten

_MOST_POINTS = 300  # In one series of the monitor's readings, over all trials.
_SECONDS_BETWEEN_TRIALS = 0.1
_RUN_STATUS = {"ok": "FINISHED", "skipped": "KILLED"}  # Any other status is FAILED.

# Longer text is cut to these lengths, which MLflow accepts.
_LONGEST_NAME = 250
_LONGEST_TAG = 5000
_LONGEST_PARAM = 6000


def log_once(client: MlflowClient, experiment_id: str, folder: CaseFolder, result: Result) -> bool:
    """Log the result unless it is there already, and return whether it was new.

    It replaces the run of an earlier attempt at the same case, or one that was left half written.
    """
    earlier = _runs_of(client, experiment_id, result)
    if any(run.data.tags.get("result_id") == result.id for run in earlier):
        return False
    for run in earlier:
        client.delete_run(run.info.run_id)

    started_ms = round(1000 * (result.started or time.time()))
    ended_ms = round(1000 * (result.ended or time.time()))
    run_id = client.create_run(experiment_id, started_ms, _tags(result), result.name[:_LONGEST_NAME]).info.run_id
    metrics = [*_metrics(result, ended_ms), *_series(folder, result, started_ms)]
    client.log_batch(run_id, metrics=metrics, params=_params(result))
    client.log_inputs(run_id, [_dataset_input(result)])
    client.log_dict(run_id, result.config, "config.yaml")
    client.log_artifact(run_id, str(folder.path / RESULT))
    if (folder.path / ARTIFACTS).is_dir():
        client.log_artifacts(run_id, str(folder.path / ARTIFACTS), ARTIFACTS)
    client.set_terminated(run_id, _RUN_STATUS.get(result.outcome, "FAILED"), ended_ms)
    client.set_tag(run_id, "result_id", result.id)  # Last, so that it marks the run as whole.
    return True


def attach(client: MlflowClient, experiment_id: str, result: Result, files: Sequence[Path]) -> None:
    """Add the report's files to a case's run, since a campaign has no run of its own."""
    for run in _runs_of(client, experiment_id, result):
        for file in files:
            client.log_artifact(run.info.run_id, str(file), "campaign")
        client.set_tag(run.info.run_id, "report", "campaign/report.html")


def _runs_of(client: MlflowClient, experiment_id: str, result: Result) -> list[Run]:
    query = f"tags.campaign = '{_key(result.campaign)}' and tags.case_key = '{_key(result.key)}'"
    return list(client.search_runs([experiment_id], query))


def _tags(result: Result) -> dict[str, str]:
    tags = {
        "campaign": result.campaign,
        "case_key": result.key,
        "status": result.status,
        "reason": result.reason,
        "warnings": " ".join(result.warnings) or None,
        "job_id": result.job_id,
        "overlapping_jobs": result.overlapping_jobs,
        "mlflow.source.name": "loaderbench",
        "mlflow.source.git.commit": result.commit,
        **flatten({"host": result.host, "version": result.versions}),
    }
    return {_key(key): str(value)[:_LONGEST_TAG] for key, value in tags.items() if value is not None}


def _params(result: Result) -> list[Param]:
    texts = {key: as_typed(value) for key, value in result.parameters.items() if value is not None}
    return [Param(_key(key), text[:_LONGEST_PARAM]) for key, text in texts.items()]


def _dataset_input(result: Result) -> DatasetInput:
    facts = result.dataset
    source = json.dumps({"uri": facts.description})
    profile = json.dumps({"num_rows": facts.n_obs})
    return DatasetInput(Dataset(facts.name, facts.fingerprint, "local", source, profile=profile), [])


def _metrics(result: Result, timestamp_ms: int) -> list[Metric]:
    """The case's metrics. The rate comes first, because the comparison page draws the metric that was logged first."""
    names = sorted(result.metrics, key=lambda name: name != "samples_per_sec")
    return [Metric(name, result.metrics[name], timestamp_ms, 0) for name in names]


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


def _key(text: str) -> str:
    """The text as a key that MLflow accepts. One character that it does not allow would reject a whole batch."""
    return re.sub(r"[^A-Za-z0-9_.\- ]", "_", text)[:_LONGEST_NAME]
