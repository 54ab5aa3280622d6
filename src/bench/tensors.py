"""View any library's array as a torch tensor where it lies, without a copy if torch can hold it as it is."""

from typing import Any

import numpy as np
import torch
from torch import Tensor


def as_tensor(x: Any) -> Tensor:
    if isinstance(x, Tensor):
        return x
    if isinstance(x, np.ndarray):
        if not x.dtype.isnative or min(x.strides, default=0) < 0:
            x = np.ascontiguousarray(x, x.dtype.newbyteorder("="))
        return torch.from_numpy(x)
    if hasattr(x, "tocsr"):  # SciPy or CuPy.
        x = x.tocsr()
        return csr(as_tensor(x.indptr), as_tensor(x.indices), as_tensor(x.data), x.shape)
    if hasattr(x, "__dlpack__"):
        return torch.from_dlpack(x)  # type: ignore[attr-defined]
    return as_tensor(np.asarray(x))


def csr(indptr: Tensor, indices: Tensor, values: Tensor, shape: Any) -> Tensor:
    if not values.numel():  # NumPy gives an empty array a stride of 0, which torch refuses here.
        indices, values = indices.new_empty(0), values.new_empty(0)
    return torch.sparse_csr_tensor(indptr, indices.to(indptr.dtype), values, tuple(shape), check_invariants=False)
