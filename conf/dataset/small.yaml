# Generated counts, 560 MB: enough to rank loaders in a minute.
# Gene frequencies follow a power law, and library sizes are log-normal. The same seed gives the same bytes with the
# same versions of NumPy and HDF5.
_target_: bench.datasets.generated.Generated
n_obs: 50000
n_vars: 20000
nnz_per_row: 1400  # On average, and at most a quarter of n_vars.
n_files: 4  # One .h5ad for each plate, so rows are sorted by `plate`.
seed: 0
label: cell_line  # Or plate, or null for no labels.
default_seconds: 3
