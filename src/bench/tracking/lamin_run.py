"""A campaign as a Lamin run, which adds its rows to a versioned artifact."""

import tempfile
from collections.abc import Mapping
from pathlib import Path

import pandas as pd

from bench.console import warn
from bench.contracts import InputError
from bench.io.lamin import connected, find_collection
from bench.redact import redact
from bench.results.folder import CaseFolder
from bench.results.schema import Result
from bench.results.table import as_frame, one_type_each


def track_in_lamin(cases: Mapping[CaseFolder, Result]) -> None:
    """If the campaign asked for it. A failure costs no result."""
    if cases and next(iter(cases.values())).config.get("lamin", {}).get("instance"):
        try:
            if uid := _record(cases):
                print(f"LaminDB: run {uid}")
        except InputError as error:
            warn(f"{redact(str(error))}\nThe results are safe: `bench sync` adds them later.")


def _record(cases: Mapping[CaseFolder, Result]) -> str | None:
    """Returns the run's uid, or None if these results are in the artifact already."""
    results = list(cases.values())
    settings = results[0].config["lamin"]
    frame = as_frame(cases).assign(result_id=[result.id for result in results])
    datasets = [result.config["dataset"] for result in results]
    named = {(own["key"], own["uid"]) for own in datasets if own.get("instance") == settings["instance"]}
    collections = [find_collection(settings["instance"], key, uid) for key, uid in named]
    with connected(settings["instance"]) as ln, tempfile.TemporaryDirectory() as folder:
        latest = ln.Artifact.filter(key=settings["key"], is_latest=True).first()
        earlier = pd.read_parquet(latest.cache(is_run_input=False)) if latest else frame.iloc[:0]
        frame = frame[~frame["result_id"].isin(earlier.get("result_id", ()))]
        if frame.empty:
            return None

        # Not `ln.track()`, which would save this program's source, and take over stdout.
        transform = ln.Transform(key="loaderbench", kind="pipeline").save()
        shared = {
            key: value
            for key, value in results[0].parameters.items()
            if all(r.parameters.get(key) == value for r in results)
        }
        run = ln.Run(
            transform,
            name=results[0].campaign,
            params={key: value for key, value in shared.items() if value is not None},
        ).save()
        run.input_collections.add(*collections)
        file = Path(folder, "results.parquet")
        one_type_each(pd.concat([earlier, frame.assign(run_uid=run.uid)], ignore_index=True)).to_parquet(
            file, index=False
        )
        artifact = ln.Artifact(file, key=settings["key"], run=run).save()
        if settings["project"]:
            project = ln.Project.filter(name=settings["project"]).first() or ln.Project(name=settings["project"]).save()
            run.projects.add(project)
            artifact.projects.add(project)
        run.finished_at, run._status_code = artifact.created_at, 0
        run.save()
        return str(run.uid)
