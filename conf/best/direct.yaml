# The best settings that we know of, for the jobs of sweep=standard. docs/standard.md says how to change them.
converted: {store: zarr_compact}
