"""From a command's overrides to its results: expand them into cases, plan, run, and sum up. `run` is the entry."""
