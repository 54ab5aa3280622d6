"""Each adapter under the harness against the same library in a plain loop, and what a trial costs beyond its window."""

import statistics
import subprocess
import sys
from pathlib import Path

from harness import measure

from bench.datasets.generated import Generated
from bench.io.cache import Cache
from bench.stores.h5ad import H5ad
from bench.stores.prepare import Data
from bench.stores.zarr import ZarrShuffled

ROUNDS, SECONDS = 5, 6
# The slow ones get fewer rows, so that both sides time whole epochs.
CASES = {
    "annbatch": (50_000, ZarrShuffled(), []),
    "scdataset": (50_000, H5ad(), ["loader.num_workers=2"]),
    "mapped_collection": (4096, H5ad(), ["loader.num_workers=2"]),
    "anndata_backed": (20_000, H5ad(), []),
}


def main(names):
    print(f"{'loader':<20}{'plain':>9}{'harness':>9}{'ratio':>7}{'trial overhead':>16}")
    for name in names:
        n_obs, store, settings = CASES[name]
        paths = Data(Generated(n_obs, 20_000), store, Cache.at(None)).prepare().stored.paths
        command = [sys.executable, Path(__file__).with_name("plain_loops.py"), name, str(SECONDS), *paths]
        case = [f"loader={name}", f"dataset.n_obs={n_obs}", *settings]
        plain, harnessed = [], []
        for _ in range(ROUNDS):
            plain.append(float(subprocess.run(command, capture_output=True, check=True).stdout.split()[-1]))
            [result] = measure(*case, f"max_seconds={SECONDS}", "repeats=1")
            harnessed.append(result["metrics"]["samples_per_sec"])

        # All that is neither open, first batch nor window counts here, the audit too.
        [result] = measure(*case, "max_seconds=0.5", "workload.warmup_seconds=0", "repeats=4")
        timed = sum(
            t["seconds"] + t["metrics"]["open_seconds"] + t["metrics"]["first_batch_seconds"] for t in result["trials"]
        )
        overhead = (result["ended"] - result["started"] - timed) / len(result["trials"])
        print("rounds:", *(f"{h:.0f}/{p:.0f}" for h, p in zip(harnessed, plain, strict=True)), file=sys.stderr)
        plain, harnessed = statistics.median(plain), statistics.median(harnessed)
        print(f"{name:<20}{plain:>9,.0f}{harnessed:>9,.0f}{harnessed / plain:>7.2f}{overhead:>14.2f} s", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:] or CASES)
