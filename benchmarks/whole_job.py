"""Is `job_seconds` true? Hold it against scripts that do the job, on gzip files of real counts, by turns.

python benchmarks/whole_job.py [COPIES] [ROUNDS]

Each script runs in a fresh process, and its clock starts once it has imported its libraries. annbatch's converts the
files first, with the writer of `bench prepare`. In each round, the campaign also converts anew.
"""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

from harness import measure, pbmc, ratio

EPOCHS, LABEL = (1, 10), "copy"


def direct(folder, scratch):
    from bench.direct import DirectLoader

    return lambda: DirectLoader(folder, 1024, label=LABEL)


def annbatch(folder, scratch):
    import anndata
    import zarr
    from annbatch import DatasetCollection, Loader

    import bench.direct.host  # noqa: F401 (converting uses it)
    from bench.datasets.files import Files
    from bench.stores.prepare import Data
    from bench.stores.zarr import ZarrShuffled
    from bench.writers.cache import Cache

    zarr.config.set({"codec_pipeline.path": "zarrs.ZarrsCodecPipeline"})

    def load(group):
        return anndata.AnnData(anndata.io.sparse_dataset(group["X"]), anndata.io.read_elem(group["obs"])[[LABEL]])

    def convert_and_open():
        paths = Data(Files(folder, label=LABEL), ZarrShuffled(), Cache(Path(scratch))).prepare().stored.paths
        loader = Loader(
            batch_size=1024, chunk_size=256, preload_nchunks=64, shuffle=True, preload_to_gpu=False, to="torch"
        )
        return loader.use_collection(DatasetCollection(str(paths[0].parent), mode="r"), load_adata=load)

    return convert_and_open


SCRIPTS = {"direct": direct, "annbatch": annbatch}


def script(name, folder, epochs):
    import torch  # noqa: F401

    with tempfile.TemporaryDirectory() as scratch:
        make_loader = SCRIPTS[name](folder, scratch)
        started = time.perf_counter()
        loader = make_loader()
        for _ in range(int(epochs)):
            for _ in loader:
                pass
        print(time.perf_counter() - started)


def main(copies=12, rounds=5):
    folder = str(pbmc(int(copies)))
    data = ["dataset=files", f"dataset.path={folder}", f"dataset.label={LABEL}", "max_seconds=5", "hardware=cpu"]
    said, took = {}, {}
    for _ in range(int(rounds)):
        for name in SCRIPTS:
            for epochs in EPOCHS:
                with tempfile.TemporaryDirectory() as scratch:
                    [result] = measure(*data, f"loader={name}", f"epochs={epochs}", "repeats=1", f"data_dir={scratch}")
                said.setdefault((name, epochs), []).append(result["metrics"]["job_seconds"])
                command = [sys.executable, __file__, "script", name, folder, str(epochs)]
                took.setdefault((name, epochs), []).append(
                    float(subprocess.run(command, capture_output=True, check=True).stdout)
                )
    for (name, epochs), seconds in took.items():
        figures = [" ".join(f"{value:.2f}" for value in own) for own in (said[name, epochs], seconds)]
        print(
            f"{name}, {epochs} epochs: {ratio(said[name, epochs], seconds)}. Said {figures[0]} s, took {figures[1]} s"
        )


if __name__ == "__main__":
    script(*sys.argv[2:]) if sys.argv[1:2] == ["script"] else main(*sys.argv[1:])
