# `direct` at its best, and annbatch with its shuffle on the GPU.
common:
  dataset.n_obs: 400000
  batch_size: 4096
  max_seconds: 3
grids:
  - loader: direct
    store: h5ad_compact
  - loader: annbatch
    loader.preload_to_gpu: true
