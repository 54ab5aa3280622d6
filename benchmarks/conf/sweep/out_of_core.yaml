# `direct` at its defaults, and each peer at several settings, of which the best that mixes well counts.
common:
  dataset: tahoe_like
  page_cache: out_of_core
  repeats: 1
  max_seconds: 4
grids:
  - loader: direct  # First, since the disk's limit is measured just after the first case.
    store: h5ad,zarr_compact
  - loader: annbatch
    store: zarr_shuffled,zarr_compact
    loader.chunk_size: 1024,2048
  - loader: cellstream
    loader.prefetch: 32
  - loader: scdataset
    max_seconds: 8
    loader.block_size: 24
    loader.num_workers: 3
  - loader: scdataset
    store: zarr_shuffled
    loader.block_size: 1024
    loader.fetch_factor: 4
    loader.num_workers: 0
