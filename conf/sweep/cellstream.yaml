# Threads within a batch against batches at once.
grids:
  - loader: cellstream
    loader.n_threads: 1,2,4
    loader.prefetch: 0,2,4
