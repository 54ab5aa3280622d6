# This machine's GPU. Without a working one, the command fails.
defaults: [auto, _self_]
device: cuda
