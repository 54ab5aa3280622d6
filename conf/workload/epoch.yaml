# Batch after batch, as a training job takes them.
_target_: bench.workloads.epoch.Epoch
warmup_seconds: 0.5  # After the first batch and before the clock. The end of the first epoch cuts it short.
# What trains on each batch, on the device: mlp, vae, or your own function, such as train.make_step in train.py.
# workload.model.NAME=VALUE gives it further arguments.
model: null
