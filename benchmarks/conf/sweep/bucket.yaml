# `direct` at its defaults, and annbatch with long chunks. Both make up to 64 requests at once.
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
