"""What the adapters that can drive TensorFlow share."""

from typing import Any, Literal

import numpy as np
import scipy.sparse as sp

type Framework = Literal["pytorch", "tensorflow"]


def tensorflow_on_the_host() -> Any:
    """Import TensorFlow with the GPUs hidden from it.

    tf.data runs on the CPU. Left to itself, TensorFlow would take all of the GPU's memory from under torch.
    """
    import tensorflow as tf

    tf.config.set_visible_devices([], "GPU")
    return tf


def from_tensorflow(tensor: Any) -> Any:
    """A dense tensor as NumPy. A sparse one has no DLPack form, so it becomes COO, with each item flattened."""
    if not hasattr(tensor, "dense_shape"):
        return tensor.numpy()
    n_rows, *item_shape = tensor.dense_shape.numpy()
    coordinates = tensor.indices.numpy().T
    rows, columns = coordinates[0], np.ravel_multi_index(coordinates[1:], item_shape)
    return sp.coo_matrix((tensor.values.numpy(), (rows, columns)), shape=(n_rows, np.prod(item_shape)))
