# Your own TileDB arrays, by path or URI, with the same integer keys. A y of one dimension holds the labels.
# y must be dense. TileDB-ML fails on an empty row in a sparse x.
_target_: bench.datasets.tiledb.TileDBArrays
x_uri: ???
y_uri: ???
x_key_dim: 0
y_key_dim: 0
default_seconds: 30
