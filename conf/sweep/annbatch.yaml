# Chunk size against buffer size. A sweep is a list of grids, each written as on the command line.
grids:
  - loader: annbatch
    loader.chunk_size: 32,128,512
    loader.preload_nchunks: 32,128
