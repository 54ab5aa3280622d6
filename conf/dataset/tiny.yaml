# Generated counts, 5 MB: for tests, and for trying a config. Its rates mean little.
defaults: [small, _self_]
n_obs: 6000
n_vars: 1000
nnz_per_row: 100
n_files: 3
