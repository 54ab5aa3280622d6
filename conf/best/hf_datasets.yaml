# The best settings that we know of, for the jobs of sweep=standard. docs/standard.md says how to change them.
one_pass: &all {store: parquet, store.shard_size: 1000, loader.max_buffer_input_shards: 64, loader.buffer_size: 8192}
converted: *all
node: *all
