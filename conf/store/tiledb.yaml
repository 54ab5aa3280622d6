# An x and a y array. With all at their defaults, dataset=tiledb is read where it lies.
# They are compressed with zstd. A sparse x stores a zero in each empty row, and at both ends of the first,
# since TileDB-ML fails on an empty row, and takes the shape from the outermost cells.
_target_: bench.stores.tiledb.TileDB
tiles: null  # Extents, rows first, as in [1024,32,4], which is the default for three dimensions. A matrix gets whole rows.
key_dim: 0  # Where the rows' dimension stands in x.
sparse: null  # null follows the dataset.
