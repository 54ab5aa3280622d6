# `direct` beside each peer. Peers get several settings at the same block and buffer size, and their best counts.
common:
  dataset: tahoe_like
  batch_size: 4096
  repeats: 1
  max_seconds: 5
grids:
  - loader: direct
    store: h5ad,h5ad_compact
    loader.block_size: 1
  - loader: cellstream
  - loader: cellstream
    loader.n_threads: 2
    loader.prefetch: 0,1
  - loader: direct
    store: zarr_shuffled
    page_cache: warm,cold
    loader.block_size: 256
    loader.buffer_size: 4096
  - loader: annbatch
    page_cache: warm,cold
    loader.chunk_size: 256
    loader.preload_nchunks: 16
  - loader: direct
    store.compressor: gzip
    max_seconds: 12
    loader.block_size: 256
    loader.buffer_size: 16384
  - loader: scdataset
    store.compressor: gzip
    max_seconds: 12
    loader.block_size: 256
    loader.fetch_factor: 4
    loader.num_workers: 0,2,3
