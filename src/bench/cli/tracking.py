"""The commands for MLflow: `bench sync` collects campaigns and logs what it lacks, and `bench ui` shows the runs."""

import argparse
import http.client
import os
import platform
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import closing, suppress
from pathlib import Path

from bench.cells.errors import InputError
from bench.report.terminal import print_results
from bench.results.findings import Findings
from bench.results.folder import CaseFolder, load_cases, read_all
from bench.results.schema import Result, exit_status
from bench.results.standard import run_of
from bench.slurm import commands
from bench.slurm.collect import cluster_of, collect_ended, job_ids_of
from bench.system.console import let_ctrl_c_interrupt, say, show, shown, warn
from bench.system.redact import HIDDEN
from bench.tracking.mlflow_pages import RELOADING
from bench.tracking.publish import leave_standard_run, publish, track_in_lamin
from bench.tracking.tracker import Links, Tracker, database_of

type Cases = dict[CaseFolder, Result]
type Destination = tuple[str | None, str]  # A tracking URI, or None for the default, and an experiment.

_HOST = "127.0.0.1"


def sync(arguments: Sequence[str]) -> int:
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


def ui(arguments: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(prog="bench ui", description="Browse the runs in MLflow's UI.")
    parser.add_argument("folder", nargs="?", type=Path, metavar="DIR", help="a campaign's folder. Default: the latest")
    parser.add_argument("--port", type=int, help="default: 5000, or any free one if that is taken")
    parser.add_argument("--tracking-uri", help="default: MLFLOW_TRACKING_URI, or else mlflow.db in this folder")
    parser.add_argument("--experiment", help="default: the campaign's own, or else loaderbench")
    options = parser.parse_args(arguments)

    campaign, name, experiment = None, "", "loaderbench"
    if options.folder:
        folder, result = _a_case_of(options.folder)
        campaign, name, experiment = result.campaign, folder.campaign_name, result.config["mlflow"]["experiment"]
    tracker = Tracker(options.tracking_uri, options.experiment or experiment)
    tracker.require()
    if tracker.database and not tracker.database.exists():
        raise InputError(f"There is no {tracker.database}. Run a benchmark here first, or give --tracking-uri.")
    links = tracker.links(campaign)
    links = links._replace(name=name or links.name)
    if tracker.is_server:
        _print_links(tracker.shown_uri.rstrip("/"), links)
        return 0

    port = _free_port(options.port)
    # The stock command starts 16 processes that take 2.4 GB. The URI goes by the environment, which `ps` does not show.
    environment = os.environ | {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false", "MLFLOW_BACKEND_STORE_URI": tracker.uri}
    command = [sys.executable, "-m", "mlflow", "server", "--host", _HOST, "--port", str(port), "--workers", "1"]
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    with tempfile.TemporaryFile("w+") as log:
        server = subprocess.Popen(command, env=environment, stdout=log, stderr=log, start_new_session=True)
        try:
            while server.poll() is None and not _answers(port):
                time.sleep(0.2)
            if server.poll() is None:
                _print_links(f"http://{_HOST}:{port}", links)
                say(f"From another machine: ssh -N -L {port}:{_HOST}:{port} {socket.gethostname()}\nCtrl-C stops it.")
                let_ctrl_c_interrupt()
                server.wait()
            log.seek(0)
            say(f"MLflow's server stopped: {(log.read().strip().splitlines() or ['no message'])[-1]}")
            return 1
        except KeyboardInterrupt:
            return 0
        finally:
            with suppress(ProcessLookupError):
                os.killpg(server.pid, signal.SIGTERM)
            server.wait()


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
    if run := run_of(campaign.values()):
        leave_standard_run(run, root)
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
            queue = commands.queue(cluster_of(root), job_ids_of(folders))
        except commands.SlurmUnreachable as error:
            warn(f"Cannot ask SLURM about unfinished jobs: {error}.")
            folders, queue = [folder for folder in folders if folder.ended], {}
        collect_ended(folders, queue)


def _a_case_of(root: Path) -> tuple[CaseFolder, Result]:
    cases = load_cases([root])
    if (count := len({result.campaign for result in cases.values()})) > 1:
        raise InputError(f"{root} holds {count} campaigns. Give the folder of one, or none for a list of the latest.")
    return next(iter(cases.items()))


def _print_links(base: str, links: Links) -> None:
    lines = [f"Campaign {links.name}"] if links.name else []
    for title, page in links.pages.items():
        lines.append(f"{title + ':':<12}{base}/{page}")
        if title == "Runs":
            lines.append(f"{'':<12}{RELOADING}")
    if links.others:
        lines.append("\nOther recent campaigns. `bench ui DIR` gives all the links of one.")
        lines += [f"{name}: {base}/{page}" for name, page in links.others]
    show("\n".join(lines))


def _free_port(asked: int | None) -> int:
    for port in [asked] if asked else [5000, 0]:
        with suppress(OSError, OverflowError), socket.create_server((_HOST, port)) as probe:
            return int(probe.getsockname()[1])
    raise InputError(f"Port {asked} is taken or not allowed. Give another --port, or none.")


def _answers(port: int) -> bool:
    with (
        suppress(OSError, http.client.HTTPException),
        closing(http.client.HTTPConnection(_HOST, port, timeout=5)) as client,
    ):
        client.request("GET", "/health")
        return client.getresponse().status == 200
    return False
