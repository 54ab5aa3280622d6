# A true permutation of a homeobox atlas, which holds whole counts only. Needs the extra `homeobox`.
# For a bucket without TLS, it needs AWS_ALLOW_HTTP=true.
_target_: bench.loaders.homeobox.Homeobox
mode: null  # iterable reads many batches at once, and map any rows. null is map for balance, group_by and workers.
io_batch_size: 65536  # For iterable: the rows in one read.
prefetch: 2  # For iterable: the reads that run at once.
num_workers: 0  # For map.
