"""Write out, in portable LLVM IR, the inner loops that LLVM won't vectorise well by itself.

Each loop comes as a pair. The private function declares its types and emits its IR. The public one
says in NumPy what it does, and runs only when compilation is turned off. A lane is one number's
place in a vector register, and a panel is a small block of a matrix product.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from ..arrays import Array
from .intrinsics import I32, address_of, emit_prefetch
from .jit import in_llvm

LANES = 8  # The widest vector holds this many doubles, and lengths are padded to a multiple of it.
# A panel of this shape has 12 sums and 4 operands, which fill AVX2's 16 registers.
PANEL_ROWS, PANEL_COLUMNS = 4, 3
QUAD = 4  # A square with this side is transposed in registers.


class _Emitter:
    """Emits vector loads, stores and sums. `which` is an array's position among the arguments."""

    def __init__(self, context: Any, builder: Any, signature: Any, args: Any, lanes: int) -> None:
        self.context, self.builder, self.kinds, self.args = context, builder, signature.args, args
        self.type = ir.VectorType(ir.DoubleType(), lanes)

    def address(self, which: int, offset: Any) -> Any:
        return address_of(self.context, self.builder, self.kinds[which], self.args[which], offset)

    def cell(self, which: int, row: Any, down: int, column: Any) -> Any:
        """The flat offset of `[row + down, column]` in a C-ordered matrix."""
        builder = self.builder
        view = self.context.make_array(self.kinds[which])(self.context, builder, self.args[which])
        row = builder.add(row, row.type(down))
        return builder.add(builder.mul(row, builder.extract_value(view.shape, 1)), column)

    def load(self, which: int, offset: Any) -> Any:
        builder, dtype = self.builder, self.kinds[which].dtype
        stored = ir.VectorType(self.context.get_data_type(dtype), self.type.count)
        value = builder.load(builder.bitcast(self.address(which, offset), stored.as_pointer()))
        value.align = 1
        if isinstance(dtype, types.Integer):
            return (builder.sitofp if dtype.signed else builder.uitofp)(value, self.type)
        return builder.fpext(value, self.type)

    def store(self, value: Any, which: int, offset: Any) -> None:
        address = self.builder.bitcast(self.address(which, offset), self.type.as_pointer())
        self.builder.store(value, address, align=1)

    def shuffle(self, a: Any, b: Any, places: list[int]) -> Any:
        mask = ir.Constant(ir.VectorType(I32, len(places)), places)
        return self.builder.shuffle_vector(a, b, mask)

    def repeat(self, value: Any) -> Any:
        one = self.builder.insert_element(ir.Constant(self.type, None), value, I32(0))
        return self.shuffle(one, one, [0] * self.type.count)

    def add_to(self, which: int, offset: Any, a: Any, b: Any) -> None:
        product = self.builder.fmul(a, b, flags=["contract"])
        total = self.builder.fadd(self.load(which, offset), product, flags=["contract"])
        self.store(total, which, offset)

    def zeros(self) -> Any:
        return cgutils.alloca_once(self.builder, self.type, zfill=True)

    def add_product(self, total: Any, a: Any, b: Any) -> None:
        builder = self.builder
        product = builder.fmul(a, b, flags=["contract"])
        builder.store(builder.fadd(builder.load(total), product, flags=["contract"]), total)

    def sum(self, total: Any) -> Any:
        vector, lanes = self.builder.load(total), self.type.count
        for half in (4, 2, 1):  # Adding halves to each other leaves the total in every lane.
            if half < lanes:
                swapped = self.shuffle(vector, vector, [k ^ half for k in range(lanes)])
                vector = self.builder.fadd(vector, swapped)
        return self.builder.extract_element(vector, I32(0))


def _lane_dot(_: Any, data: Any, start: Any, groups: Any, w: Any, centre: Any, ahead: Any) -> Any:
    assert data.layout == w.layout == "C"

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        emit = _Emitter(context, builder, signature, args, LANES)
        total = emit.zeros()
        with cgutils.for_range(builder, args[2]) as loop:
            k = builder.mul(loop.index, loop.index.type(LANES))
            emit_prefetch(builder, emit.address(0, builder.add(args[5], k)))
            x = emit.load(0, builder.add(args[1], k))
            if centre != types.none:
                x = builder.fsub(x, emit.load(4, k))
            emit.add_product(total, x, emit.load(3, k))
        return emit.sum(total)

    return types.float64(data, types.intp, types.intp, w, centre, types.intp), generate


@in_llvm(_lane_dot)
def lane_dot(
    data: Array, start: int, groups: int, w: Array, centre: Array | None, ahead: int
) -> float:
    """Return a dot product over `groups · LANES` values, and prefetch from `data[ahead]` on.

    LLVM won't vectorise a loop that prefetches, and a burst of prefetches before it stalls.
    """
    count = groups * LANES
    x = data[start : start + count] - (0.0 if centre is None else centre[:count])
    return float(x @ w[:count])


def _lane_axpy(_: Any, data: Any, start: Any, groups: Any, factor: Any, w: Any) -> Any:
    assert data.layout == w.layout == "C"

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        emit = _Emitter(context, builder, signature, args, LANES)
        factors = emit.repeat(args[3])
        with cgutils.for_range(builder, args[2]) as loop:
            k = builder.mul(loop.index, loop.index.type(LANES))
            emit.add_to(4, k, factors, emit.load(0, builder.add(args[1], k)))

    return types.void(data, types.intp, types.intp, types.float64, w), generate


@in_llvm(_lane_axpy)
def lane_axpy(data: Array, start: int, groups: int, factor: float, w: Array) -> None:
    """Add `factor` times the `groups · LANES` values from `data[start]` on to `w`.

    The stores are as wide as `lane_dot`'s loads, or each of those would wait for the cache.
    """
    w[: groups * LANES] += factor * data[start : start + groups * LANES].astype(float)


def short_axpy(lanes: int) -> Any:
    """Build a function that adds a multiple of `lanes` values to `out`, at flat offsets."""

    def typer(_: Any, values: Any, start: Any, factor: Any, out: Any, place: Any) -> Any:
        assert values.layout == out.layout == "C"

        def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
            emit = _Emitter(context, builder, signature, args, lanes)
            emit.add_to(3, args[4], emit.repeat(args[2]), emit.load(0, args[1]))

        return types.void(values, types.intp, types.float64, out, types.intp), generate

    @in_llvm(typer)
    def axpy(values: Array, start: int, factor: float, out: Array, place: int) -> None:
        out.flat[place : place + lanes] += factor * values.flat[start : start + lanes]

    return axpy


def _transpose_quad(_: Any, data: Any, starts: Any, centre: Any, tile: Any, j: Any, p: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        emit, column = _Emitter(context, builder, signature, args, QUAD), args[4]
        middle = emit.load(2, column)
        a, b, c, d = (
            builder.fsub(emit.load(0, builder.add(start, column)), middle)
            for start in cgutils.unpack_tuple(builder, args[1])
        )
        # Interleave the rows in pairs, and then join halves of those: each result is a column.
        for odd in 0, 1:
            pairs = [odd, odd + 4, odd + 2, odd + 6]
            upper, lower = emit.shuffle(a, b, pairs), emit.shuffle(c, d, pairs)
            for down, halves in (odd, [0, 1, 4, 5]), (odd + 2, [2, 3, 6, 7]):
                offset = emit.cell(3, column, down, args[5])
                emit.store(emit.shuffle(upper, lower, halves), 3, offset)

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
        zero = args[3].type(0)
        sums = [[emit.zeros() for _ in range(PANEL_COLUMNS)] for _ in range(PANEL_ROWS)]
        with cgutils.for_range_slice(builder, zero, args[6], zero.type(lanes)) as (p, _):
            rights = [emit.load(2, emit.cell(2, zero, b, p)) for b in range(PANEL_COLUMNS)]
            for a, totals in enumerate(sums):
                x = emit.load(1, emit.cell(1, args[3], a, builder.add(args[5], p)))
                for total, z in zip(totals, rights, strict=True):
                    emit.add_product(total, x, z)
        for a, totals in enumerate(sums):
            for b, total in enumerate(totals):
                column = builder.add(args[4], zero.type(b))
                address = emit.address(0, emit.cell(0, args[3], a, column))
                builder.store(builder.fadd(builder.load(address), emit.sum(total)), address)

    return types.void(out, left, right, *[types.intp] * 4), generate


@in_llvm(_add_panel)
def add_panel(out: Array, left: Array, right: Array, i: int, j: int, start: int, n: int) -> None:
    """Sum twelve dot products in registers. `n` is a multiple of `LANES`."""
    products = left[i : i + PANEL_ROWS, start : start + n] @ right[:PANEL_COLUMNS, :n].T
    out[i : i + PANEL_ROWS, j : j + PANEL_COLUMNS] += products
