"""`DirectLoader` and cellstream, warm, in plain loops with no harness."""

import multiprocessing
import statistics
import sys
import time
import warnings
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import cellstream
import numpy as np
from harness import ratio

from bench.datasets.generated import Generated
from bench.direct import DirectLoader
from bench.io.cache import Cache
from bench.stores.cellstream import Cellstream
from bench.stores.h5ad import H5ad
from bench.stores.prepare import Data
from bench.trial import page_cache

ROUNDS = int(sys.argv[1]) if len(sys.argv) > 1 else 5
N_OBS, BATCH_SIZE, SECONDS = 200_000, 4096, 4


def timed(open_loader, *arguments):
    """The seconds to open a loader and take its first epoch, and its rows a second over the whole epochs after that."""
    warnings.simplefilter("ignore")
    started = time.perf_counter()
    epoch = open_loader(*arguments)
    epoch()
    warm, n_rows = time.perf_counter(), 0
    while time.perf_counter() - warm < SECONDS:
        n_rows += epoch()
    return warm - started, n_rows / (time.perf_counter() - warm)


def open_direct(paths, block_size):
    loader = DirectLoader(paths, BATCH_SIZE, block_size=block_size)
    return lambda: sum(batch.x.shape[0] for batch in loader)


def open_cellstream(paths):
    archive, rng, pool = cellstream.open(paths[0]), np.random.default_rng(0), ThreadPoolExecutor(2)

    def epoch():
        batches = np.split(rng.permutation(N_OBS), range(BATCH_SIZE, N_OBS, BATCH_SIZE))
        return sum(pool.map(lambda rows: archive.gather_rows(np.sort(rows), 1, np.float32).shape[0], batches))

    return epoch


def in_fresh_process(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
        return fresh.submit(function, *arguments).result()


def main():
    dataset = Generated(N_OBS, 62_710, n_files=14)
    plain, archive = (Data(dataset, store, Cache.at(None)).prepare().stored.paths for store in (H5ad(), Cellstream()))
    page_cache.warm([*plain, *archive])
    loaders = {
        "cellstream": (open_cellstream, archive),
        "direct, random rows": (open_direct, plain, 1),
        "direct, its default blocks": (open_direct, plain, None),
    }
    rounds = [{name: in_fresh_process(timed, *how) for name, how in loaders.items()} for _ in range(ROUNDS)]
    theirs = [figures["cellstream"][1] for figures in rounds]
    for name in loaders:
        first, rates = zip(*(figures[name] for figures in rounds), strict=True)
        print(
            f"{name}: {statistics.median(rates):,.0f} samples/s, ratio {ratio(rates, theirs)}, "
            f"the first epoch done after {statistics.median(first):.1f} s"
        )


if __name__ == "__main__":
    main()
