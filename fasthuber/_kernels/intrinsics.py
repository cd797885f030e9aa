"""What Numba has no words for, in portable LLVM IR: nothing here names a processor."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

_I32 = ir.IntType(32)
LANES = 8
PANEL_ROWS, PANEL_COLUMNS = 4, 8


def _address(context: Any, builder: Any, kind: Any, array: Any, offset: Any) -> Any:
    return builder.gep(context.make_array(kind)(context, builder, array).data, [offset])


def _prefetch(builder: Any, address: Any) -> None:
    address = builder.bitcast(address, cgutils.voidptr_t)
    kind = ir.FunctionType(ir.VoidType(), [address.type, _I32, _I32, _I32])
    function = builder.module.declare_intrinsic("llvm.prefetch", [address.type], kind)
    builder.call(function, [address, _I32(0), _I32(3), _I32(1)])  # read, keep, data


@intrinsic
def prefetch(_: Any, array: Any, offset: Any) -> Any:
    """Start loading `array.flat[offset]`. An offset past the end is harmless."""
    assert array.layout == "C" or array.ndim == 1

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        if array.layout == "C":
            _prefetch(builder, _address(context, builder, array, *args))
        else:
            view = context.make_array(array)(context, builder, args[0])
            _prefetch(builder, cgutils.get_item_pointer(context, builder, array, view, args[1:]))

    return types.void(array, types.intp), generate


@intrinsic
def lane_dot(_: Any, data: Any, start: Any, groups: Any, w: Any, centre: Any, ahead: Any) -> Any:
    """`(data[start:] - centre) @ w` over `groups * LANES` values, prefetching from `data[ahead]`.

    LLVM won't vectorise a loop that prefetches, and a burst of prefetches before it stalls.
    """
    assert data.layout == w.layout == "C"

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        lanes = ir.VectorType(ir.DoubleType(), LANES)

        def load(which: int, offset: Any) -> Any:
            kind = signature.args[which]
            stored = ir.VectorType(context.get_data_type(kind.dtype), LANES)
            address = _address(context, builder, kind, args[which], offset)
            value = builder.load(builder.bitcast(address, stored.as_pointer()), align=1)
            if isinstance(kind.dtype, types.Integer):
                return (builder.sitofp if kind.dtype.signed else builder.uitofp)(value, lanes)
            return builder.fpext(value, lanes)

        sums = cgutils.alloca_once(builder, lanes, zfill=True)
        with cgutils.for_range(builder, args[2]) as loop:
            k = builder.mul(loop.index, loop.index.type(LANES))
            _prefetch(builder, _address(context, builder, data, args[0], builder.add(args[5], k)))
            x = load(0, builder.add(args[1], k))
            if centre != types.none:
                x = builder.fsub(x, load(4, k))
            terms = builder.fmul(x, load(3, k), flags=["contract"])
            builder.store(builder.fadd(builder.load(sums), terms, flags=["contract"]), sums)
        total = builder.load(sums)
        for half in (4, 2, 1):
            swap = ir.Constant(ir.VectorType(_I32, LANES), [k ^ half for k in range(LANES)])
            total = builder.fadd(total, builder.shuffle_vector(total, total, swap))
        return builder.extract_element(total, _I32(0))

    return types.float64(data, types.intp, types.intp, w, centre, types.intp), generate


@intrinsic
def multiply_high(_: Any, a: Any, b: Any) -> Any:
    """The upper 64 bits of a 128-bit product."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        wide = ir.IntType(128)
        product = builder.mul(*(builder.zext(value, wide) for value in args))
        return builder.trunc(builder.lshr(product, wide(64)), ir.IntType(64))

    return types.uint64(types.uint64, types.uint64), generate


@intrinsic
def float_bits(_: Any, value: Any) -> Any:
    """A float's bit pattern. Among positive floats it rises with the value, like a logarithm."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.bitcast(args[0], ir.IntType(64))

    return types.int64(types.float64), generate


@intrinsic
def read_shared(_: Any, counts: Any, k: Any) -> Any:
    """`counts[k]`, afresh, and with it all that was written before it was last changed."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load_atomic(_address(context, builder, counts, *args), "acquire", 8)

    return types.int64(counts, types.intp), generate


@intrinsic
def add_shared(_: Any, counts: Any, k: Any, more: Any) -> Any:
    """`counts[k] += more`, in one step."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        address = _address(context, builder, counts, *args[:2])
        builder.atomic_rmw("add", address, args[2], "acq_rel")

    return types.void(counts, types.intp, types.int64), generate


@intrinsic
def swap_shared(_: Any, counts: Any, k: Any, old: Any, new: Any) -> Any:
    """Whether `counts[k]` was `old`; if so it has become `new`, in the same step."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        address = _address(context, builder, counts, *args[:2])
        return builder.extract_value(builder.cmpxchg(address, *args[2:], "acq_rel", "acquire"), 1)

    return types.boolean(counts, types.intp, types.int64, types.int64), generate


@intrinsic
def add_panel(_: Any, out: Any, left: Any, right: Any, i: Any, j: Any, depth: Any) -> Any:
    """`out[i:i+4, j:j+8] += left[:depth, i:i+4].T @ right[:depth, j:j+8]`, summed in registers.

    The arrays are C-ordered float64, all of one width.
    """

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        lanes = ir.VectorType(ir.DoubleType(), PANEL_COLUMNS)
        first_lane = ir.Constant(ir.VectorType(_I32, PANEL_COLUMNS), None)
        width = builder.extract_value(context.make_array(out)(context, builder, args[0]).shape, 1)
        row, column = args[3:5]

        def cell(which: int, down: Any, across: Any) -> Any:
            offset = builder.add(builder.mul(down, width), across)
            return _address(context, builder, signature.args[which], args[which], offset)

        def add(to: Any, value: Any) -> None:
            total = builder.fadd(builder.load(to, align=8), value, flags=["contract"])
            builder.store(total, to, align=8)

        rows = [builder.add(row, row.type(a)) for a in range(PANEL_ROWS)]
        sums = [cgutils.alloca_once(builder, lanes, zfill=True) for _ in rows]
        with cgutils.for_range(builder, args[5]) as loop:
            address = builder.bitcast(cell(2, loop.index, column), lanes.as_pointer())
            vector = builder.load(address, align=8)
            for a, total in zip(rows, sums, strict=True):
                one = builder.load(cell(1, loop.index, a))
                one = builder.insert_element(lanes(ir.Undefined), one, _I32(0))
                spread = builder.shuffle_vector(one, one, first_lane)
                add(total, builder.fmul(spread, vector, flags=["contract"]))
        for a, total in zip(rows, sums, strict=True):
            add(builder.bitcast(cell(0, a, column), lanes.as_pointer()), builder.load(total))

    return types.void(out, left, right, types.intp, types.intp, types.intp), generate
