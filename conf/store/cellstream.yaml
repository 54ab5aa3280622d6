# Each row is compressed by itself: with PForDelta if all values are counts, and else with zstd.
_target_: bench.stores.cellstream.Cellstream
