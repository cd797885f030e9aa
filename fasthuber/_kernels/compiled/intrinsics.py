"""Give kernels the scalar operations that Numba lacks, in portable LLVM IR.

Each operation comes as a pair. The private function declares its types and emits its IR. The public
one says in Python what it does, and runs only when compilation is turned off.
"""

import sys
import threading
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from ..arrays import Array
from .jit import in_llvm

I32 = ir.IntType(32)
_LOCK = threading.Lock()  # In plain Python, this lock stands in for atomic instructions.


def address_of(context: Any, builder: Any, kind: Any, array: Any, offset: Any) -> Any:
    """Emit the address of `array.flat[offset]`, for a C-ordered array of the Numba type `kind`."""
    return builder.gep(context.make_array(kind)(context, builder, array).data, [offset])


def emit_prefetch(builder: Any, address: Any) -> None:
    address = builder.bitcast(address, cgutils.voidptr_t)
    kind = ir.FunctionType(ir.VoidType(), [address.type, I32, I32, I32])
    function = builder.module.declare_intrinsic("llvm.prefetch", [address.type], kind)
    builder.call(function, [address, I32(0), I32(3), I32(1)])  # read, keep, data


def _prefetch(_: Any, array: Any, offset: Any) -> Any:
    assert array.layout == "C" or array.ndim == 1

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        if array.layout == "C":
            address = address_of(context, builder, array, *args)
        else:
            view = context.make_array(array)(context, builder, args[0])
            address = cgutils.get_item_pointer(context, builder, array, view, args[1:])
        emit_prefetch(builder, address)

    return types.void(array, types.intp), generate


@in_llvm(_prefetch)
def prefetch(array: Array, offset: int) -> None:
    """Start loading `array.flat[offset]`. An offset past the end is harmless."""


def _load_word(_: Any, text: Any, i: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        address = address_of(context, builder, text, *args)
        word = builder.load(builder.bitcast(address, ir.IntType(64).as_pointer()), align=1)
        return word if sys.byteorder == "little" else builder.bswap(word)

    return types.uint64(text, types.intp), generate


@in_llvm(_load_word)
def load_word(text: Array, i: int) -> np.uint64:
    """The eight bytes from `i` on, the first of them lowest. No bounds are checked."""
    return np.uint64(int.from_bytes(text[i : i + 8].tobytes(), "little"))


def _multiply_high(_: Any, a: Any, b: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        wide = ir.IntType(128)
        product = builder.mul(*(builder.zext(value, wide) for value in args))
        return builder.trunc(builder.lshr(product, wide(64)), ir.IntType(64))

    return types.uint64(types.uint64, types.uint64), generate


@in_llvm(_multiply_high)
def multiply_high(a: np.uint64, b: np.uint64) -> np.uint64:
    """The upper 64 bits of a 128-bit product."""
    return np.uint64(int(a) * int(b) >> 64)


def _leading_zeros(_: Any, word: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.ctlz(args[0], cgutils.false_bit)

    return types.uint64(types.uint64), generate


@in_llvm(_leading_zeros)
def leading_zeros(word: np.uint64) -> np.uint64:
    return np.uint64(64 - int(word).bit_length())


def _trailing_zeros(_: Any, word: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.cttz(args[0], cgutils.false_bit)

    return types.uint64(types.uint64), generate


@in_llvm(_trailing_zeros)
def trailing_zeros(word: np.uint64) -> np.uint64:
    return np.uint64((int(word) & -int(word)).bit_length() - 1 if word else 64)


def _count_ones(_: Any, word: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.ctpop(args[0])

    return types.uint64(types.uint64), generate


@in_llvm(_count_ones)
def count_ones(word: np.uint64) -> np.uint64:
    return np.uint64(int(word).bit_count())


def _float_bits(_: Any, value: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.bitcast(args[0], ir.IntType(64))

    return types.int64(types.float64), generate


@in_llvm(_float_bits)
def float_bits(value: float) -> np.int64:
    """A float's bit pattern. Among positive floats it rises with the value, like a logarithm."""
    return np.float64(value).view(np.int64)


def _bits_float(_: Any, bits: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.bitcast(args[0], ir.DoubleType())

    return types.float64(types.int64), generate


@in_llvm(_bits_float)
def bits_float(bits: Any) -> float:
    """The inverse of `float_bits`."""
    return np.int64(bits).view(np.float64)


def _read_shared(_: Any, counts: Any, k: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load_atomic(address_of(context, builder, counts, *args), "acquire", 8)

    return types.int64(counts, types.intp), generate


@in_llvm(_read_shared)
def read_shared(counts: Array, k: int) -> int:
    """Read `counts[k]` atomically. All writes made before its last change are then visible."""
    return int(counts[k])


def _add_shared(_: Any, counts: Any, k: Any, more: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        address = address_of(context, builder, counts, *args[:2])
        builder.atomic_rmw("add", address, args[2], "acq_rel")

    return types.void(counts, types.intp, types.int64), generate


@in_llvm(_add_shared)
def add_shared(counts: Array, k: int, more: int) -> None:
    """Add to `counts[k]` atomically, and publish this thread's earlier writes."""
    with _LOCK:
        counts[k] += more


def _swap_shared(_: Any, counts: Any, k: Any, old: Any, new: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        address = address_of(context, builder, counts, *args[:2])
        return builder.extract_value(builder.cmpxchg(address, *args[2:], "acq_rel", "acquire"), 1)

    return types.boolean(counts, types.intp, types.int64, types.int64), generate


@in_llvm(_swap_shared)
def swap_shared(counts: Array, k: int, old: int, new: int) -> bool:
    """Set `counts[k]` to `new` if it is `old`, in one atomic step. Return whether it was."""
    with _LOCK:
        found = counts[k] == old
        counts[k] = new if found else counts[k]
        return found
