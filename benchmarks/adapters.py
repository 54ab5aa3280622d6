"""Each adapter in the harness's timed loop, against the same library in a plain loop.

python benchmarks/adapters.py [ROUNDS] [LOADER ...] [key=value ...]

Each side has a process of its own, and they take turns epoch by epoch. So what slows the machine slows both.
Any key=value chooses other data than `small`, whose label must be `cell_line` too.
"""

import gc
import importlib
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
import warnings
from dataclasses import replace
from pathlib import Path

import numpy as np
from harness import ratio

from bench.allocation import limits
from bench.campaign.cases import plan_cases
from bench.campaign.composer import open_composer
from bench.campaign.expand import expand
from bench.delivery.choose import open_delivery
from bench.report.formatting import short
from bench.trial.loop import Loop
from bench.workloads.window import Hooks, Window

# The rows of `small` for each loader. The slow ones get fewer, so that their turns are short.
ROWS = {
    **dict.fromkeys(
        ["annbatch", "cellstream", "direct", "hf_datasets", "homeobox", "scdataset", "scdl", "scvi"], 50_000
    ),
    **dict.fromkeys(["anndata_backed", "memory", "slaf", "soma", "tiledb_ml"], 12_288),
    **dict.fromkeys(["cell_load", "deeplake", "mapped_collection"], 4096),
}
# The epochs of each side in a round, after a first one. The fast loaders get more, so that each side runs for seconds.
FEW_EPOCHS, EPOCHS = 3, {"annbatch": 6, "cellstream": 15, "direct": 40, "memory": 6, "scvi": 12}
WITH_TWO_WORKERS = ("cell_load", "hf_datasets", "mapped_collection", "scdataset", "scdl")


def case_of(name, settings=()):
    workers = ["loader.num_workers=2"] if name in WITH_TWO_WORKERS else []
    command = [f"loader={name}", "hardware=cpu", *(settings or [f"dataset.n_obs={ROWS[name]}"]), *workers]
    with open_composer() as composer:
        [planned] = plan_cases(composer, expand(composer, command))
    return planned.case.on(limits(), gpu=False)


def start_as_a_script():
    """Fork workers as a script would, and keep the libraries' chatter out of the table."""
    multiprocessing.set_start_method("fork", force=True)
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    warnings.simplefilter("ignore")


def plain_side(name, stored, other_side):
    """Run an epoch whenever the other side asks, and answer with its rows and its seconds."""
    start_as_a_script()
    epoch = getattr(importlib.import_module("plain_loops"), name)([str(path) for path in stored.paths])
    while other_side.recv():
        started = time.perf_counter()
        other_side.send((sum(epoch()), time.perf_counter() - started))


def harness_side(name, case, stored, other_side, report):
    """Give the plain loop a turn before each epoch, off the clock. Report both rates, without the first epochs."""
    start_as_a_script()
    for module in case.preload:  # As the fork server does for a trial.
        importlib.import_module(module)
    gc.freeze()
    turns, n_epochs = [], EPOCHS.get(name, FEW_EPOCHS)

    def give_turn():
        other_side.send(True)
        turns.append(other_side.recv())

    with (
        tempfile.TemporaryDirectory() as folder,
        case.open_epochs(stored, replace(case.request, artifacts=Path(folder))) as epochs,
    ):
        delivery = open_delivery("cpu", case.output, pinned=False, with_labels=False)
        loop = Loop(epochs, delivery, Hooks(before_epoch=give_turn))
        # A warm-up ends with the first epoch.
        record = loop.run(Window(samples=n_epochs * stored.shape[0]), warmup_seconds=np.inf)
    rows, seconds = np.sum(turns[1 : 1 + n_epochs], axis=0)
    other_side.send(False)
    report.send((rows / seconds, record.sizes[record.window].sum() / record.ends[-1]))


def rates(context, name, case, stored):
    """Those of the plain loop and of the harness, in one round."""
    (one_end, other_end), (results, report) = context.Pipe(), context.Pipe(duplex=False)
    sides = [
        context.Process(target=plain_side, args=(name, stored, one_end)),
        context.Process(target=harness_side, args=(name, case, stored, other_end, report)),
    ]
    for side in sides:
        side.start()
    for end in (one_end, other_end, report):
        end.close()  # So that a side that fails ends the wait.
    plain, harnessed = results.recv()
    for side in sides:
        side.join()
    print(f"{name}: {harnessed:,.0f} against {plain:,.0f}", file=sys.stderr, flush=True)
    return plain, harnessed


def main(n_rounds, names, settings):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["__main__", "plain_loops"])
    print("| loader | plain loop | harness | harness / plain |\n|---|--:|--:|--:|")
    for name in names:
        case = case_of(name, settings)
        stored = case.data.prepare().stored
        plain, harnessed = zip(*(rates(context, name, case, stored) for _ in range(n_rounds)), strict=True)
        medians = " | ".join(short(statistics.median(side)) for side in (plain, harnessed))
        print(f"| `{name}` | {medians} | {ratio(harnessed, plain)} |", flush=True)


if __name__ == "__main__":
    loaders = [word for word in sys.argv[2:] if "=" not in word]
    overrides = [word for word in sys.argv[2:] if "=" in word]
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 5, loaders or sorted(ROWS), overrides)
