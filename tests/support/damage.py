"""Flip bits in a file's chunks, one at a time, and see what a loader makes of each."""

import gc
from collections import Counter

import h5py
import numpy as np

from bench.direct import DirectLoader, InputError

N_ROWS = 600
JOBS = [
    {},
    {"drop_last": True},
    {"rows": np.arange(N_ROWS) % 50 < 20},
    {"rows": np.arange(N_ROWS) % 7 == 0},
    {"weights": np.arange(N_ROWS) % 90 < 30},
    {"world_size": 2},
]


def stored_ranges(path):
    """The file, offset and size of each of the matrix's chunks, or of its shards."""
    if path.is_dir():
        return [(file, 0, file.stat().st_size) for file in sorted(path.glob("X/*/c/*"))]
    with h5py.File(path) as file:
        chunks = [array.id.get_chunk_info(i) for array in file["X"].values() for i in range(array.id.get_num_chunks())]
    return [(path, chunk.byte_offset, chunk.size) for chunk in chunks]


def outcomes(path, x, n_flips, seed=0):
    """How often an epoch raised, was right, or was wrong. Half the flips lie near the start of a chunk."""
    rng, ranges, found = np.random.default_rng(seed), stored_ranges(path), Counter()
    for number in range(n_flips):
        file, offset, size = ranges[rng.integers(len(ranges))]
        whole = file.read_bytes()
        damaged = bytearray(whole)
        damaged[offset + rng.integers(min(size, 150) if rng.random() < 0.5 else size)] ^= 1 << rng.integers(8)
        file.write_bytes(damaged)
        job = {"block_size": 8, "buffer_size": 64, "in_memory": False, "world_size": 1} | JOBS[number % len(JOBS)]
        try:
            ranks = [DirectLoader(path, 64, seed=number, rank=rank, **job) for rank in range(job["world_size"])]
            are_right = [np.array_equal(batch.x.to_dense(), x[batch.rows]) for loader in ranks for batch in loader]
            found["right" if all(are_right) else "wrong"] += 1
        except InputError:
            found["raised"] += 1
        file.write_bytes(whole)
        gc.collect()  # An error's traceback may hold the file open, and HDF5 would then read chunks from its cache.
    return found
