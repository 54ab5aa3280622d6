"""`DirectLoader` and cellstream, warm, with no harness: all rows over all seconds, from the opening on."""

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
N_OBS, BATCH_SIZE, EPOCHS = 200_000, 4096, 20


def direct_rate(paths, block_size):
    warnings.simplefilter("ignore")
    started = time.perf_counter()
    loader = DirectLoader(paths, BATCH_SIZE, block_size=block_size)
    n_rows = sum(len(batch.rows) for _ in range(EPOCHS) for batch in loader)
    return n_rows / (time.perf_counter() - started)


def cellstream_rate(paths):
    started = time.perf_counter()
    archive, rng, n_rows = cellstream.open(paths[0]), np.random.default_rng(0), 0
    with ThreadPoolExecutor(2) as pool:
        for _ in range(EPOCHS // 2):
            batches = np.split(rng.permutation(N_OBS), range(BATCH_SIZE, N_OBS, BATCH_SIZE))
            n_rows += sum(pool.map(lambda rows: archive.gather_rows(np.sort(rows), 1, np.float32).shape[0], batches))
    return n_rows / (time.perf_counter() - started)


def in_fresh_process(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
        return fresh.submit(function, *arguments).result()


def main():
    dataset = Generated(N_OBS, 62_710, n_files=14)
    plain, archive = (Data(dataset, store, Cache.at(None)).prepare().stored.paths for store in (H5ad(), Cellstream()))
    page_cache.warm([*plain, *archive])
    runs = [(direct_rate, plain, 1), (direct_rate, plain, None), (cellstream_rate, archive)]
    random_rows, default, theirs = zip(*([in_fresh_process(*run) for run in runs] for _ in range(ROUNDS)), strict=True)
    print(f"cellstream: {statistics.median(theirs):,.0f} samples/s")
    for name, rates in ("random rows", random_rows), ("its default blocks", default):
        print(f"direct, {name}: {statistics.median(rates):,.0f} samples/s, ratio {ratio(rates, theirs)}")


if __name__ == "__main__":
    main()
