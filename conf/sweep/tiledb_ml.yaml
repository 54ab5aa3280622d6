# Shuffle buffer against the kind of batch, in both frameworks.
grids:
  - loader: tiledb_ml
    loader.framework: pytorch,tensorflow
    loader.tensor_kind: null,dense
    loader.shuffle_buffer_size: 2048,16384
