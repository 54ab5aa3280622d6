"""A Triton kernel that makes a CSR batch dense. It takes values and indices as narrow as they were stored."""

# mypy: disable-error-code="untyped-decorator"
import itertools

import torch
import triton
import triton.language as tl
from torch import Tensor

from bench.delivery.tensors import Csr

# Each program writes one tile of one row. The tiles in progress should fit the L2 cache together, so that a value
# meets the zero that it replaces there, and the batch is written to memory only once.
TILE_COLUMNS = 8192
VALUES_AT_ONCE = 1024
OPTIONS = {"num_warps": 8, "enable_fp_fusion": False}  # Nothing here can be fused, and Triton 3.9 warns unless told.
# Triton compiles a kernel for each set of dtypes. Any other dtype is first converted to the last of its kind here.
_INDICES = (torch.uint16, torch.int32, torch.int64)
_VALUES = (torch.uint8, torch.uint16, torch.float32)


def densify(x: Csr, dtype: torch.dtype) -> Tensor:
    """Queue the kernel on the current stream. Repeated columns are added up in float32, and rounded to `dtype` once."""
    n_rows, n_columns = x.shape
    if not x.values.numel():
        return torch.zeros(x.shape, dtype=dtype, device=x.values.device)
    out = torch.empty(x.shape, dtype=dtype, device=x.values.device)
    parts = _as_one_of(x.indptr, _INDICES[1:]), _as_one_of(x.indices, _INDICES), _as_one_of(x.values, _VALUES)
    programs = n_rows * triton.cdiv(n_columns, TILE_COLUMNS)
    write_tile[(programs,)](*parts, out, x.values.numel(), n_columns, TILE_COLUMNS, VALUES_AT_ONCE, **OPTIONS)
    return out


def compile_all(device: torch.device, dtype: torch.dtype) -> None:
    """Launch every kernel that `densify` can need for this `dtype`, so that no batch waits for the compiler."""
    for indptr, indices, values in itertools.product(_INDICES[1:], _INDICES, _VALUES):
        parts = torch.tensor([0, 1], dtype=indptr), torch.tensor([0], dtype=indices), torch.tensor([1], dtype=values)
        densify(Csr(parts[0].to(device), parts[1].to(device), parts[2].to(device), (1, 2)), dtype)


def _as_one_of(tensor: Tensor, dtypes: tuple[torch.dtype, ...]) -> Tensor:
    return (tensor if tensor.dtype in dtypes else tensor.to(dtypes[-1])).contiguous()


# Triton compiles anew for a number or an address that 16 does or does not divide. That must not happen in mid-epoch.
@triton.jit(do_not_specialize=["n_values", "n_columns"], do_not_specialize_on_alignment=["indptr", "indices", "values"])
def write_tile(
    indptr: tl.tensor,
    indices: tl.tensor,
    values: tl.tensor,
    out: tl.tensor,
    n_values: tl.tensor,
    n_columns: tl.tensor,
    tile_columns: tl.constexpr,
    at_once: tl.constexpr,
) -> None:
    """Write one tile of one row of `out`: first zeros, then the row's values whose columns fall in the tile.

    Whatever `indptr` and `indices` hold, it reads only within `n_values` and writes only within its tile.
    """
    tiles_in_row = tl.cdiv(n_columns, tile_columns)
    row = (tl.program_id(0) // tiles_in_row).to(tl.int64)
    left = tl.program_id(0) % tiles_in_row * tile_columns
    right = tl.minimum(left + tile_columns, n_columns)
    start = tl.maximum(tl.load(indptr + row).to(tl.int64), 0)
    stop = tl.minimum(tl.load(indptr + row + 1).to(tl.int64), n_values)
    out_row = out + row * n_columns

    tile = left + tl.arange(0, tile_columns)
    tl.store(out_row + tile, 0.0, mask=tile < right)
    may_repeat = _is_out_of_order(indices, start, stop, at_once)
    tl.debug_barrier()  # Another thread's zero must not land on a value.

    first = start
    while first < stop:
        places = first + tl.arange(0, at_once)
        columns = tl.load(indices + places, mask=places < stop, other=0).to(tl.int64)
        in_tile = (places < stop) & (columns >= left) & (columns < right)
        numbers = tl.load(values + places, mask=in_tile, other=0).to(tl.float32)
        if not may_repeat:
            tl.store(out_row + columns, numbers.to(out.dtype.element_ty), mask=in_tile)
        elif out.dtype.element_ty == tl.float32:
            tl.atomic_add(out_row + columns, numbers, mask=in_tile, sem="relaxed")
        else:  # Adding in bfloat16 would round at every step.
            sums = _sum_by_column(indices, values, start, stop, columns)
            tl.store(out_row + columns, sums.to(out.dtype.element_ty), mask=in_tile)
        first += at_once


@triton.jit
def _is_out_of_order(indices: tl.tensor, start: tl.tensor, stop: tl.tensor, at_once: tl.constexpr) -> tl.tensor:
    """Whether a row's columns do not strictly ascend. Only then can a column be repeated."""
    found = tl.zeros([at_once], tl.int32)
    first = start + 1
    while first < stop:
        places = first + tl.arange(0, at_once)
        column = tl.load(indices + places, mask=places < stop, other=1)
        before = tl.load(indices + places - 1, mask=places < stop, other=0)
        found |= (column <= before).to(tl.int32)
        first += at_once
    return tl.max(found) > 0


@triton.jit
def _sum_by_column(
    indices: tl.tensor, values: tl.tensor, start: tl.tensor, stop: tl.tensor, columns: tl.tensor
) -> tl.tensor:
    """For each of `columns`, the sum of the row's values in it. This is slow, but only unsorted rows need it."""
    sums = tl.zeros(columns.shape, tl.float32)
    place = start
    while place < stop:
        same = columns == tl.load(indices + place).to(tl.int64)
        sums += tl.where(same, tl.load(values + place).to(tl.float32), 0.0)
        place += 1
    return sums
