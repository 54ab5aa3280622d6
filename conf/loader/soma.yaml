# TileDB-SOMA-ML: one query for many random chunks, shuffled in memory. Needs the extra `soma`.
# It has no workers, which the library refuses for sparse batches. If the ranks do not divide the rows, set
# drop_last=true.
_target_: bench.loaders.soma.Soma
shuffle_chunk_size: 64  # Consecutive rows in a chunk.
io_batch_size: 65536  # Rows in one query: a multiple of shuffle_chunk_size.
use_eager_fetch: true  # Read ahead in threads.
