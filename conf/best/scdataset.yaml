# The best settings that we know of, for the jobs of sweep=standard. docs/standard.md says how to change them.
one_pass: &in_place {loader.block_size: 256, loader.fetch_factor: 32}  # For one epoch, converting does not pay.
many_epochs: {store: zarr_compact, cut_store: true, loader.block_size: 1024, loader.fetch_factor: 4, loader.num_workers: 0}
corpus: &converted {store: zarr_compact, loader.block_size: 1024, loader.fetch_factor: 4, loader.num_workers: 0}
converted: *converted
node: *in_place
