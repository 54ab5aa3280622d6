# One PNG for each image, through Pillow. For workload=read and write: no loader reads it.
_target_: bench.stores.png.Png
compress_level: 6
