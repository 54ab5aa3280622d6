# Generated N-dimensional data. Only the stores tiledb and deeplake keep its shape and all its attributes.
_target_: bench.datasets.array.Array
shape: [100000, 100, 10]  # Rows first.
dtypes: [uint8, float32]  # One attribute of each.
sparsity: 0  # The share of empty cells. Above 0, the data is sparse.
seed: 0
label: kind  # Or null.
default_seconds: 30
