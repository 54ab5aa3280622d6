# Block size against fetch size, on both formats.
grids:
  - loader: scdataset
    store: h5ad,zarr
    loader.block_size: 4,16,64,256
    loader.fetch_factor: 4,16
