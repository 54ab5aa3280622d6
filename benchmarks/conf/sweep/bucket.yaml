# `direct` at its defaults, and annbatch at several settings, with zarr's default of 10 requests at once and with 64.
common:
  dataset: tahoe_like
  store_url: s3://atlas/stores
  repeats: 1
  max_seconds: 6
grids:
  - loader: direct
    store: zarr_shuffled,zarr_compact,h5ad
  - loader: annbatch
    store: zarr_shuffled,zarr_compact
    loader.chunk_size: 2048
  - loader: annbatch
    store: zarr_shuffled,zarr_compact
    loader.chunk_size: 2048
    +hydra.job.env_set.ZARR_ASYNC__CONCURRENCY: 64
