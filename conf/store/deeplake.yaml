# A Deep Lake dataset, with images as PNG and sparse rows as their values and indices.
_target_: bench.stores.deeplake.DeepLake
