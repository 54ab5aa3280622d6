"""Instructions about the CPU's caches, for which numba has no function. On x86 and Arm alike, LLVM finds the opcode."""

from typing import Any

import numba
from llvmlite import ir
from numba.extending import intrinsic

LINE = 64  # The bytes in a cache line.


@intrinsic  # type: ignore[untyped-decorator]
def prefetch(_: Any, address: Any) -> Any:
    """Ask the CPU for a cache line. This is a hint, which no address can make fail."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        pointer, number = ir.IntType(8).as_pointer(), ir.IntType(32)
        kind = ir.FunctionType(ir.VoidType(), [pointer, number, number, number])
        function = builder.module.declare_intrinsic("llvm.prefetch", [pointer], kind)
        for_reading, locality, data_cache = number(0), number(2), number(1)
        builder.call(function, [builder.inttoptr(arguments[0], pointer), for_reading, locality, data_cache])

    return numba.void(numba.intp), generate


@intrinsic  # type: ignore[untyped-decorator]
def stream_line(_: Any, source: Any, target: Any, index: Any) -> Any:
    """Copy one cache line of `target` from `source`, starting at `index` in both, and convert the values.

    An ordinary store first reads the line that it overwrites. This one goes straight to memory, which saves a third
    of the traffic. The line must be aligned and lie inside `target`. Call `finish_streaming` after the last one.
    """

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        width = 8 * LINE // target.dtype.bitwidth

        def line_at(kind: Any, array: Any) -> Any:
            data = context.make_array(kind)(context, builder, array).data
            vector = ir.VectorType(context.get_data_type(kind.dtype), width)
            return builder.bitcast(builder.gep(data, [arguments[2]]), vector.as_pointer())

        values = builder.load(line_at(source, arguments[0]), align=1)
        if conversion := _conversion(source.dtype, target.dtype):
            values = getattr(builder, conversion)(values, ir.VectorType(context.get_data_type(target.dtype), width))
        store = builder.store(values, line_at(target, arguments[1]), align=LINE)
        store.set_metadata("nontemporal", builder.module.add_metadata([ir.IntType(32)(1)]))

    return numba.void(source, target, numba.intp), generate


@intrinsic  # type: ignore[untyped-decorator]
def finish_streaming(_: Any) -> Any:
    """Make the streamed lines visible to other threads."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        builder.fence("seq_cst")

    return numba.void(), generate


def _conversion(source: Any, target: Any) -> str | None:
    """LLVM's instruction that turns one of numba's types into another."""
    if isinstance(source, numba.types.Float) and not isinstance(target, numba.types.Float):
        return "fptosi" if target.signed else "fptoui"
    if isinstance(source, numba.types.Float):
        return None if source == target else "fptrunc" if source.bitwidth > target.bitwidth else "fpext"
    if isinstance(target, numba.types.Float):
        return "sitofp" if source.signed else "uitofp"
    if source.bitwidth < target.bitwidth:
        return "sext" if source.signed else "zext"
    return "trunc" if source.bitwidth > target.bitwidth else None
