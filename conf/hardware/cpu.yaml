# This machine's CPU, even if it has a GPU.
defaults: [auto, _self_]
device: cpu
