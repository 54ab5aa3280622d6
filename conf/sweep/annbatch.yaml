# Chunk size against buffer size. A sweep is a list of grids, each written as on the command line.
grids:
  - loader: annbatch
    loader.chunk_size: 64,128,256,512,1024
    loader.preload_nchunks: 16,32,64,128
