"""`bench sync`: close the cases whose jobs are gone, and log to MLflow whatever it lacks."""

import argparse
import os
import platform
from collections.abc import Sequence
from pathlib import Path

from bench.console import say, shown, warn
from bench.contracts import InputError
from bench.redact import HIDDEN
from bench.report.export import publish
from bench.report.findings import Findings
from bench.report.terminal import print_results
from bench.results.folder import INTERRUPTED, CaseFolder, load_cases, read_all
from bench.results.schema import Result, exit_status
from bench.slurm import collect, commands
from bench.tracking.lamin_run import track_in_lamin
from bench.tracking.tracker import Tracker, database_of


def main(arguments: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="bench sync", description="Collect campaigns, and log each case to MLflow once."
    )
    parser.add_argument("folders", nargs="+", type=Path, metavar="DIR")
    parser.add_argument(
        "--tracking-uri",
        help="default: MLFLOW_TRACKING_URI, or where the campaign was meant to log, or else mlflow.db in this folder",
    )
    parser.add_argument("--experiment", help="default: the campaign's own")
    options = parser.parse_args(arguments)

    cases = load_cases(options.folders)
    _collect(
        [
            folder
            for folder, result in cases.items()
            if not folder.ended or (folder.job_id and result.overlapping_jobs is None)
        ]
    )

    destinations: dict[tuple[str | None, str], list[CaseFolder]] = {}
    results = read_all(cases)
    ran_here = {result.campaign for folder, result in results.items() if _was_launched_here(folder, result)}
    for folder, result in results.items():
        if folder.ended and (not folder.job_id or result.overlapping_jobs is not None):
            saved = result.config["mlflow"]
            uri = options.tracking_uri or os.environ.get("MLFLOW_TRACKING_URI") or _saved_uri(result, ran_here)
            if uri and HIDDEN in uri:
                raise InputError(
                    f"The credentials of {uri} were not saved. Set MLFLOW_TRACKING_URI, or give --tracking-uri."
                )
            destinations.setdefault((uri, options.experiment or saved["experiment"]), []).append(folder)

    ended = [folder for folders in destinations.values() for folder in folders]
    print_results(read_all(ended))
    all_logged = True
    for (uri, experiment), folders in destinations.items():
        tracker = Tracker(uri, experiment)
        if tracker.log_all(folders):
            print(f"\nLogged {tracker.n_new} new of {len(folders)} cases. MLflow: {tracker.how_to_view()}")
        else:
            all_logged = False
            if not tracker.is_installed:
                warn("MLflow is not installed, so nothing was logged. Run this on a machine that has it.")
        for root in dict.fromkeys(folder.campaign_root for folder in folders):
            own = read_all(folder for folder in cases if folder.campaign_root == root)
            if all(folder.ended for folder in own):
                track_in_lamin(own)
            stale = tracker.n_new or not (root / "report.html").exists()
            if stale and all(folder.ended for folder in own) and (report := publish(Findings(own), root, tracker)):
                print(f"Report: {shown(report)}")
    if len(ended) < len(cases):
        say(f"{len(cases) - len(ended)} of {len(cases)} cases are still queued or running. Run this again later.")
    return int(not all_logged or bool(ended and exit_status(read_all(ended).values())))


def _was_launched_here(folder: CaseFolder, result: Result) -> bool:
    """A job's host is a compute node, so there the one who submitted it has to do."""
    return folder.is_mine if folder.job_id else result.host.get("name") == platform.node()


def _saved_uri(result: Result, ran_here: set[str]) -> str | None:
    """Where the case was meant to log, or None for this machine's default if that is a path of another machine."""
    uri: str | None = result.config["mlflow"]["tracking_uri"]
    database = database_of(uri) if uri else None
    if database is None or os.access(database, os.F_OK):  # Unlike `exists`, it is False in a folder that is closed.
        return uri
    return uri if result.campaign in ran_here and database.parent.is_dir() else None


def _collect(unsettled: Sequence[CaseFolder]) -> None:
    for folder in unsettled:
        if not folder.job_id and not folder.has_launcher:
            folder.end_without_result("failed", INTERRUPTED)
    # The queue shows only this user's jobs, so it says nothing of a colleague's.
    if submitted := [folder for folder in unsettled if folder.job_id and (folder.ended or folder.is_mine)]:
        try:
            queue = commands.queue()
        except commands.SlurmUnreachable as error:
            warn(f"Cannot ask SLURM about unfinished jobs: {error}.")
            submitted, queue = [folder for folder in submitted if folder.ended], {}
        for _ in collect.close_ended(submitted, queue):
            pass
