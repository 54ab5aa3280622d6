# The best settings that we know of, for the jobs of sweep=standard. docs/standard.md says how to change them.
one_pass: &all {store: zarr_compact, loader.block_size: 1024, loader.fetch_factor: 4, loader.num_workers: 0}
many_epochs: {store: zarr_compact, cut_store: true, loader.block_size: 1024, loader.fetch_factor: 4, loader.num_workers: 0}
corpus: *all
converted: *all
node: *all
