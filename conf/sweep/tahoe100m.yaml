# The settings with which these loaders have been compared on Tahoe-100M. Give it a dataset: it downloads nothing.
common:
  batch_size: 4096
  n_samples: 2000000
  dataset.label: cell_line
grids:
  - loader: annbatch
    loader.chunk_size: 256
    loader.preload_nchunks: 64
  - loader: scdataset
    store: h5ad,zarr
    loader.block_size: 4
    loader.fetch_factor: 16
    loader.prefetch_factor: 17
    loader.num_workers: 6
  - loader: mapped_collection
    loader.num_workers: 6
