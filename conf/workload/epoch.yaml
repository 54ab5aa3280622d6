# Batch after batch, as a training job takes them.
_target_: bench.workloads.epoch.Epoch
warmup_seconds: 0.5  # After the first batch and before the clock. The end of the first epoch cuts it short.
model: null  # mlp trains a small classifier on each batch, on the device.
