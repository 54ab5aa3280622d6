"""The command line: pick the verb, and for those that take overrides, call the Hydra application.

Each verb is imported only when it is used, so that `--help` and the light ones start at once.
"""

import atexit
import gc
import importlib
import os
import sys
import warnings
from collections.abc import Sequence

from bench.cells.errors import InputError
from bench.system.interrupts import ctrl_c_never_lost
from bench.system.redact import redact

HYDRA_VERBS = ("prepare", "tune", "rerun")  # With no verb, the command measures.
OTHER_VERBS = ("report", "compare", "sync", "ui", "doctor", "cache")  # Each is a module here, with a `main`.
_FOR_HYDRA_ALONE = {"--hydra-help", "--shell-completion", "-sc"}


def main(arguments: Sequence[str] | None = None) -> int:
    """Returns the exit status: 0 if all went well, 1 if a case failed, and 2 for bad input."""
    if arguments is None:
        arguments = sys.argv[1:]
        gc.set_threshold(100_000)  # Imports make many objects and little garbage. This saves most of a second.
        atexit.register(gc.freeze)  # Or Python spends a second collecting all that the libraries imported.
    os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
    # Libraries' warnings about old files would bury the progress. A trial has them in its case's log.
    warnings.simplefilter("ignore")
    warnings.filterwarnings("default", message="Callback ")  # This is how Hydra reports a callback that raised.
    try:
        with ctrl_c_never_lost():
            return _dispatch(list(arguments))
    except KeyboardInterrupt:
        sys.stderr.write("Interrupted.\n")
        return 1
    except (InputError, OSError) as error:
        from bench.cells.errors import cure_for
        from bench.system.console import explained, say

        if isinstance(error, OSError) and not cure_for(error):
            raise
        say(f"Error: {redact(explained(error))}")
        return 2 if isinstance(error, InputError) else 1


def _dispatch(arguments: list[str]) -> int:
    verb = arguments[0] if arguments else ""
    if verb in OTHER_VERBS:
        status: int = importlib.import_module(f"bench.cli.{verb}").main(arguments[1:])
        return status
    if verb in ("help", "--version") or "-h" in arguments or "--help" in arguments:
        from bench.cli import usage

        text = usage.version() if verb == "--version" else usage.help_text()
        sys.stdout.write(f"{text}\n")  # In one write, in case of `| head`.
        return 0
    if _FOR_HYDRA_ALONE.intersection(arguments):
        return _call_hydra(arguments)
    if verb in HYDRA_VERBS:
        return _run_application(verb, arguments[1:])
    if verb.isalpha() and arguments[1:2] != ["="]:
        from bench.cells.errors import suggest

        hint = suggest(verb, HYDRA_VERBS + OTHER_VERBS)
        raise InputError(f"There is no command {verb}. {hint} Settings are written key=value.")
    return _run_application("measure", arguments)


def _run_application(command: str, arguments: list[str]) -> int:
    from bench.campaign.composer import open_composer
    from bench.campaign.search_path import searching
    from bench.cli.arguments import hydra_commands, parse_options

    options = parse_options(arguments)
    with searching(options.config_path, options.config_dir):
        with open_composer(options.config_path, options.config_name) as composer:
            command_lines = hydra_commands(command, options, composer)
        return max(map(_call_hydra, command_lines))


def _call_hydra(arguments: list[str]) -> int:
    """`@hydra.main` reads `sys.argv`, and lets errors through only with HYDRA_FULL_ERROR."""
    from hydra.errors import HydraException
    from omegaconf.errors import OmegaConfBaseException

    from bench.campaign.composer import first_paragraph
    from bench.main import main as application

    os.environ["HYDRA_FULL_ERROR"] = "1"
    argv, sys.argv = sys.argv, ["bench", *arguments]
    try:
        application()
    except SystemExit as stop:
        return stop.code if isinstance(stop.code, int) else 1
    except (HydraException, OmegaConfBaseException) as error:
        raise InputError(f"Hydra cannot use this command: {first_paragraph(error)}") from None
    finally:
        sys.argv = argv
    return 0
