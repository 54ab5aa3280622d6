# Chunk size against buffer size.
grids:
  - loader: soma
    loader.shuffle_chunk_size: 16,64,256
    loader.io_batch_size: 4096,16384,65536
