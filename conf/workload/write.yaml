# Write the dataset from memory to a new store, flush it, and read it back off the clock.
# The dataset must fit in memory, and be written within timeout_seconds. A trial times one write. With n_samples or
# max_seconds it writes store after store, and keeps them all until it ends.
_target_: bench.workloads.write.Write
