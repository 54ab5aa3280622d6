# Dense rows held in memory with scVI's per-cell fields, through a torch DataLoader: what is left when I/O is free.
_target_: bench.loaders.memory.Memory
# arrays: one for each field, with the default collate. struct_scalar, struct_shaped: one structured array.
# matrix_by_item, matrix_by_batch: one matrix, cut into fields before or after collating. tensor: one gather a batch.
arrangement: tensor
