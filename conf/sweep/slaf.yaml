# How many fragments are read at once, against how much of each.
grids:
  - loader: slaf
    loader.n_scanners: 4,16,32
    loader.prefetch_batch_size: 262144,1048576,4194304
