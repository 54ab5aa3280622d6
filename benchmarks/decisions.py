"""How near `bench tune` comes to a full grid's best in a third of its time, and how long a large report takes."""

import itertools
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from harness import measure

from bench.results.folder import CaseFolder

MIN_MIXING, MAX_MEMORY_MB = 0.8, 1000


def bench(folder, *arguments):
    started = time.perf_counter()
    done = subprocess.run(
        [sys.executable, "-m", "bench", *arguments], cwd=folder, capture_output=True, text=True, check=True
    )
    return done.stdout, time.perf_counter() - started


def tune():
    bench(None, "prepare")
    started = time.perf_counter()
    results = measure("sweep=annbatch")
    grid_seconds = time.perf_counter() - started
    grid = {
        frozenset(argument for argument in r["arguments"] if argument.startswith("loader.")): r["metrics"]
        for r in results
    }
    best = max(
        m["samples_per_sec"]
        for m in grid.values()
        if m["mixing"] >= MIN_MIXING and m["peak_memory_mb"] <= MAX_MEMORY_MB
    )
    rates = sorted(metrics["samples_per_sec"] for metrics in grid.values())
    print(f"The grid: {len(grid)} points from {rates[0]:,.0f} to {rates[-1]:,.0f} samples/s in {grid_seconds:.0f} s")

    limits = [
        f"tune.budget_seconds={grid_seconds / 3:.0f}",
        f"tune.min_mixing={MIN_MIXING}",
        f"tune.max_memory_mb={MAX_MEMORY_MB}",
    ]
    with tempfile.TemporaryDirectory() as folder:
        out, seconds = bench(folder, "tune", "loader=annbatch", *limits)
    winner = frozenset(
        argument
        for argument in out.partition("Overrides:\n")[2].splitlines()[0].split()
        if argument.startswith("loader.")
    )
    found = grid[winner]  # Judged by the grid's own measurement of that point.
    print(f"tune: {' '.join(sorted(winner))} in {seconds:.0f} s ({seconds / grid_seconds:.2f} of the grid's time)")
    print(f"  {found['samples_per_sec'] / best:.2f} of the best allowed rate")
    print(f"  mixing {found['mixing']:.2f}, memory {found['peak_memory_mb']:.0f} MB", flush=True)


def report():
    template = CaseFolder(Path(__file__).parents[1] / "tests/released/v1/campaign/0")
    rng = np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as root:
        for number, (loader, size, count) in enumerate(itertools.product(range(10), range(25), range(20))):
            result, folder, factor = template.read(), CaseFolder(Path(root, str(number))), rng.lognormal()
            result.id, result.loader = str(number), f"loader{loader}"
            result.config["loader"] |= {"chunk_size": size, "preload_nchunks": count}
            for metrics in (result.metrics, *(trial.metrics for trial in result.trials)):
                metrics.update({name: value * factor for name, value in metrics.items() if name.startswith("samples")})
            folder.path.mkdir()
            folder.save(result)
        print(f"A report over {number + 1:,} results: {bench(root, 'report', '.')[1]:.1f} s")


if __name__ == "__main__":
    for part in sys.argv[1:] or ["tune", "report"]:
        globals()[part]()
