# 2,000 genes and three columns of obs. Each peer has several settings, of which the best that mixes well counts.
common:
  genes: 2000
  extras: "[obs/donor,obs/age,obs/plate]"
  repeats: 1
  max_seconds: 4
grids:
  - loader: direct
    genes: null,2000
  - loader: direct
    balance: cell_line
  - loader: direct
    group_by: cell_line
  - loader: direct
    store: zarr_compact
    cut_store: false,true
  - loader: annbatch
    store: zarr_shuffled,zarr_compact
    loader.chunk_size: 256,2048
  - loader: annbatch
    cut_store: true
  - loader: cellstream
    loader.prefetch: 2,32
  - loader: cellstream
    balance: cell_line
  - loader: cellstream
    group_by: cell_line
  - loader: scdataset
    max_seconds: 8
    loader.block_size: 24
    loader.num_workers: 2
  - loader: scdataset
    store: zarr_shuffled
    loader.block_size: 1024
    loader.fetch_factor: 4
    loader.num_workers: 0,2
