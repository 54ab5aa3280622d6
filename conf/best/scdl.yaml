# The best settings that we know of, for the jobs of sweep=standard. docs/standard.md says how to change them.
one_pass: &all {loader.num_workers: 4}
converted: *all
node: *all
