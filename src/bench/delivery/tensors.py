"""View any library's array as torch tensors where it lies, without a copy if torch can hold it as it is."""

from collections.abc import Iterator
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor


class Csr(NamedTuple):
    """A sparse batch as three tensors. Unlike torch's and SciPy's CSR, it may have indices of any width."""

    indptr: Tensor
    indices: Tensor
    values: Tensor
    shape: tuple[int, ...]


Array: TypeAlias = Tensor | Csr


def as_array(x: Any) -> Array:
    """Any library's array as a tensor, or as a `Csr` if it is a sparse matrix of SciPy's or CuPy's."""
    if isinstance(x, (Tensor, Csr)):
        return x
    if hasattr(x, "tocsr"):  # SciPy or CuPy.
        x = x.tocsr()
        return Csr(as_tensor(x.indptr), as_tensor(x.indices), as_tensor(x.data), x.shape)
    if isinstance(x, np.ndarray):
        if not x.dtype.isnative or min(x.strides, default=0) < 0:
            x = np.ascontiguousarray(x, x.dtype.newbyteorder("="))
        return torch.from_numpy(x)
    if hasattr(x, "__dlpack__"):
        return torch.from_dlpack(x)  # type: ignore[attr-defined]
    return as_array(np.asarray(x))


def as_tensor(x: Any) -> Tensor:
    """Any library's array as one tensor. A `Csr` becomes torch's CSR, with indices as wide as its indptr."""
    array = as_array(x)
    if isinstance(array, Tensor):
        return array
    indptr, indices, values, shape = array
    if not values.numel():  # NumPy gives an empty array a stride of 0, which torch refuses here.
        indices, values = indices.new_empty(0), values.new_empty(0)
    parts = indptr, indices.to(indptr.dtype), values
    # Without `device`, torch would move it to the script's default device.
    return torch.sparse_csr_tensor(*parts, tuple(shape), device=values.device, check_invariants=False)


def as_csr(x: Tensor) -> Csr:
    """The parts of a sparse matrix of torch's. Another layout than CSR is converted."""
    x = x.to_sparse_csr()
    return Csr(x.crow_indices(), x.col_indices(), x.values(), x.shape)


def parts_of(x: Array) -> tuple[Tensor, ...]:
    """The plain tensors that hold an array's content."""
    if isinstance(x, Csr):
        return x.indptr, x.indices, x.values
    if x.layout == torch.strided:
        return (x,)
    if x.layout == torch.sparse_coo:
        return x._indices(), x._values()  # The public methods refuse a tensor that is not coalesced.
    return parts_of(as_csr(x))


def with_parts(x: Array, parts: Iterator[Tensor]) -> Array:
    """The inverse of `parts_of`: an array of the same kind as `x`, made of the next tensors in `parts`."""
    if isinstance(x, Tensor) and x.layout == torch.strided:
        return next(parts)
    if isinstance(x, Tensor) and x.layout == torch.sparse_coo:
        indices, values = next(parts), next(parts)
        return torch.sparse_coo_tensor(indices, values, x.shape, device=values.device, check_invariants=False)
    return Csr(next(parts), next(parts), next(parts), x.shape)


def as_numpy(numbers: Any) -> NDArray[Any]:
    """Row numbers or labels on the host, wherever the loader had them."""
    if isinstance(numbers, Tensor):
        return numbers.numpy(force=True)
    return np.asarray(numbers.get() if hasattr(numbers, "__cuda_array_interface__") else numbers)
