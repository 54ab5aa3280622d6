# The ways to lay the rows out in memory.
grids:
  - loader: memory
    loader.arrangement: arrays,struct_scalar,struct_shaped,matrix_by_item,matrix_by_batch,tensor
