"""A release's commands and flags are still accepted, and still do what they did."""

import logging
import socket
from pathlib import Path

import pytest

from released import DATABASE, VERSIONS, every_version, read_json, restore

pytestmark = pytest.mark.slow

_SHORT = "-m -cd mine -cn other"
_LONG = "--multirun --config-dir mine --config-name other --resolve"
_PLAN = "dataset=tiny loader=blocks loader.block_size=16,32 dry_run=true"

# For each command, its arguments and what they print. "" is the command that measures.
LINES = {
    "": {
        "help": "usage",
        "--version": "loaderbench ",
        f"{_SHORT} {_PLAN}": "block_size=32",
        f"{_LONG} --cfg job --package mlflow": "experiment: seed-7",
        "-c hydra -p hydra.sweep": "dir: multirun/${now:%Y-%m-%d}/${now:%H-%M-%S}",
        "--cfg all": "launcher:",
        "-i defaults": "Defaults List",
        "--info defaults-tree": "Defaults Tree",
        "--info config": "batch_size: 1024",
        "--info plugins": "CampaignSweeper",
        "--info searchpath": "Config search path",
        "--info all": "Installed Hydra Plugins",
    },
    "prepare": {
        f"{_SHORT} {_PLAN}": "block_size=32",
        f"{_LONG} --cfg job --package mlflow": "experiment: seed-7",
        "-c job -p loader": "chunk_size: 256",
        "-i searchpath": "Config search path",
        "--info searchpath": "Config search path",
    },
    "tune": {
        f"{_SHORT} -p loader {_PLAN}": "block_size=32",
        f"{_LONG} --package loader {_PLAN}": "block_size=32",
    },
    "report": {
        "campaign -o short --format json,yaml --format markdown": "short/results.yaml",
        "campaign --output long --min-mixing 0.5": "long/report.html",
    },
    "compare": {"campaign campaign": "past 5%", "campaign campaign --threshold 10%": "past 10%"},
    "sync": {f"campaign --tracking-uri {DATABASE} --experiment other": "--experiment other"},
    "doctor": {"--data-dir data": "in 3 entries"},
    "cache": {
        "--data-dir data": "zarr_shuffled-",
        "list --data-dir data": "zarr_shuffled-",
        "remove --all --data-dir data": "Removed zarr_shuffled-",
    },
}
UI = f"--tracking-uri {DATABASE} --experiment loaderbench --port"


@every_version
def test_the_lines_here_use_every_flag_and_choice(version):
    used = {command: {*" ".join(lines).split()} for command, lines in (LINES | {"ui": [UI]}).items()}
    for command, flags in read_json(version / "interface.json")["commands"].items():
        assert flags.keys() - {"-h", "--help"} <= used[command], command
        assert {choice for choices in flags.values() for choice in choices} <= used[command] | used[""], command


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
    restore(VERSIONS[0])
    Path("mine/other.yaml").write_text("defaults: [config, _self_]\nseed: 7\nmlflow:\n  experiment: seed-${seed}\n")
    for line, printed in LINES[command].items():
        outcome = bench(*command.split(), *line.split())
        assert outcome.status == 0, (line, outcome.err)
        assert printed in outcome.out, line


def test_the_ui_accepts_its_flags(bench):
    """With a port that is taken, it goes as far as it can without starting a server."""
    restore(VERSIONS[0])
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert bench("ui", *UI.split(), port).refused(f"Port {port} is taken")


@every_version
@pytest.mark.parametrize("flag", ["-h", "--help"])
def test_each_command_has_help(version, flag, bench, capfd):
    for command in read_json(version / "interface.json")["commands"]:
        try:
            outcome = bench(*command.split(), flag)
            status, out = outcome.status, outcome.out
        except SystemExit as stop:  # As argparse ends after its help.
            status, out = stop.code, capfd.readouterr().out
        assert status == 0, command
        assert f"bench {command}" in out
