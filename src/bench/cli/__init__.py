"""Pick the verb. Each is imported only when it is used, so that `--help` and the light ones start at once."""

import atexit
import gc
import importlib
import os
import sys
import textwrap
import warnings
from collections.abc import Sequence

from bench.contracts import InputError
from bench.redact import redact

_VERBS = {
    "prepare": "bench.cli.measure:prepare",
    "tune": "bench.cli.tune:main",
    "report": "bench.cli.report:main",
    "compare": "bench.cli.compare:main",
    "sync": "bench.cli.sync:main",
    "ui": "bench.cli.ui:main",
    "doctor": "bench.cli.doctor:main",
    "cache": "bench.cli.cache:main",
}

_HELP = """\
Which data loader feeds your GPU fastest? Times real libraries, audits their batches, logs to MLflow.

usage: bench [key=value ...] [-m] [--config-dir DIR] [--cfg job]       measure; -m sweeps over key=a,b
       bench prepare [key=value ...]      only generate and convert the data
       bench tune [key=value ...]         search for the best settings: tune.budget_seconds=600,
                                          tune.min_mixing=0.8, tune.max_memory_mb=N
       bench report DIR... [--format F]   write report.html, results.csv and results.parquet
       bench compare OLD NEW              exit 1 if anything got slower
       bench sync DIR...                  collect a campaign's jobs, and log what MLflow lacks
       bench ui | doctor | cache          browse the runs | check this machine | list or remove stores

  bench loader=annbatch,scdataset,mapped_collection -m
  bench loader=annbatch loader.chunk_size=64,256 -m
  bench sweep=shootout dataset=files 'dataset.path=atlas/*.h5ad' dataset.label=cell_type
  bench sweep=workers hardware=slurm_gpu hardware.partition=gpu dry_run=true

{groups}

  batch_size=1024  shuffle=true  drop_last=false  seed=0  repeats=3  step_ms=0
  max_seconds=S  n_samples=N (-1: one epoch)     the timed window ends at whichever comes first
  page_cache=auto|warm|cold|asis  output=native|sparse|dense  data_dir=DIR  mlflow.tracking_uri=URI
  resume=true hydra.sweep.dir=DIR  dry_run=true  detach=true

`bench loader=scdataset --cfg job` lists every setting. Exit status: 0 ok, 1 a case failed, 2 bad input."""


def main(arguments: Sequence[str] | None = None) -> int:
    if arguments is None:
        atexit.register(gc.freeze)  # Or Python spends a second collecting all that the libraries imported.
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
    # Libraries' warnings about old files would bury the progress. A trial has them in its case's log.
    warnings.simplefilter("ignore")
    verb = arguments[0] if arguments else ""
    try:
        if verb in ("help", "--version") or (
            verb not in _VERBS.keys() - {"prepare", "tune"} and {"-h", "--help"} & {*arguments}
        ):
            sys.stdout.write(f"{_version() if verb == '--version' else _help()}\n")  # At once, in case of `| head`.
            return 0
        if verb.isalpha() and verb not in _VERBS and arguments[1:2] != ["="]:
            from bench.schema import suggest

            raise InputError(f"There is no command {verb}. {suggest(verb, _VERBS)} Settings are written key=value.")
        module, _, function = _VERBS.get(verb, "bench.cli.measure:measure").partition(":")
        status: int = getattr(importlib.import_module(module), function)(arguments[verb in _VERBS :])
    except InputError as error:
        print(f"Error: {redact(str(error))}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return 1
    return status


def _help() -> str:
    from bench.io.disk import CONF

    lines = []
    for group in ("loader", "dataset", "store", "sweep", "hardware", "workload"):
        names = " ".join(sorted(file.stem for file in (CONF / group).glob("*.yaml")))
        lines.append(textwrap.fill(names, 104, initial_indent=f"  {group + '=':<10}", subsequent_indent=" " * 12))
    return _HELP.format(groups="\n".join(lines))


def _version() -> str:
    from bench.host import version_of

    return f"loaderbench {version_of('loaderbench') or '(not installed, run from its source)'}"
