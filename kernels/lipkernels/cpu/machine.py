"""Numba intrinsics for the flush-to-zero mode, bfloat16, bits, and arrays at a raw address."""

import platform
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

FLUSH_TO_ZERO = 0x8000
_X86 = platform.machine().lower() in ("x86_64", "amd64")  # others take denormals at full speed
_I32 = ir.IntType(32)


@intrinsic
def swap_flushing(_: Any, flag: Any) -> Any:
    """Set this thread's flush-to-zero bit to `flag`, 0 or FLUSH_TO_ZERO, and return the old one."""

    def generate(_context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        if not _X86:
            return _I32(0)
        slot = cgutils.alloca_once(builder, _I32)
        kind = ir.FunctionType(ir.VoidType(), [slot.type])
        read, write = (
            cgutils.get_or_insert_function(builder.module, kind, f"llvm.x86.sse.{name}mxcsr")
            for name in ("st", "ld")
        )
        builder.call(read, [slot])
        old = builder.load(slot)
        builder.store(builder.or_(builder.and_(old, _I32(~FLUSH_TO_ZERO)), args[0]), slot)
        builder.call(write, [slot])
        return builder.and_(old, _I32(FLUSH_TO_ZERO))

    return types.int32(types.int32), generate


@intrinsic
def floats_at(_: Any, address: Any) -> Any:
    """A pointer for `numba.carray`."""

    def generate(_context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        return builder.inttoptr(args[0], ir.FloatType().as_pointer())

    return types.CPointer(types.float32)(types.intp), generate


@intrinsic
def lowest_bit(_: Any, bits: Any) -> Any:
    """The place of the lowest bit that is set in a uint64, or 64."""

    def generate(_context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        return builder.cttz(args[0], ir.IntType(1)(0))

    return types.int64(types.uint64), generate


@intrinsic
def widened(_: Any, value: Any) -> Any:
    """A float32, from itself or from the int16 that holds a bfloat16."""

    def generate(_context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        if value == types.float32:
            return args[0]
        return builder.bitcast(builder.shl(builder.zext(args[0], _I32), _I32(16)), ir.FloatType())

    return types.float32(value), generate


@intrinsic
def narrowed(_: Any, value: Any, like: Any) -> Any:
    """The inverse of `widened`, to the type of `like`."""

    def generate(_context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        if like == types.float32:
            return args[0]
        rounded = builder.add(builder.bitcast(args[0], _I32), _I32(0x8000))
        return builder.trunc(builder.lshr(rounded, _I32(16)), ir.IntType(16))

    return like(types.float32, like), generate
