# Block size against buffer size, on the source and on its compact copy. Then the defaults, which follow the files.
grids:
  - loader: direct
    store: auto,h5ad_compact
    loader.block_size: 1,16,64,256
    loader.buffer_size: 4096,16384
  - loader: direct
    store: auto,zarr_compact
