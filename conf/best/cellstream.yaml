# The best settings that we know of, for the jobs of sweep=standard. docs/standard.md says how to change them.
one_pass: &all {loader.prefetch: 32}
converted: *all
node: *all
