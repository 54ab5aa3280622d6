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

_MOST_POINTS = 300


def log_once(client: MlflowClient, experiment_id: str, folder: CaseFolder, result: Result) -> bool:
    """Log the result unless it is there. The run of an earlier attempt, or one left half written, gives way to it."""
    earlier = _runs_of(client, experiment_id, result)
    if any(run.data.tags.get("result_id") == result.id for run in earlier):
        return False
    for run in earlier:
        client.delete_run(run.info.run_id)

    started, ended = (round(1000 * (moment or time.time())) for moment in (result.started, result.ended))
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
    tags = {_key(key): str(value)[:5000] for key, value in tags.items() if value is not None}
    run_id = client.create_run(experiment_id, started, tags, result.name[:250]).info.run_id
    # The comparison page draws the metric that was logged first.
    names = sorted(result.metrics, key="samples_per_sec".__ne__)
    metrics = [Metric(name, result.metrics[name], ended, 0) for name in names]
    params = [Param(_key(key), as_typed(value)[:6000]) for key, value in result.parameters.items() if value is not None]
    client.log_batch(run_id, metrics=[*metrics, *_series(folder, result, started)], params=params)
    facts = result.dataset
    source, profile = json.dumps({"uri": facts.description}), json.dumps({"num_rows": facts.n_obs})
    client.log_inputs(
        run_id, [DatasetInput(Dataset(facts.name, facts.fingerprint, "local", source, profile=profile), [])]
    )
    client.log_dict(run_id, result.config, "config.yaml")
    client.log_artifact(run_id, str(folder.path / RESULT))
    if (folder.path / ARTIFACTS).is_dir():
        client.log_artifacts(run_id, str(folder.path / ARTIFACTS), ARTIFACTS)
    client.set_terminated(run_id, {"ok": "FINISHED", "skipped": "KILLED"}.get(result.status, "FAILED"), ended)
    client.set_tag(run_id, "result_id", result.id)  # Last, so that it marks the run as whole.
    return True


def attach(client: MlflowClient, experiment_id: str, result: Result, files: Sequence[Path]) -> None:
    """A campaign has no run of its own, so one of its cases carries the report."""
    for run in _runs_of(client, experiment_id, result):
        for file in files:
            client.log_artifact(run.info.run_id, str(file), "campaign")
        client.set_tag(run.info.run_id, "report", "campaign/report.html")


def _runs_of(client: MlflowClient, experiment_id: str, result: Result) -> list[Run]:
    query = f"tags.campaign = '{_key(result.campaign)}' and tags.case_key = '{_key(result.key)}'"
    return list(client.search_runs([experiment_id], query))


def _series(folder: CaseFolder, result: Result, started: int) -> Iterator[Metric]:
    """Each trial's rate, and the monitor's readings with the trials end to end, in steps of a millisecond."""
    offset = 0.0
    for number, rate in enumerate(result.rates):
        yield Metric("trials/samples_per_sec", rate, started, number)
        if not folder.trial_arrays(number).exists():
            continue
        with np.load(folder.trial_arrays(number)) as arrays:
            seconds = arrays["monitor_seconds"] - arrays["monitor_seconds"][0] + offset
            every = math.ceil(len(seconds) * len(result.rates) / _MOST_POINTS)
            for name in {name for name in arrays if name.startswith("monitor_")} - {"monitor_seconds"}:
                for moment, value in zip(seconds[::every], arrays[name][::every], strict=True):
                    if math.isfinite(value):
                        step = round(1000 * moment)
                        yield Metric(name.replace("_", "/", 1), float(value), started + step, step)
        offset = seconds[-1] + 0.1


def _key(text: str) -> str:
    """One character that MLflow does not allow would reject a whole batch."""
    return re.sub(r"[^A-Za-z0-9_.\- ]", "_", text)[:250]
