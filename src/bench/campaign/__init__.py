"""All the cases of one command: expand, check, prepare, launch, collect. The only layer that knows Hydra."""
