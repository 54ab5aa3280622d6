# Needs the extra `deeplake`. The library looks up a crash-report host when its process ends, and has no switch for that.
_target_: bench.loaders.deeplake.DeepLake
framework: pytorch  # Or tensorflow, with the extra of that name.
num_workers: 0  # For PyTorch, which reads a true permutation.
prefetch: 2  # Batches: for each torch worker, or for the TensorFlow pipeline.
shuffle_buffer_size: 16384  # Rows, for TensorFlow, which reads in order.
