"""What `bench --help` and `bench --version` print."""

import textwrap

from bench.system.disk import CONF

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


def help_text() -> str:
    lines = []
    for group in ("loader", "dataset", "store", "sweep", "hardware", "workload"):
        names = " ".join(sorted(file.stem for file in (CONF / group).glob("*.yaml")))
        lines.append(textwrap.fill(names, 104, initial_indent=f"  {group + '=':<10}", subsequent_indent=" " * 12))
    return _HELP.format(groups="\n".join(lines))


def version() -> str:
    from bench.system.host import version_of  # It would slow --help down by a third.

    return f"loaderbench {version_of('loaderbench') or '(not installed, run from its source)'}"
