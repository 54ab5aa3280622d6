"""Publish a whole campaign: its report in MLflow, and its rows in a versioned artifact of LaminDB."""

import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from bench.cells.errors import InputError
from bench.report.answers import answers
from bench.report.export import as_markdown, write_report
from bench.report.standard import write_runs
from bench.results.findings import Findings
from bench.results.folder import CaseFolder, as_frame, one_type_each
from bench.results.schema import Result
from bench.results.standard import Run
from bench.system.console import show, shown, warn
from bench.system.lamin import connected, find_collection
from bench.system.redact import redact
from bench.tracking.tracker import Tracker

_COMPLETED = 0  # LaminDB's status code for a run that ended well.


def publish(findings: Findings, folder: Path, tracker: Tracker) -> Path | None:
    """Returns the report's page. It goes to the run of the leading case, since a campaign has no run of its own."""
    try:
        files = write_report(findings, folder)
    except OSError as error:  # A full disk must not hide the results.
        warn(f"Cannot write the report to {folder}: {error.strerror}. Try `bench report` with --output.")
        return None
    answer = answers(findings)[0]
    first = answer.first or next(iter(findings.measured or findings.cases.values()))
    tracker.attach(first, files, description=as_markdown(answer) if answer.verdicts else "")
    return files[0]


def leave_standard_run(run: Run, root: Path) -> None:
    """Write the folder that can be added to the project's results, and a page of it, in the campaign's folder."""
    try:
        folder = run.save(root / "standard")
        [page] = write_runs([run], folder.parent, ["html"])
    except OSError as error:
        warn(f"Cannot write the standard run to {root}: {error.strerror}. Make room, and run `bench sync` on it.")
        return
    show(f"These tables: {shown(page)}")
    if problems := run.problems():
        show(f"{shown(folder)} cannot be published, since {problems[0]}.")
    else:
        show(f"To publish them, add {shown(folder)} to results/ in loaderbench's repository.")


def track_in_lamin(cases: Mapping[CaseFolder, Result]) -> None:
    """Record the campaign in LaminDB, if its config names an instance. A failure to connect is only a warning."""
    results = list(cases.values())
    if not results or not results[0].config.get("lamin", {}).get("instance"):
        return
    try:
        uid = _record(cases)
    except InputError as error:
        warn(f"{redact(str(error))}\nThe results are safe: `bench sync` adds them later.")
        return
    if uid:
        show(f"LaminDB: run {uid}")


def _record(cases: Mapping[CaseFolder, Result]) -> str | None:
    """Make a run, and add the results to the artifact. Returns the run's uid, or None if they are there already."""
    results = list(cases.values())
    settings = results[0].config["lamin"]
    frame = as_frame(cases).assign(result_id=[result.id for result in results])
    collections = _input_collections(results, settings["instance"])
    with connected(settings["instance"]) as ln, tempfile.TemporaryDirectory() as folder:
        latest = ln.Artifact.filter(key=settings["key"], is_latest=True).first()
        earlier_rows = pd.read_parquet(latest.cache(is_run_input=False)) if latest else frame.iloc[:0]
        new_rows = frame[~frame["result_id"].isin(earlier_rows.get("result_id", ()))]
        if new_rows.empty:
            return None

        # Not `ln.track()`, which would save this program's source, and take over stdout.
        transform = ln.Transform(key="loaderbench", kind="pipeline").save()
        run = ln.Run(transform, name=results[0].campaign, params=_shared_parameters(results)).save()
        run.input_collections.add(*collections)

        file = Path(folder, "results.parquet")
        all_rows = pd.concat([earlier_rows, new_rows.assign(run_uid=run.uid)], ignore_index=True)
        one_type_each(all_rows).to_parquet(file, index=False)
        artifact = ln.Artifact(file, key=settings["key"], run=run).save()
        if settings["project"]:
            project = ln.Project.filter(name=settings["project"]).first() or ln.Project(name=settings["project"]).save()
            run.projects.add(project)
            artifact.projects.add(project)
        run.finished_at = artifact.created_at
        run._status_code = _COMPLETED
        run.save()
        return str(run.uid)


def _input_collections(results: Sequence[Result], instance: str) -> list[Any]:
    """The collections of this instance that the cases read."""
    datasets = [result.config["dataset"] for result in results]
    names = {(dataset["key"], dataset["uid"]) for dataset in datasets if dataset.get("instance") == instance}
    return [find_collection(instance, key, uid) for key, uid in names]


def _shared_parameters(results: Sequence[Result]) -> dict[str, Any]:
    """The parameters that are set, and to the same value in every case."""
    first, *others = [result.parameters for result in results]
    shared = {}
    for key, value in first.items():
        if value is not None and all(other.get(key) == value for other in others):
            shared[key] = value
    return shared
