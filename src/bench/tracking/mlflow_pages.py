"""Links into MLflow's UI that open on something worth seeing. Each is what follows the server's address."""

import json
import re
from collections.abc import Sequence
from typing import Any
from urllib.parse import quote

from bench.results.settings import INCIDENTAL, varying

REPORT = "campaign/report.html"  # Among a run's artifacts.
KEEPS_MODEL_BUSY = "keeps_model_busy"  # A tag of each run that had a training step.
_ON_MODEL = ("wait_share", "epoch_hours", "busy_cpus", "job_memory_mb")
_FOR_TRAINING = "workflowType=machine_learning"  # Otherwise an empty GenAI page opens.
_MOST_SETTINGS = 8
_LONGEST_KEY = 250
_RATE = "samples_per_sec"


def as_key(text: str) -> str:
    """The text as a key that MLflow accepts, and that is safe in a filter. One bad key would reject a whole batch."""
    return re.sub(r"[^A-Za-z0-9_.\- ]", "_", text)[:_LONGEST_KEY]


def all_runs(experiment_id: str) -> str:
    return f"#/experiments/{experiment_id}/runs?{_FOR_TRAINING}"


def campaign_runs(experiment_id: str, campaign: str) -> str:
    """It needs the view that `save_view` saves."""
    return f"{all_runs(experiment_id)}&viewStateShareKey={quote(as_key(campaign))}"


def campaign_charts(experiment_id: str, campaign: str) -> str:
    return f"{campaign_runs(experiment_id, campaign)}&compareRunsMode=CHART"


def report_pages(run: Any) -> dict[str, str]:
    """The report in MLflow's frame, and as a file to save."""
    return {
        "Report": f"#/experiments/{run.info.experiment_id}/runs/{run.info.run_id}/artifacts/{REPORT}?{_FOR_TRAINING}",
        "As a file": f"get-artifact?path={REPORT}&run_uuid={run.info.run_id}",
    }


def runs_of_campaign(client: Any, experiment_id: str, campaign: str) -> list[Any]:
    return list(client.search_runs([experiment_id], _filter(campaign)))


def save_view(client: Any, experiment_id: str, campaign: str, runs: Sequence[Any]) -> None:
    """Save a view of a campaign's runs: fastest first, with the settings that vary, and charts of the rate.

    This is what the UI's Share button saves, as of MLflow 3.18. The format is not documented.
    """
    measured = [run for run in runs if _RATE in run.data.metrics]
    settings = _swept([run.data.params for run in measured])
    charts: list[dict[str, Any]] = [{"type": "BAR", "metricKey": _RATE}]
    columns = ["metrics.`mixing`", f"metrics.`{_RATE}`", *(f"params.`{key}`" for key in settings)]
    if any(KEEPS_MODEL_BUSY in run.data.tags for run in measured):
        charts.insert(0, {"type": "BAR", "metricKey": "wait_share"})
        columns += [f"tags.`{KEEPS_MODEL_BUSY}`", *(f"metrics.`{name}`" for name in _ON_MODEL)]
    # This chart leaves out a run that lacks one of its axes.
    if axes := [key for key in settings if all(key in run.data.params for run in measured)]:
        charts.append({"type": "PARALLEL", "selectedParams": axes, "selectedMetrics": [_RATE]})
    view = {
        "searchFilter": _filter(campaign),
        "orderByKey": f"metrics.`{_RATE}`",
        "orderByAsc": False,
        "selectedColumns": columns,
        "isAccordionReordered": True,  # Or the monitor's charts would come first.
        "runsHiddenMode": "SHOW_ALL",
        "compareRunSections": [
            {"uuid": "rates", "name": "Samples a second", "display": True, "isReordered": True, "columns": 1}
        ],
        "compareRunCharts": [
            chart | {"uuid": f"chart-{number}", "metricSectionId": "rates", "deleted": False, "isGenerated": False}
            for number, chart in enumerate(charts)
        ],
    }
    client.set_experiment_tag(experiment_id, view_tag(campaign), json.dumps(view))


def view_tag(campaign: str) -> str:
    return f"mlflow.sharedViewState.{as_key(campaign)}"


def _filter(campaign: str) -> str:
    return f"tags.campaign = '{as_key(campaign)}' and tags.status != 'replaced'"


def _swept(parameters: Sequence[dict[str, str]]) -> list[str]:
    """The parameters that set these runs apart."""
    keys = {key for varied in varying(parameters) for key in varied}
    if len({own.get("loader") for own in parameters}) > 1:
        keys.add("loader")
    return sorted(key for key in keys - INCIDENTAL if key.partition(".")[2] != "_target_")[:_MOST_SETTINGS]
