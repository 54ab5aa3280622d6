# Write the dataset from memory to a new store, flush it, and read it back off the clock.
_target_: bench.workloads.write.Write
