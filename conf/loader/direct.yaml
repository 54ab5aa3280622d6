# This project's own entry: reads .h5ad and zarr where they lie, with threads. See docs/direct.md.
_target_: bench.loaders.direct.Direct
block_size: null  # Consecutive rows in one read. 1 is a true permutation. null follows the files.
buffer_size: null  # Rows that are shuffled together, in whole batches. null is at most 16,384.
threads: null  # null is one for each CPU, up to 16.
