"""A training job on `tahoe_like`: `direct` against itself with all genes and against its peers, in interleaved rounds.

python benchmarks/training.py warm|out_of_core [ROUNDS]
"""

import shutil
import statistics
import sys
import tempfile
from pathlib import Path

import anndata
import h5py
import numpy as np
import pandas as pd
from harness import measure, rate_of, ratio

from bench.datasets.generated import Generated
from bench.writers.cache import Cache

LEAST_MIXING = 0.95


def write_annotated(folder):
    """A copy of `tahoe_like` that also has a donor and an age for each cell."""
    rng = np.random.default_rng(0)
    for path in Generated(200_000, 62_710, n_files=14).source(Cache.at(None)).paths:
        with h5py.File(shutil.copy(path, folder), "r+") as file:
            obs = anndata.io.read_elem(file["obs"])
            obs["donor"] = pd.Categorical(rng.choice([f"donor{index}" for index in range(300)], len(obs)))
            obs["age"] = rng.uniform(20, 80, len(obs))
            anndata.io.write_elem(file, "obs", obs)


def name_of(result):
    config = result["config"]
    words = [result["loader"], result["conditions"]["store"], "" if config["genes"] else "all genes"]
    words += [key for key in ("balance", "group_by", "cut_store") if config[key]]
    words += ["dense"] if config["output"] else []
    return " ".join(filter(None, words))


def main(regime, n_rounds=4):
    with tempfile.TemporaryDirectory(dir=".") as scratch:
        folder = Path(scratch, "atlas").absolute()
        folder.mkdir()
        write_annotated(folder)
        common = ["dataset=files", f"dataset.path={folder}", "dataset.label=cell_line", f"page_cache={regime}"]
        common += [f"data_dir={folder.parent}/stores"]
        dense = ["loader=direct", "genes=null,2000", "extras=[obs/donor,obs/age,obs/plate]", "output=dense", "-m"]
        rounds = [
            measure(*common, "sweep=training_job") + measure(*common, *dense, "repeats=1", "max_seconds=4")
            for _ in range(int(n_rounds))
        ]
    best = {}
    for results in sorted(zip(*rounds, strict=True), key=lambda results: statistics.median(map(rate_of, results))):
        if statistics.median(result["metrics"]["mixing"] for result in results) >= LEAST_MIXING:
            best[name_of(results[0])] = results
    ours = list(map(rate_of, best["direct h5ad"]))
    for name, results in best.items():
        median = {
            key: statistics.median(result["metrics"].get(key, 0) for result in results)
            for key in ("samples_per_sec", "mixing", "peak_memory_mb", "conversion_seconds", "store_size_mb")
        }
        print(
            f"{name:<34}{median['samples_per_sec']:>10,.0f}  mixing {median['mixing']:.2f}  "
            f"{median['peak_memory_mb']:>6,.0f} MB  store {median['store_size_mb']:,.0f} MB "
            f"in {median['conversion_seconds']:.0f} s  direct over it {ratio(ours, map(rate_of, results))}  "
            f"{ {result['conditions']['page_cache'] for result in results} }"
        )
    print("Mixed too poorly:", sorted({name_of(result) for result in rounds[0]} - set(best)))


if __name__ == "__main__":
    main(*sys.argv[1:])
