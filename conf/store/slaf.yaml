# Lance tables, written by SLAF's own converter from a temporary .h5ad copy.
_target_: bench.stores.slaf.Slaf
chunk_size: 5000  # Rows in a fragment. The loader mixes rows by reading several fragments at once.
