"""What the adapters that can drive TensorFlow share."""

from typing import Any, Literal

import numpy as np
import scipy.sparse as sp

type Framework = Literal["pytorch", "tensorflow"]


def tensorflow_on_the_host() -> Any:
    """tf.data runs on the CPU. Left to itself, TensorFlow would take all of the GPU's memory from under torch."""
    import tensorflow as tf

    tf.config.set_visible_devices([], "GPU")
    return tf


def from_tensorflow(tensor: Any) -> Any:
    """A sparse tensor has no DLPack form. It becomes COO, with each item flattened."""
    if not hasattr(tensor, "dense_shape"):
        return tensor.numpy()
    (n_rows, *item), where = tensor.dense_shape.numpy(), tensor.indices.numpy().T
    return sp.coo_matrix(
        (tensor.values.numpy(), (where[0], np.ravel_multi_index(where[1:], item))), (n_rows, np.prod(item))
    )
