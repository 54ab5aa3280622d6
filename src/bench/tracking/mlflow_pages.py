"""Links into MLflow's UI that open on something worth seeing. Each is what follows the server's address."""

import json
import re
from collections.abc import Sequence
from typing import Any
from urllib.parse import quote

from bench.results.identity import INCIDENTAL, varying

REPORT = "campaign/report.html"  # Among a run's artifacts.
KEEPS_MODEL_BUSY = "keeps_model_busy"  # A tag of each run that had a training step.
FOLDER = "folder"  # A tag with the name of the campaign's folder. The tag `campaign` has its id.
ALL_RUNS = "all-runs"  # The name of the view of every run. A campaign's view has the campaign's name.
_ON_MODEL = ("wait_share", "epoch_hours", "busy_cpus", "job_memory_mb")
_FOR_TRAINING = "workflowType=machine_learning"  # Otherwise an empty GenAI page opens.
_OF_ANY_RUN = ("loader", "dataset", "store", "batch_size", "device", "page_cache_reached")
_MOST_SETTINGS, _MOST_CAMPAIGNS = 8, 6
_LONGEST_KEY = 250
_RATE, _JOB = "samples_per_sec", "job_seconds"
# MLflow 3.18 adds a view's filter to the address, and applies no view to an address that has a filter.
RELOADING = 'After Back or a reload, MLflow drops the rates. Open the link again, or first click "Override saved view".'


def as_key(text: str) -> str:
    """The text as a key that MLflow accepts, and that is safe in a filter. One bad key would reject a whole batch."""
    return re.sub(r"[^A-Za-z0-9_.\- ]", "_", text)[:_LONGEST_KEY]


def runs_table(experiment_id: str, view: str = "") -> str:
    """The table of runs, in a view that was saved under this name, or else in MLflow's own, which has no metric."""
    page = f"#/experiments/{experiment_id}/runs?{_FOR_TRAINING}"
    return f"{page}&viewStateShareKey={quote(as_key(view))}" if view else page


def campaign_charts(experiment_id: str, campaign: str) -> str:
    return f"{runs_table(experiment_id, campaign)}&compareRunsMode=CHART"


def report_pages(run: Any) -> dict[str, str]:
    """The report in MLflow's frame, and as a file to save."""
    return {
        "Report": f"#/experiments/{run.info.experiment_id}/runs/{run.info.run_id}/artifacts/{REPORT}?{_FOR_TRAINING}",
        "As a file": f"get-artifact?path={REPORT}&run_uuid={run.info.run_id}",
    }


def runs_of_campaign(client: Any, experiment_id: str, campaign: str) -> list[Any]:
    return list(client.search_runs([experiment_id], _filter(campaign)))


def recent_campaigns(client: Any, experiment_id: str) -> dict[str, str]:
    """The names of the latest campaigns by their ids, the newest first."""
    # A skipped case never started, so its run has the time at which it was logged.
    ours = "tags.status != 'skipped' and tags.campaign LIKE '%' and tags.case_key LIKE '%'"
    names: dict[str, str] = {}
    while len(names) < _MOST_CAMPAIGNS:
        others = "".join(f" and tags.campaign != '{as_key(campaign)}'" for campaign in names)
        tags = [run.data.tags for run in client.search_runs([experiment_id], ours + others, max_results=1)]
        if not tags or tags[0]["campaign"] in names:
            break
        names[tags[0]["campaign"]] = tags[0].get(FOLDER, tags[0]["campaign"])
    return names


def views(campaign: str, runs: Sequence[Any]) -> dict[str, str]:
    """By their names, the views of a campaign's runs and of all runs. Each is to be saved in the tag `view_tag`.

    This is what the UI's Share button saves, as of MLflow 3.18. The format is not documented.
    """
    columns = [
        "metrics.`mixing`",
        f"metrics.`{_RATE}`",
        *(f"params.`{key}`" for key in _OF_ANY_RUN),
        f"tags.`{FOLDER}`",
    ]
    of_all = {
        "searchFilter": "",
        "orderByKey": "attributes.start_time",
        "orderByAsc": False,
        "selectedColumns": columns,
    }
    return {campaign: json.dumps(_campaign_view(campaign, runs)), ALL_RUNS: json.dumps(of_all)}


def _campaign_view(campaign: str, runs: Sequence[Any]) -> dict[str, Any]:
    """The fastest or quickest first, with the settings that vary, and charts of the rate."""
    measured = [run for run in runs if _RATE in run.data.metrics]
    settings = _swept(measured)
    charts: list[dict[str, Any]] = [{"type": "BAR", "metricKey": _RATE}]
    columns = ["metrics.`mixing`", f"metrics.`{_RATE}`", *(f"params.`{key}`" for key in settings)]
    if any(KEEPS_MODEL_BUSY in run.data.tags for run in measured):
        charts.insert(0, {"type": "BAR", "metricKey": "wait_share"})
        columns += [f"tags.`{KEEPS_MODEL_BUSY}`", *(f"metrics.`{name}`" for name in _ON_MODEL)]
    by_job = any(_JOB in run.data.metrics for run in measured)
    if by_job:
        charts.insert(0, {"type": "BAR", "metricKey": _JOB})
        columns.append(f"metrics.`{_JOB}`")
    for axes in _axes(measured, settings):
        charts.append({"type": "PARALLEL", "selectedParams": axes, "selectedMetrics": [_RATE]})
    return {
        "searchFilter": _filter(campaign),
        "orderByKey": f"metrics.`{_JOB if by_job else _RATE}`",
        "orderByAsc": by_job,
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


def view_tag(view: str) -> str:
    return f"mlflow.sharedViewState.{as_key(view)}"


def _filter(campaign: str) -> str:
    return f"tags.campaign = '{as_key(campaign)}' and tags.status != 'replaced'"


def _swept(runs: Sequence[Any]) -> list[str]:
    """The parameters that set these runs apart. Those in a run's name were swept, and the others only followed."""
    parameters = [run.data.params for run in runs]
    keys = {key for varied in varying(parameters) for key in varied if key.partition(".")[2] != "_target_"}
    if len({own.get("loader") for own in parameters}) > 1:
        keys.add("loader")
    if all(own.get("page_cache") == own.get("page_cache_reached") for own in parameters):
        keys.discard("page_cache_reached")
    names = " ".join(run.info.run_name for run in runs)

    def order(key: str) -> tuple[bool, bool, str]:
        return key != "loader", f" {key.removeprefix('loader.')}=" not in names, key

    return sorted(keys - INCIDENTAL, key=order)[:_MOST_SETTINGS]


def _axes(runs: Sequence[Any], settings: Sequence[str]) -> list[list[str]]:
    """The axes of each chart of parallel coordinates. Such a chart leaves out a run that lacks one of its axes.

    So a setting that only some runs have, such as one loader's, gets a chart of those runs. The last has all runs.
    """
    charts: list[list[str]] = []
    for key in settings:
        having = [run.data.params for run in runs if key in run.data.params]
        axes = [axis for axis in settings if all(axis in own for own in having)]
        varied = [axis for axis in axes if len({own[axis] for own in having}) > 1]
        axes = [axis for axis in axes if axis in varied or axis == "loader"]
        if key in varied and axes not in charts:
            charts.append(axes)
    return sorted(charts, key=lambda axes: all(axis in run.data.params for run in runs for axis in axes))
