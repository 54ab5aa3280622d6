# BioNeMo's map-style dataset: a true permutation, one memory-mapped row at a time. Needs the extra `scdl`.
_target_: bench.loaders.scdl.Scdl
num_workers: null  # null suits the CPUs and memory.
