# The leaders of the field out of core, at their best settings, for a larger sample than the field's.
common: {store: zarr_compact, page_cache: out_of_core, dataset.default_seconds: 3}
grids:
  - {loader: direct}
  - {loader: annbatch, loader.chunk_size: 1024, loader.preload_nchunks: 4}
  - {loader: scdataset, loader.block_size: 1024, loader.fetch_factor: 4, loader.num_workers: 0}
