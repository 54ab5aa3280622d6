# RGB images, for the stores png and deeplake.
_target_: bench.datasets.images.Images
path: null  # A folder, whose subfolders name the labels. null generates them.
size: 64  # All are resized to this many pixels a side.
n_obs: null  # null is all in the folder, or 5,000 generated ones.
seed: 0
label: kind  # Or null.
default_seconds: 30
