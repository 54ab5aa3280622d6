"""The command line: pick the verb, and for those that take overrides, call the Hydra application.

Each verb is imported only when it is used, so that `--help` and the light ones start at once.
"""

import atexit
import gc
import os
import pkgutil
import sys
import textwrap
import warnings
from collections.abc import Sequence

from bench.cells.errors import InputError, cure_for, suggest
from bench.system.console import ctrl_c_never_lost
from bench.system.disk import CONF
from bench.system.redact import redact

HYDRA_VERBS = ("prepare", "tune", "rerun")  # With no verb, the command measures.
OTHER_VERBS = {
    "report": "bench.cli.results:report",
    "compare": "bench.cli.results:compare",
    "sync": "bench.cli.tracking:sync",
    "ui": "bench.cli.tracking:ui",
    "doctor": "bench.cli.doctor:main",
    "cache": "bench.cli.cache:main",
}
_FOR_HYDRA_ALONE = {"--hydra-help", "--shell-completion", "-sc"}
_HELP = """\
Which data loader feeds your GPU fastest? Times real libraries, audits their batches, logs to MLflow.

usage: bench [key=value ...] [-m] [--config-dir DIR] [--cfg job]       measure; -m sweeps over key=a,b
       bench prepare [key=value ...]      only generate and convert the data
       bench tune [key=value ...]         find the best settings: tune.budget_seconds=600 tune.min_mixing=0.8
       bench rerun DIR [key=value ...]    measure a saved campaign's cases again, on this machine
       bench report DIR... [--format F]   write report.html, results.csv and results.parquet
       bench compare OLD [NEW]            exit 1 if anything got slower, and 3 if that cannot be told
       bench sync DIR...                  collect a campaign's jobs, and log what MLflow lacks
       bench ui [DIR] | doctor | cache    browse the runs | check this machine | list or remove stores

  bench loader=annbatch loader.chunk_size=64,256 -m
  bench sweep=shootout dataset=files 'dataset.path=atlas/*.h5ad' dataset.label=cell_type
  bench loader=annbatch,direct workload.model=vae -m      # or your own: workload.model=train.make_step
  bench sweep=workers hardware=slurm_gpu hardware.partition=gpu dry_run=true

{groups}

  batch_size=1024  shuffle=true  drop_last=false  seed=0  repeats=N (default: until sure)  epochs=N  step_ms=0
  genes=2000|FILE  'where.donor=[a,b]'  'extras=[obs/age]'  balance=COLUMN  group_by=COLUMN  cut_store=true
  max_seconds=S  n_samples=N (-1: one epoch)     the timed window ends at whichever comes first
  page_cache=warm|cold|out_of_core|asis  output=native|sparse|dense  data_dir=DIR  mlflow.tracking_uri=URI
  resume=true hydra.sweep.dir=DIR  dry_run=true  detach=true

`--cfg job` lists all settings, `--hydra-help` more flags. Exit status: 0 ok, 1 a case failed, 2 bad input."""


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
        from bench.system.console import explained, say

        if isinstance(error, OSError) and not cure_for(error):
            raise
        say(f"Error: {redact(explained(error))}")
        return 2 if isinstance(error, InputError) else 1


def _dispatch(arguments: list[str]) -> int:
    verb = arguments[0] if arguments else ""
    if verb in OTHER_VERBS:
        status: int = pkgutil.resolve_name(OTHER_VERBS[verb])(arguments[1:])
        return status
    if verb in ("help", "--version") or "-h" in arguments or "--help" in arguments:
        text = _version() if verb == "--version" else _help_text()
        sys.stdout.write(f"{text}\n")  # In one write, in case of `| head`.
        return 0
    if _FOR_HYDRA_ALONE.intersection(arguments):
        return _call_hydra(arguments)
    if verb in HYDRA_VERBS:
        return _run_application(verb, arguments[1:])
    if verb.isalpha() and arguments[1:2] != ["="]:
        hint = suggest(verb, [*HYDRA_VERBS, *OTHER_VERBS])
        raise InputError(f"There is no command {verb}. {hint} Settings are written key=value.")
    return _run_application("measure", arguments)


def _run_application(command: str, arguments: list[str]) -> int:
    from bench.campaign.composer import open_composer, searching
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


def _help_text() -> str:
    lines = []
    for group in ("loader", "dataset", "store", "sweep", "hardware", "workload"):
        names = " ".join(sorted(file.stem for file in (CONF / group).glob("*.yaml")))
        lines.append(textwrap.fill(names, 104, initial_indent=f"  {group + '=':<10}", subsequent_indent=" " * 12))
    return _HELP.format(groups="\n".join(lines))


def _version() -> str:
    from bench.system.host import version_of  # It would slow --help down by a third.

    return f"loaderbench {version_of('loaderbench') or '(not installed, run from its source)'}"
