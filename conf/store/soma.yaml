# A TileDB-SOMA experiment, in tiles of whole rows.
_target_: bench.stores.soma.Soma
chunk_size: 64  # Rows in a compressed tile, on average.
