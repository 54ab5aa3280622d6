"""How preparing data, and the harness itself, grow with the number of rows. Needs 20 GB in the temporary folder."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
from harness import CONF

from bench.io.cache import Cache
from bench.results.folder import CaseFolder
from bench.trial.monitors.memory import MemoryGauge


def run(folder, *arguments):
    """When it started, and the peak memory of the command with all its processes."""
    started, peak, gauge = time.time(), 0, MemoryGauge()
    command = [sys.executable, "-m", "bench", *arguments]
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    process = psutil.Popen(command, cwd=folder, env=os.environ | {"BENCH_DATA_DIR": folder}, **quiet)
    while process.poll() is None:
        peak = max(peak, gauge.read(p.pid for p in [process, *process.children(recursive=True)]) or 0)
        time.sleep(0.02)
    assert process.returncode == 0, command
    return started, peak


def preparing():
    print(f"{'tahoe_like':<16}{'rows':>10}{'seconds':>9}{'us a row':>10}{'peak GB':>9}")
    for n_obs in (100_000, 1_000_000):
        with tempfile.TemporaryDirectory() as folder:
            for store, kind in {"h5ad": "generated", "zarr": "zarr", "zarr_shuffled": "zarr_shuffled"}.items():
                _, peak = run(
                    folder,
                    "prepare",
                    "dataset=tahoe_like",
                    f"dataset.n_obs={n_obs}",
                    "loader=scdataset",
                    f"store={store}",
                )
                [seconds] = [entry.seconds for entry in Cache.at(folder).entries() if entry.name.startswith(f"{kind}-")]
                print(
                    f"{kind:<16}{n_obs:>10,}{seconds:>9.1f}{1e6 * seconds / n_obs:>10.1f}{peak / 1e9:>9.2f}", flush=True
                )


def harness():
    print(f"\n{'one whole epoch':<16}{'rows':>12}{'start-up s':>12}{'all s':>8}{'peak MB':>9}")
    peaks = {}
    for n_obs in (1_000_000, 10_000_000):
        with tempfile.TemporaryDirectory() as folder:
            case = [
                "--config-dir",
                CONF,
                "loader=frugal",
                f"dataset.n_obs={n_obs}",
                "dataset.n_vars=100",
                "dataset.nnz_per_row=4",
            ]
            run(folder, "prepare", *case)
            started, peaks[n_obs] = run(folder, *case, "n_samples=-1", "repeats=1", "hydra.run.dir=out")
            result = CaseFolder(Path(folder, "out")).read()
            seconds = f"{result.started - started:>12.1f}{result.ended - started:>8.1f}"
            print(f"{'':<16}{n_obs:>12,}{seconds}{peaks[n_obs] / 1e6:>9.0f}")
    print(f"Growth: {(peaks[10_000_000] - peaks[1_000_000]) / 9_000_000:.1f} bytes a row")


if __name__ == "__main__":
    for part in sys.argv[1:] or ["preparing", "harness"]:
        globals()[part]()
