# LaminDB's map-style dataset over .h5ad: a true permutation, one dense row at a time. Needs the extra `lamin`.
_target_: bench.loaders.mapped_collection.MappedCollection
num_workers: null  # null suits the CPUs and memory.
