# Scans several fragments of a Lance table at once, and shuffles what it read. Needs the extra `slaf`.
# It always shuffles, and supports only one rank. It keeps a record for each value, so empty rows never come back, and
# its converter wraps the numbers of genes past 65,535 around.
_target_: bench.loaders.slaf.Slaf
n_scanners: 16  # Fragments in one read.
prefetch_batch_size: 4194304  # Values, not rows, from each of them.
