# Reads slabs of TileDB arrays in order, and shuffles rows in a buffer. Needs the extra `tiledb`.
_target_: bench.loaders.tiledb_ml.TileDBML
framework: pytorch  # Or tensorflow, with the extra of that name.
tensor_kind: null  # dense, csr or coo. null follows the array.
shuffle_buffer_size: null  # Rows. null is 16,384.
prefetch: 2  # Batches: for each torch worker, or for the TensorFlow pipeline.
num_workers: 0  # For PyTorch, only with dense batches.
total_budget_mb: 256  # sm.mem.total_budget: the size of one read from a dense array.
init_buffer_mb: 32  # py.init_buffer_bytes: the same for a sparse one.
