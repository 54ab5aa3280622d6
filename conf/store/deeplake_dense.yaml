# A Deep Lake dataset of plain arrays of one shape, which are all that it can give to TensorFlow.
_target_: bench.stores.deeplake.DeepLakeDense
