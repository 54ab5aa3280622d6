# LaminDB's map-style dataset over .h5ad: a true permutation, one dense row at a time. Needs the extra `lamin`.
# It needs no LaminDB instance. Each worker queues two dense batches in /dev/shm.
_target_: bench.loaders.mapped_collection.MappedCollection
num_workers: null  # null suits the CPUs and memory.
