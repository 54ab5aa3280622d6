"""`bench ui`: a light MLflow UI on loopback, and the links that open on something worth seeing."""

import argparse
import http.client
import os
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
from bench.results.folder import CaseFolder, load_cases
from bench.results.schema import Result
from bench.system.console import say, show
from bench.system.interrupts import let_ctrl_c_interrupt
from bench.tracking.mlflow_pages import RELOADING
from bench.tracking.tracker import Links, Tracker

_HOST = "127.0.0.1"


def main(arguments: Sequence[str]) -> int:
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
