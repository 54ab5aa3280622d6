# Sparse or dense batches, with and without workers.
grids:
  - loader: scvi
    loader.load_sparse_tensor: true,false
    loader.num_workers: 0,2,4
