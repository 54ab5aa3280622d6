# The best settings that we know of, for the jobs of sweep=standard. docs/standard.md says how to change them.
one_pass: &all {store: h5ad_compact}
many_epochs: *all
converted: *all
node: *all
