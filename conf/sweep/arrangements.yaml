# Each way to hold rows in memory: with no transfer, a synchronous one and a non-blocking one.
common:
  loader: memory
  loader.arrangement: arrays,struct_scalar,struct_shaped,matrix_by_item,matrix_by_batch,tensor
grids:
  - hardware.device: cpu
  - hardware.transfer: sync,pinned
