# Scans several fragments of a Lance table at once, and shuffles what it read. Needs the extra `slaf`.
_target_: bench.loaders.slaf.Slaf
n_scanners: 16  # Fragments in one read.
prefetch_batch_size: 4194304  # Values, not rows, from each of them.
