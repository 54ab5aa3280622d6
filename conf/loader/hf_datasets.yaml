# Hugging Face datasets: a true permutation of store=arrow, or a stream of store=parquet. Needs the extra `hf`.
# A stream reads each file in order, so few files mix poorly. It never contacts Hugging Face.
_target_: bench.loaders.hf_datasets.HfDatasets
num_workers: null  # null suits the CPUs and memory.
buffer_size: 16384  # For a stream: the rows that each worker shuffles together.
max_buffer_input_shards: 10  # For a stream: the files that feed that buffer at once.
