# The best settings that we know of, for the jobs of sweep=standard. docs/standard.md says how to change them.
one_pass: &all {store: zarr_compact, loader.chunk_size: 1024, loader.preload_nchunks: 4}
many_epochs: {store: zarr_compact, cut_store: true, loader.chunk_size: 1024}
corpus: *all
converted: *all
node: *all
