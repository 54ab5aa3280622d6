# Workers for PyTorch, and the shuffle buffer for TensorFlow.
grids:
  - loader: deeplake
    loader.num_workers: 0,2,4
  - loader: deeplake
    loader.framework: tensorflow
    loader.shuffle_buffer_size: 2048,16384
