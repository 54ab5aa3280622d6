"""The compiled loops that pack rows as narrowly as their values allow, and widen them again.

A packed row is its column indices, if it is sparse, and then its values. Its form is its length times `KINDS`, plus
the kind of its values. Each row has a kind of its own, so one large count or fraction widens no other row.
"""

from typing import Any, TypeAlias

import numba
import numpy as np
from numpy.typing import NDArray

from bench.direct.kernels.gather import LINE, Numbers, copy_past_caches, copy_plainly, finish_streaming, prefetch

Forms: TypeAlias = NDArray[np.uint32]

KINDS = 4
_BYTES, _WORDS, _AS_READ = range(3)  # uint8, uint16, or the dtype in which the rows were read.
ALIGNMENT = 4
_PRIME = 2**32 - 5
_ROWS_AHEAD, _LINES_AHEAD = 6, 6
_LEAST_STREAMED = 256  # A shorter row has too few whole cache lines to gain from bypassing the caches.


@numba.njit(inline="always")  # type: ignore[untyped-decorator]
def _padded(n_bytes: int) -> int:
    return (n_bytes + ALIGNMENT - 1) // ALIGNMENT * ALIGNMENT


@numba.njit(inline="always")  # type: ignore[untyped-decorator]
def _size(form: int, read_bytes: int, index_bytes: int) -> int:
    length, kind = form // KINDS, form % KINDS
    return int(_padded(length * index_bytes) + _padded(length * (read_bytes if kind == _AS_READ else 1 + kind)))


@numba.njit(nogil=True, cache=True)  # type: ignore[untyped-decorator]
def measure_rows(values: NDArray[Any], starts: Numbers, stops: Numbers, index_bytes: int) -> tuple[Forms, Numbers]:
    """Each row's form, and the bytes at which the rows would start and end if they followed each other."""
    forms, edges = np.empty(len(starts), np.uint32), np.zeros(len(starts) + 1, np.int64)
    for row in range(len(starts)):
        own = values[starts[row] : stops[row]]
        bits, differs = np.int32(0), False
        for item in range(len(own)):
            value = np.float32(own[item])
            whole = np.int32(value if (value >= np.float32(0)) & (value <= np.float32(65535)) else np.float32(0))
            differs |= (np.float32(whole) != own[item]) | (np.float32(value).view(np.int32) < 0)  # That is, also -0.0.
            bits = np.int32(bits | whole)
        kind = _AS_READ if differs else _WORDS if bits > 255 else _BYTES
        forms[row] = len(own) * KINDS + kind
        edges[row + 1] = edges[row] + _size(len(own) * KINDS + kind, values.itemsize, index_bytes)
    return forms, edges


@numba.njit(nogil=True, cache=True, _nrt=False)  # type: ignore[untyped-decorator]
def pack_rows(
    values: NDArray[Any],
    indices: NDArray[Any],
    starts: Numbers,
    forms: Forms,
    offsets: Numbers,
    memory: NDArray[np.uint8],
) -> None:
    """Write the rows that begin at `starts` to their `offsets` in `memory`. For dense rows, `indices` is empty."""
    for row in range(len(starts)):
        length, kind, at = np.int64(forms[row]) // KINDS, forms[row] % KINDS, offsets[row]
        if len(indices):
            copy_plainly(indices[starts[row] :], memory[at : at + length * indices.itemsize].view(indices.dtype))
            at += _padded(length * indices.itemsize)
        own = values[starts[row] :]
        if kind == _BYTES:
            copy_plainly(own, memory[at : at + length])
        elif kind == _WORDS:
            copy_plainly(own, memory[at : at + 2 * length].view(np.uint16))
        else:
            copy_plainly(own, memory[at : at + length * values.itemsize].view(values.dtype))


@numba.njit(inline="always")  # type: ignore[untyped-decorator]
def _widen(source: NDArray[Any], target: NDArray[Any], next_source: int) -> None:
    if len(target) < _LEAST_STREAMED:
        copy_plainly(source, target)
    else:
        copy_past_caches(source, target, next_source)


@numba.njit(nogil=True, cache=True, _nrt=False)  # type: ignore[untyped-decorator]
def unpack_rows(
    memory: NDArray[np.uint8],
    offsets: Numbers,
    forms: Forms,
    as_read: tuple[NDArray[Any], NDArray[Any]],
    places: Numbers,
    values: NDArray[Any],
    indices: NDArray[Any],
) -> None:
    """Write the rows to their `places`. `as_read` are arrays of the dtypes in which values and indices were packed."""
    read_values, read_indices = as_read
    address, last = np.intp(memory.ctypes.data), len(offsets) - 1
    for row in range(len(offsets)):
        for line in range(_LINES_AHEAD):
            prefetch(address + offsets[min(row + _ROWS_AHEAD, last)] + line * LINE)
        length, kind, at = np.int64(forms[row]) // KINDS, forms[row] % KINDS, offsets[row]
        following = min(row + 1, last)
        next_source = address + offsets[following]
        if len(indices):
            own = memory[at : at + length * read_indices.itemsize].view(read_indices.dtype)
            _widen(own, indices[places[row] : places[row] + length], next_source)
            at += _padded(length * read_indices.itemsize)
            next_source += np.int64(forms[following]) // KINDS * read_indices.itemsize
        target = values[places[row] : places[row] + length]
        if kind == _BYTES:
            _widen(memory[at : at + length], target, next_source)
        elif kind == _WORDS:
            _widen(memory[at : at + 2 * length].view(np.uint16), target, next_source)
        else:
            _widen(memory[at : at + length * read_values.itemsize].view(read_values.dtype), target, next_source)
    finish_streaming()


@numba.njit(nogil=True, cache=True)  # type: ignore[untyped-decorator]
def packed_sizes(forms: Forms, read_bytes: int, index_bytes: int) -> Numbers:
    """The bytes in each row. `read_bytes` are those of a value in the dtype in which the rows were read."""
    sizes = np.empty(len(forms), np.int64)
    for row, form in enumerate(forms):
        sizes[row] = _size(np.int64(form), read_bytes, index_bytes)
    return sizes


@numba.njit(nogil=True, cache=True)  # type: ignore[untyped-decorator]
def checksums(memory: NDArray[np.uint8], starts: Numbers, sizes: Numbers, seeds: Numbers) -> NDArray[np.uint32]:
    """For each row, its seed and the sum of its words, each times an odd number of its own. Any flipped bit shows."""
    sums = np.empty(len(starts), np.uint32)
    for row in range(len(starts)):
        words, total = memory[starts[row] : starts[row] + sizes[row]].view(np.uint32), np.uint64(seeds[row])
        for item in range(len(words)):
            total += np.uint64(words[item]) * np.uint64(np.uint32(2 * item + 9))
        sums[row] = total % np.uint64(_PRIME)
    return sums


@numba.njit(nogil=True, cache=True)  # type: ignore[untyped-decorator]
def copy_checked(
    source: NDArray[np.uint8],
    starts: Numbers,
    sizes: Numbers,
    seeds: Numbers,
    target: NDArray[np.uint8],
    places: Numbers,
    sums: Numbers,
) -> None:
    """Copy rows to their places in `target`, and note the checksums of the copies in `sums`."""
    for row in range(len(starts)):
        copy_plainly(source[starts[row] :], target[places[row] : places[row] + sizes[row]])
    sums[:] = checksums(target, places, sizes, seeds)
