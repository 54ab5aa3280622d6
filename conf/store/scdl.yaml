# BioNeMo's memory-mapped CSR, written by its own converter from a temporary .h5ad copy.
# That converter fails on a matrix without any value.
_target_: bench.stores.scdl.Scdl
