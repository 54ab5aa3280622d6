"""`bench sync`: close the cases whose jobs are gone, and log to MLflow whatever it lacks."""

import argparse
import os
import platform
from collections.abc import Sequence
from pathlib import Path

from bench.cells.errors import InputError
from bench.report.terminal import print_results
from bench.results.findings import Findings
from bench.results.folder import CaseFolder, load_cases, read_all
from bench.results.schema import Result, exit_status
from bench.slurm import collect, commands
from bench.slurm.job_state import cluster_of
from bench.system.console import say, show, shown, warn
from bench.system.redact import HIDDEN
from bench.tracking.lamin_run import track_in_lamin
from bench.tracking.publish import publish
from bench.tracking.tracker import Tracker, database_of

type Cases = dict[CaseFolder, Result]
type Destination = tuple[str | None, str]  # A tracking URI, or None for the default, and an experiment.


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

    found = load_cases(options.folders)
    _collect([folder for folder, result in found.items() if not _is_final(result)])
    cases = read_all(found)
    final = {folder: result for folder, result in cases.items() if _is_final(result)}
    destinations = _destinations(cases, options.tracking_uri, options.experiment)
    print_results(Findings(cases))

    all_logged = True
    for (uri, experiment), folders in destinations.items():
        tracker = Tracker(uri, experiment)
        is_logged = tracker.log_all(folders)
        all_logged &= is_logged
        show()
        for root in dict.fromkeys(folder.campaign_root for folder in folders):
            campaign = {folder: result for folder, result in cases.items() if folder.campaign_root == root}
            _publish_if_ended(campaign, root, tracker)
        if is_logged:
            show(f"Logged {tracker.n_new} new of {len(folders)} cases. MLflow: {tracker.how_to_view()}")
        elif not tracker.is_installed:
            warn("MLflow is not installed, so nothing was logged. Run this on a machine that has it.")
    if len(final) < len(cases):
        say(f"{len(cases) - len(final)} of {len(cases)} cases are still queued or running. Run this again later.")
    if not all_logged:
        return 1
    return exit_status(final.values()) if final else 0


def _is_final(result: Result) -> bool:
    return result.state == "ended" and result.collected


def _destinations(cases: Cases, uri: str | None, experiment: str | None) -> dict[Destination, list[CaseFolder]]:
    """The cases that can be logged by now, under where each is to go."""
    ran_here = {result.campaign for folder, result in cases.items() if _was_launched_here(folder, result)}
    destinations: dict[Destination, list[CaseFolder]] = {}
    for folder, result in cases.items():
        if not _is_final(result):
            continue
        chosen = uri or os.environ.get("MLFLOW_TRACKING_URI") or _saved_uri(result, ran_here)
        if chosen and HIDDEN in chosen:
            raise InputError(
                f"The credentials of {chosen} were not saved. Set MLFLOW_TRACKING_URI, or give --tracking-uri."
            )
        destinations.setdefault((chosen, experiment or result.config["mlflow"]["experiment"]), []).append(folder)
    return destinations


def _publish_if_ended(campaign: Cases, root: Path, tracker: Tracker) -> None:
    if any(result.state != "ended" for result in campaign.values()):
        return
    track_in_lamin(campaign)
    is_up_to_date = not tracker.n_new and (root / "report.html").exists()
    if not is_up_to_date and (report := publish(Findings(campaign), root, tracker)):
        show(f"Report: {shown(report)}")


def _was_launched_here(folder: CaseFolder, result: Result) -> bool:
    """A SLURM job records a compute node as its host, so there it is enough that this user submitted it."""
    return folder.is_mine if folder.job_id else result.host.get("name") == platform.node()


def _saved_uri(result: Result, ran_here: set[str]) -> str | None:
    """Where the case was meant to log, or None for this machine's default if that is a path of another machine."""
    uri: str | None = result.config["mlflow"]["tracking_uri"]
    database = database_of(uri) if uri else None
    if database is None or os.access(database, os.F_OK):  # Unlike `exists`, it is False in a folder that is closed.
        return uri
    return uri if result.campaign in ran_here and database.parent.is_dir() else None


def _collect(unfinished: Sequence[CaseFolder]) -> None:
    """Close those of these cases that nothing is working on any more."""
    for folder in unfinished:
        if not folder.job_id and not folder.has_launcher:
            folder.interrupt()
    # The queue shows only this user's jobs, so it says nothing of a colleague's.
    submitted = [folder for folder in unfinished if folder.job_id and (folder.ended or folder.is_mine)]
    for root in {folder.campaign_root for folder in submitted}:
        folders = [folder for folder in submitted if folder.campaign_root == root]
        try:
            queue = commands.queue(cluster_of(root), collect.job_ids_of(folders))
        except commands.SlurmUnreachable as error:
            warn(f"Cannot ask SLURM about unfinished jobs: {error}.")
            folders, queue = [folder for folder in folders if folder.ended], {}
        collect.collect_ended(folders, queue)
