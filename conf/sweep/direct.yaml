# Block size against buffer size, on the source and on its compact copy.
grids:
  - loader: direct
    store: auto,h5ad_compact
    loader.block_size: 1,16,64,256
    loader.buffer_size: 4096,16384
