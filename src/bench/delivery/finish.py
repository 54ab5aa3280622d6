"""The last step, on the device: widen a batch's values, and give it the layout that was asked for."""

import sys
import warnings
from collections.abc import Callable, Collection
from typing import TypeAlias

import numpy as np
import torch
from torch import Tensor

from bench.cells.job import TOTAL
from bench.delivery.tensors import Array, Csr, as_csr, as_tensor

Kernel: TypeAlias = Callable[[Csr, torch.dtype], Tensor]


class Finish:
    """Converts batches to `dtype`, and to the layout that `output` names.

    `output` is "dense", "sparse", "native" to keep the loader's layout, or "asis" to keep its layout and its dtype.
    `densifier` names what has made sparse batches dense so far: "triton" or "torch". Until then it is empty.
    The extras that `exact` names keep their dtypes, as columns of `obs` do.
    """

    def __init__(
        self, device: torch.device, output: str, dtype: torch.dtype = torch.float32, exact: Collection[str] = ()
    ) -> None:
        self._device, self._output, self._dtype, self._exact = device, output, dtype, exact
        self._kernel = _working_kernel(device, dtype) if device.type == "cuda" and output == "dense" else None
        self.densifier = ""

    def compile_all(self) -> None:
        """Compile now whatever a batch of any dtypes could need. Otherwise the first such batch waits for that."""
        if self._kernel:
            from bench.delivery.kernel import compile_all

            with torch.cuda.device(self._device):
                compile_all(self._device, self._dtype)

    def apply(self, x: Array) -> Tensor:
        """The batch as the model gets it. `x` must be on the device already."""
        if self._output == "dense" and (isinstance(x, Csr) or x.layout != torch.strided):
            return self._densify(x)
        tensor = as_tensor(x) if self._output == "asis" else _converted(x, self._dtype)
        if self._output == "sparse" and tensor.layout != torch.sparse_csr:
            return tensor.to_sparse_csr() if tensor.ndim == 2 else tensor.to_sparse()
        return tensor

    def apply_to_extra(self, name: str, array: Array) -> Tensor:
        """A column of `obs` and the totals stay as they are, and any other extra is treated as `x` is."""
        if name in self._exact:
            return as_tensor(array).to_dense() if self._output == "dense" else as_tensor(array)
        return as_tensor(array) if name.startswith("obs/") or name == TOTAL else self.apply(array)

    def _densify(self, x: Array) -> Tensor:
        # Only CSR needs the kernel: torch's way from COO to dense uses the whole GPU already.
        if self._kernel and len(x.shape) == 2 and (isinstance(x, Csr) or x.layout == torch.sparse_csr):
            self.densifier = "triton"
            matrix = x if isinstance(x, Csr) else as_csr(x)
            with torch.cuda.device(matrix.values.device):  # Triton launches on the current GPU.
                return self._kernel(matrix, self._dtype)
        self.densifier = "torch"
        sparse = _converted(x, torch.float32)
        if sparse.is_cpu and sparse.layout == torch.sparse_csr:  # Into NumPy's zeros, that is three times as quick.
            return torch.from_numpy(np.zeros(sparse.shape, np.float32)).add_(sparse).to(self._dtype)
        return sparse.to_dense().to(self._dtype)


def _converted(x: Array, dtype: torch.dtype) -> Tensor:
    if isinstance(x, Csr):  # torch would copy the indices too.
        return as_tensor(Csr(x.indptr, x.indices, x.values.to(dtype), x.shape))
    return x if x.dtype == dtype else x.to(dtype)


def _working_kernel(device: torch.device, dtype: torch.dtype) -> Kernel | None:
    """The Triton kernel if it runs here, or else None, with a warning.

    Only a launch can tell: Triton may be missing, or lack a C compiler, or not know this GPU.
    """
    try:
        if "tensorflow" in sys.modules and "triton" not in sys.modules:
            # Triton 3.9 and TensorFlow 2.20 each bring an LLVM, and in this order the import aborts the process.
            raise ImportError("import triton before tensorflow")
        from bench.delivery.kernel import densify

        indptr = torch.tensor([0, 1], dtype=torch.int32, device=device)
        with torch.cuda.device(device):
            densify(Csr(indptr, indices=indptr[:1], values=torch.ones(1, device=device), shape=(1, 2)), dtype)
    except Exception as error:
        first_line = str(error).strip().partition("\n")[0]
        cause = f"{type(error).__name__}: {first_line}"
        warnings.warn(f"Triton does not work here ({cause}), so torch's slower to_dense() is used.", stacklevel=2)
        return None
    return densify
