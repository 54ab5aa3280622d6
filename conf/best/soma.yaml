# The best settings that we know of, for the jobs of sweep=standard. docs/standard.md says how to change them.
many_epochs: &all {loader.io_batch_size: 16384}
corpus: *all
