# scvi-tools' AnnDataLoader: a true permutation of one AnnData. Needs the extra `scvi`.
# Row numbers are asked for as int64, because scVI's float32 breaks above 2^24 rows.
_target_: bench.loaders.scvi.Scvi
backed: false  # false reads the whole dataset into memory first. true needs it to be one file.
load_sparse_tensor: true  # false makes batches dense on the host, as scVI does by default.
num_workers: 0
