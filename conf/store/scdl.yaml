# BioNeMo's memory-mapped CSR, written by its own converter from a passing .h5ad copy.
_target_: bench.stores.scdl.Scdl
