# A true permutation from an archive that compresses each row by itself. Needs the extra `cellstream` (Linux, x86-64).
_target_: bench.loaders.cellstream.Cellstream
n_threads: 1  # For one batch.
prefetch: null  # Batches that are gathered at once, ahead of the consumer. null is one for each CPU, up to 16.
