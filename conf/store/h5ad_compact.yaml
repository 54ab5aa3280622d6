# Ordinary .h5ad, contiguous, in the narrowest dtypes that lose nothing. Writing it reads the source twice.
_target_: bench.stores.h5ad_compact.H5adCompact
