# Read the store itself, with no loader, into memory as it is.
_target_: bench.workloads.read.Read
pattern: sequential  # Slices of batch_size rows, in order or at random. Or full: all rows at once.
warmup_seconds: 0.5
