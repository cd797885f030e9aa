"""Give kernels what Numba lacks, in portable LLVM IR.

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

# Scalars
# -------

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


# Vectors
# -------
# These are the inner loops that LLVM won't vectorise well by itself. A lane is one number's place
# in a vector register, and a panel is a small block of a matrix product.

LANES = 8  # The widest vector holds this many doubles, and lengths are padded to a multiple of it.
# A panel of this shape has 12 sums and 4 operands, which fill AVX2's 16 registers.
PANEL_ROWS, PANEL_COLUMNS = 4, 3
QUAD = 4  # A square with this side is transposed in registers.


class _Emitter:
    """Emits vector loads, stores and sums. Each `array` is one of the function's arguments."""

    def __init__(self, context: Any, builder: Any, signature: Any, args: Any, lanes: int) -> None:
        self.context, self.builder = context, builder
        self.kinds = {id(value): kind for value, kind in zip(args, signature.args, strict=True)}
        self.type = ir.VectorType(ir.DoubleType(), lanes)

    def address(self, array: Any, offset: Any) -> Any:
        return address_of(self.context, self.builder, self.kinds[id(array)], array, offset)

    def cell(self, array: Any, row: Any, row_offset: int, column: Any) -> Any:
        """The flat offset of `[row + row_offset, column]` in a C-ordered matrix."""
        builder = self.builder
        view = self.context.make_array(self.kinds[id(array)])(self.context, builder, array)
        row = builder.add(row, row.type(row_offset))
        return builder.add(builder.mul(row, builder.extract_value(view.shape, 1)), column)

    def load(self, array: Any, offset: Any) -> Any:
        builder, dtype = self.builder, self.kinds[id(array)].dtype
        stored = ir.VectorType(self.context.get_data_type(dtype), self.type.count)
        value = builder.load(builder.bitcast(self.address(array, offset), stored.as_pointer()))
        value.align = 1
        if isinstance(dtype, types.Integer):
            return (builder.sitofp if dtype.signed else builder.uitofp)(value, self.type)
        return builder.fpext(value, self.type)

    def store(self, value: Any, array: Any, offset: Any) -> None:
        address = self.builder.bitcast(self.address(array, offset), self.type.as_pointer())
        self.builder.store(value, address, align=1)

    def shuffle(self, a: Any, b: Any, places: list[int]) -> Any:
        mask = ir.Constant(ir.VectorType(I32, len(places)), places)
        return self.builder.shuffle_vector(a, b, mask)

    def broadcast(self, value: Any) -> Any:
        one = self.builder.insert_element(ir.Constant(self.type, None), value, I32(0))
        return self.shuffle(one, one, [0] * self.type.count)

    def add_to(self, array: Any, offset: Any, a: Any, b: Any) -> None:
        product = self.builder.fmul(a, b, flags=["contract"])
        total = self.builder.fadd(self.load(array, offset), product, flags=["contract"])
        self.store(total, array, offset)

    def new_accumulator(self) -> Any:
        return cgutils.alloca_once(self.builder, self.type, zfill=True)

    def add_product(self, total: Any, a: Any, b: Any) -> None:
        builder = self.builder
        product = builder.fmul(a, b, flags=["contract"])
        builder.store(builder.fadd(builder.load(total), product, flags=["contract"]), total)

    def sum_lanes(self, total: Any) -> Any:
        vector, lanes = self.builder.load(total), self.type.count
        for half in (4, 2, 1):  # Adding halves to each other leaves the total in every lane.
            if half < lanes:
                swapped = self.shuffle(vector, vector, [k ^ half for k in range(lanes)])
                vector = self.builder.fadd(vector, swapped)
        return self.builder.extract_element(vector, I32(0))


def _lane_dot(_: Any, data: Any, start: Any, groups: Any, w: Any, centre: Any, ahead: Any) -> Any:
    assert data.layout == w.layout == "C"
    is_centred = centre != types.none

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        emit = _Emitter(context, builder, signature, args, LANES)
        data, start, groups, w, centre, ahead = args
        total = emit.new_accumulator()
        with cgutils.for_range(builder, groups) as loop:
            k = builder.mul(loop.index, loop.index.type(LANES))
            emit_prefetch(builder, emit.address(data, builder.add(ahead, k)))
            x = emit.load(data, builder.add(start, k))
            if is_centred:
                x = builder.fsub(x, emit.load(centre, k))
            emit.add_product(total, x, emit.load(w, k))
        return emit.sum_lanes(total)

    return types.float64(data, types.intp, types.intp, w, centre, types.intp), generate


@in_llvm(_lane_dot)
def lane_dot(
    data: Array, start: int, groups: int, w: Array, centre: Array | None, ahead: int
) -> float:
    """Return a dot product over `groups · LANES` values, and prefetch from `data[ahead]` on.

    LLVM won't vectorise a loop that prefetches, and a burst of prefetches before it stalls. Without
    this and `lane_axpy`, SGD on 100 to 1,000 dense columns takes up to 1.6 times as long.
    """
    count = groups * LANES
    x = data[start : start + count] - (0.0 if centre is None else centre[:count])
    return float(x @ w[:count])


def _lane_axpy(_: Any, data: Any, start: Any, groups: Any, factor: Any, w: Any) -> Any:
    assert data.layout == w.layout == "C"

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        emit = _Emitter(context, builder, signature, args, LANES)
        data, start, groups, factor, w = args
        factors = emit.broadcast(factor)
        with cgutils.for_range(builder, groups) as loop:
            k = builder.mul(loop.index, loop.index.type(LANES))
            emit.add_to(w, k, factors, emit.load(data, builder.add(start, k)))

    return types.void(data, types.intp, types.intp, types.float64, w), generate


@in_llvm(_lane_axpy)
def lane_axpy(data: Array, start: int, groups: int, factor: float, w: Array) -> None:
    """Add `factor` times the `groups · LANES` values from `data[start]` on to `w`.

    It stores `w` in vectors as wide as those that `lane_dot` loads. A load that spans several
    recent, narrower stores must wait until they reach the cache.
    """
    w[: groups * LANES] += factor * data[start : start + groups * LANES].astype(float)


def short_axpy(lanes: int) -> Any:
    """Build a function that adds a multiple of `lanes` values to `out`, at flat offsets."""

    def typer(_: Any, values: Any, start: Any, factor: Any, out: Any, place: Any) -> Any:
        assert values.layout == out.layout == "C"

        def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
            emit = _Emitter(context, builder, signature, args, lanes)
            values, start, factor, out, place = args
            emit.add_to(out, place, emit.broadcast(factor), emit.load(values, start))

        return types.void(values, types.intp, types.float64, out, types.intp), generate

    @in_llvm(typer)
    def axpy(values: Array, start: int, factor: float, out: Array, place: int) -> None:
        out.flat[place : place + lanes] += factor * values.flat[start : start + lanes]

    return axpy


def _transpose_quad(_: Any, data: Any, starts: Any, centre: Any, tile: Any, j: Any, p: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        emit = _Emitter(context, builder, signature, args, QUAD)
        data, starts, centre, tile, column, p = args
        middle = emit.load(centre, column)
        a, b, c, d = (
            builder.fsub(emit.load(data, builder.add(start, column)), middle)
            for start in cgutils.unpack_tuple(builder, starts)
        )
        # Interleave the rows in pairs, and then join halves of those: each result is a column.
        for odd in 0, 1:
            pairs = [odd, odd + 4, odd + 2, odd + 6]
            upper, lower = emit.shuffle(a, b, pairs), emit.shuffle(c, d, pairs)
            for row_offset, halves in (odd, [0, 1, 4, 5]), (odd + 2, [2, 3, 6, 7]):
                offset = emit.cell(tile, column, row_offset, p)
                emit.store(emit.shuffle(upper, lower, halves), tile, offset)

    four = types.UniTuple(types.intp, QUAD)
    return types.void(data, four, centre, tile, types.intp, types.intp), generate


@in_llvm(_transpose_quad)
def transpose_quad(data: Array, starts: Any, centre: Array, tile: Array, j: int, p: int) -> None:
    """Centre four columns of the four rows at `starts`, and write them as columns of `tile`."""
    for k, start in enumerate(starts):
        tile[j : j + QUAD, p + k] = data[start + j : start + j + QUAD] - centre[j : j + QUAD]


def _add_panel(_: Any, out: Any, left: Any, right: Any, i: Any, j: Any, start: Any, n: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        lanes = LANES if "+avx512f" in context.codegen().magic_tuple()[2] else LANES // 2
        emit = _Emitter(context, builder, signature, args, lanes)
        out, left, right, i, j, start, n = args
        zero = i.type(0)
        sums = [[emit.new_accumulator() for _ in range(PANEL_COLUMNS)] for _ in range(PANEL_ROWS)]
        with cgutils.for_range_slice(builder, zero, n, zero.type(lanes)) as (p, _):
            rights = [emit.load(right, emit.cell(right, zero, b, p)) for b in range(PANEL_COLUMNS)]
            for a, totals in enumerate(sums):
                x = emit.load(left, emit.cell(left, i, a, builder.add(start, p)))
                for total, z in zip(totals, rights, strict=True):
                    emit.add_product(total, x, z)
        for a, totals in enumerate(sums):
            for b, total in enumerate(totals):
                column = builder.add(j, zero.type(b))
                address = emit.address(out, emit.cell(out, i, a, column))
                builder.store(builder.fadd(builder.load(address), emit.sum_lanes(total)), address)

    return types.void(out, left, right, *[types.intp] * 4), generate


@in_llvm(_add_panel)
def add_panel(out: Array, left: Array, right: Array, i: int, j: int, start: int, n: int) -> None:
    """Add the products of four rows of `left` and three of `right` to `out`, from `[i, j]` on.

    `n` is a multiple of `LANES`.
    """
    products = left[i : i + PANEL_ROWS, start : start + n] @ right[:PANEL_COLUMNS, :n].T
    out[i : i + PANEL_ROWS, j : j + PANEL_COLUMNS] += products
