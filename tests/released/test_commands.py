"""The commands and flags that a release's docs showed are still accepted, and still do what they did."""

import logging
import socket

import pytest

from released import DATABASE, V1, restore

pytestmark = pytest.mark.slow

_PLAN = "dataset=tiny loader=blocks loader.block_size=16,32 dry_run=true"

# For each command, its arguments and what they print. "" is the command that measures.
LINES = {
    "": {
        f"-m --config-dir mine {_PLAN}": "block_size=32",
        "--cfg job": "batch_size: 1024",
        "--info": "Installed Hydra Plugins",
    },
    "prepare": {f"-m --config-dir mine {_PLAN}": "block_size=32"},
    "tune": {f"--config-dir mine {_PLAN}": "block_size=32"},
    "report": {
        "campaign --format markdown,json,yaml": "campaign/results.yaml",
        "campaign --min-mixing 0.5": "campaign/report.html",
    },
    "compare": {"campaign campaign --threshold 45%": "over 45% slower"},
    "sync": {f"campaign --tracking-uri {DATABASE}": "Logged 0 new"},
    "doctor": {"--data-dir data": "in 3 entries"},
    "cache": {
        "--data-dir data": "zarr_shuffled-",
        "remove --all --data-dir data": "Removed zarr_shuffled-",
    },
}
UI = f"--tracking-uri {DATABASE} --port"


@pytest.fixture
def _logging_put_back():
    """For --info, Hydra sends every library's debug messages to this test's stdout, from then on."""
    root = logging.getLogger()
    level, handlers = root.level, list(root.handlers)
    yield
    root.setLevel(level)
    root.handlers[:] = handlers


@pytest.mark.usefixtures("_logging_put_back")
@pytest.mark.parametrize("command", LINES, ids=lambda command: command or "measure")
def test_each_flag_is_accepted(command, bench):
    restore(V1)
    for line, printed in LINES[command].items():
        outcome = bench(*command.split(), *line.split())
        assert outcome.status == 0, (line, outcome.err)
        assert printed in outcome.out, line


def test_the_ui_accepts_its_flags(bench):
    """With a port that is taken, it goes as far as it can without starting a server."""
    restore(V1)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert bench("ui", *UI.split(), port).refused(f"Port {port} is taken")


def test_each_command_has_help(bench, capfd):
    for command in [*LINES, "ui"]:
        try:
            outcome = bench(*command.split(), "--help")
            status, out = outcome.status, outcome.out
        except SystemExit as stop:  # As argparse ends after its help.
            status, out = stop.code, capfd.readouterr().out
        assert status == 0, command
        assert f"bench {command}" in out
