"""Give a kernel its row of X, its loss and its penalty, whatever their kinds.

Only this file and `tiles.py` know how X is stored, but that `passes.py` transposes `Columns`.
"""

from typing import Any

import numpy as np

from .. import arrays
from ..arrays import Array
from ..loss import bisquare_root_weight
from ..operands import Coded, Columns, Csr, Dense, Prox, Renumbered, Rows
from .intrinsics import LANES, count_ones, lane_axpy, lane_dot, prefetch
from .jit import ANY_ORDER, IN_ORDER, by_type, compile_as, helper, method_named, signed, uint

# Rows
# ----
# A kernel walks row `i` of any layout the same way, and Numba picks the code at compile time:
#
#     start, count = span(X, i)
#     for k in range(count):
#         j, x = entry(X, start, k)
#
# Here `j` is a column and `x` the value stored there. Offsets are 64-bit.


def _by_layout(
    *,
    dense: Any,
    columns: Any,
    csr: Any,
    coded: Any,
    options: Any = IN_ORDER,
    renumbered: Any = None,
) -> Any:
    kinds = {Dense: dense, Columns: columns, Csr: csr, Renumbered: renumbered or csr, Coded: coded}
    return by_type(kinds, options)


@helper
def rank(ranks: Array, j: Any) -> Any:
    """Return the new number of column `j`, from the table of `ranks_of`."""
    word = ranks[uint(j) >> uint(5)]
    earlier = (uint(1) << (uint(j) & uint(31))) - uint(1)
    return (word >> uint(32)) + count_ones(word & earlier)


def _csr_span(X: Csr, i: int) -> tuple[Any, Any]:
    start = signed(X.indptr[uint(i)])
    return start, signed(X.indptr[uint(i + 1)]) - start


def _coded_entry(X: Coded, i: int, k: int) -> tuple[Any, float]:
    width = len(X.numeric)
    if k < width:
        return uint(X.numeric[uint(k)]), np.float64(X.data[uint(i * width + k)])
    return uint(X.codes[uint(i * X.factors + k - width)]), 1.0


span = _by_layout(
    dense=lambda X, i: (i * X.stride, X.width),
    columns=lambda X, i: (i, X.width),
    csr=_csr_span,
    coded=lambda X, i: (i, len(X.numeric) + X.factors),
)

entry = _by_layout(
    dense=lambda X, start, k: (uint(k), np.float64(X.data[uint(start + k)])),
    columns=lambda X, start, k: (uint(k), np.float64(X.data[uint(start + k * X.stride)])),
    csr=lambda X, start, k: (uint(X.indices[uint(start + k)]), np.float64(X.data[uint(start + k)])),
    coded=_coded_entry,
    renumbered=lambda X, start, k: (
        rank(X.ranks, X.indices[uint(start + k)]),
        np.float64(X.data[uint(start + k)]),
    ),
)

# Whether a row's columns lie scattered, so that it pays to prefetch their coefficients.
_is_sparse = _by_layout(
    dense=lambda X: False, columns=lambda X: False, csr=lambda X: True, coded=lambda X: True
)

_PREFETCH_VALUES = 512  # A pass in storage order prefetches this many values ahead.
# With random draws, these three are prefetched so many draws ahead. Each must have arrived before
# the address of the one before it can be found.
_COEFFICIENT_LEAD, _ROW_LEAD, _POINTER_LEAD = 4, 12, 24
# Coefficients of up to this size stay in the cache, so prefetching them would only cost time.
_CACHED_BYTES = 2 << 20
_FAR_BYTES = 8192  # At most this much of dense rows is being prefetched at once.


def _nothing(X: Rows, place: int) -> None:
    pass


def _fetch_csr(X: Csr, offset: int) -> None:
    prefetch(X.data, offset)
    prefetch(X.indices, offset)


def _locate_coded(X: Coded, i: int) -> None:
    prefetch(X.data, i * len(X.numeric))
    prefetch(X.codes, i * X.factors)


# `_fetch` prefetches the values at an offset, and `_fetch_stream` does so only for CSR.
# `_locate` prefetches a CSR row's pointer, or the start of a coded row.
_fetch = _by_layout(
    dense=lambda X, offset: prefetch(X.data, offset),
    columns=_nothing,
    csr=_fetch_csr,
    coded=_nothing,
)
_fetch_stream = _by_layout(dense=_nothing, columns=_nothing, csr=_fetch_csr, coded=_nothing)
_locate = _by_layout(
    dense=_nothing, columns=_nothing, csr=lambda X, i: prefetch(X.indptr, i), coded=_locate_coded
)


@helper
def streamed(X: Rows, start: int, k: int) -> tuple[Any, float]:
    """Return `entry`, and prefetch: in a pass over CSR, the hardware alone doesn't keep up."""
    _fetch_stream(X, start + k + _PREFETCH_VALUES)
    return entry(X, start, k)


@helper
def centred(x: float, centre: Array | None, j: Any) -> float:
    """Return `x - centre[j]`, or `x` if `centre` is None. The test is made at compile time."""
    if centre is None:
        return x
    return x - centre[j]


@helper
def _term(X: Rows, start: int, k: int, w: Array, centre: Array | None) -> float:
    j, x = entry(X, start, k)
    return centred(x, centre, j) * w[j]


def _dot_in_fours(X: Rows, i: int, w: Array, centre: Array | None, ahead: int) -> float:
    """Keep four sums by hand. If LLVM may reorder one sum, it emits gathers, which are slower."""
    start, count = span(X, i)
    a = b = c = d = 0.0
    for k in range(0, count - 3, 4):
        _fetch(X, ahead + k)
        a += _term(X, start, k, w, centre)
        b += _term(X, start, k + 1, w, centre)
        c += _term(X, start, k + 2, w, centre)
        d += _term(X, start, k + 3, w, centre)
    for k in range(count & ~3, count):
        a += _term(X, start, k, w, centre)
    return (a + b) + (c + d)


def _dot_in_lanes(X: Dense, i: int, w: Array, centre: Array | None, ahead: int) -> float:
    start, count = span(X, i)
    rest = 0.0
    for k in range(count - count % LANES, count):
        rest += _term(X, start, k, w, centre)
    _fetch(X, ahead + count - count % LANES)
    return lane_dot(X.data, start, count // LANES, w, centre, ahead) + rest


def _dot_coded(X: Coded, i: int, w: Array, centre: Array | None, ahead: int) -> float:
    """Centre only the numeric columns, since a level's column is never centred."""
    width = len(X.numeric)
    numbers = levels = 0.0
    for k in range(width):
        j = uint(X.numeric[k])
        numbers += centred(X.data[uint(i * width + k)], centre, j) * w[j]
    for k in range(X.factors):
        levels += w[X.codes[uint(i * X.factors + k)]]
    return numbers + levels


# `centred_dot(X, i, w, centre, ahead)` returns `(X[i] - centre) @ w` over the stored values.
# Meanwhile it prefetches as many values of X from the offset `ahead` on.
centred_dot = _by_layout(
    dense=_dot_in_lanes, columns=_dot_in_fours, csr=_dot_in_fours, coded=_dot_coded
)


@helper
def row_dot(X: Rows, i: int, w: Array) -> float:
    """`X[i] @ w`, in a pass in storage order."""
    return centred_dot(X, i, w, None, span(X, i)[0] + _PREFETCH_VALUES)


def _square(X: Rows, i: int) -> float:
    start, count = span(X, i)
    total = 0.0
    for k in range(count):
        x = streamed(X, start, k)[1]
        total += x * x
    return total


row_square = _by_layout(
    dense=_square, columns=_square, csr=_square, coded=_square, options=ANY_ORDER
)


def _axpy(X: Rows, i: int, factor: float, w: Array) -> None:
    start, count = span(X, i)
    for k in range(count):
        j, x = entry(X, start, k)
        w[j] += factor * x


def _axpy_in_lanes(X: Dense, i: int, factor: float, w: Array) -> None:
    start, count = span(X, i)
    lane_axpy(X.data, start, count // LANES, factor, w)
    for k in range(count % LANES):
        j = count - count % LANES + k
        w[uint(j)] += factor * X.data[uint(start + j)]


def _axpy_coded(X: Coded, i: int, factor: float, w: Array) -> None:
    width = len(X.numeric)
    for k in range(width):
        w[uint(X.numeric[k])] += factor * X.data[uint(i * width + k)]
    for k in range(X.factors):
        w[X.codes[uint(i * X.factors + k)]] += factor


# `row_axpy(X, i, factor, w)` does `w += factor * X[i]`, for a row that has just been read.
row_axpy = _by_layout(dense=_axpy_in_lanes, columns=_axpy, csr=_axpy, coded=_axpy_coded)


def _add_in_fours(X: Dense, factors: Array, out: Array) -> int:
    done, data = len(factors) & ~3, X.data
    for i in range(0, done, 4):
        a, b, c, d = factors[i], factors[i + 1], factors[i + 2], factors[i + 3]
        first, step = uint(i * X.stride), uint(X.stride)
        if X.width < _PREFETCH_VALUES:  # the hardware follows longer rows by itself
            for k in range(0, 4 * X.width, LANES):
                prefetch(data, i * X.stride + 2 * _PREFETCH_VALUES + k)
        for j in range(X.width):
            p = first + uint(j)
            upper = a * data[p] + b * data[p + step]
            out[uint(j)] += upper + (c * data[p + step + step] + d * data[p + step + step + step])
    return done


def _add_none(X: Rows, factors: Array, out: Array) -> int:
    return 0


# `add_in_fours(X, factors, out)` does `out += factors[i] * X[i]` for four rows at a time, and
# returns how many rows it has added. That is 0 unless X is row-major; the caller adds the rest.
add_in_fours = _by_layout(dense=_add_in_fours, columns=_add_none, csr=_add_none, coded=_add_none)

# This gives the number of draws by which a row's values are prefetched.
_lead = _by_layout(
    dense=lambda X: min(_FAR_BYTES // (X.width * X.data.itemsize) + 1, _ROW_LEAD),
    columns=lambda X: 0,
    csr=lambda X: _ROW_LEAD,
    coded=lambda X: 0,
)


@helper
def _prefetch_coefficients(X: Rows, i: int, w: Array) -> None:
    start, count = span(X, i)
    for k in range(count):
        prefetch(w, signed(entry(X, start, k)[0]))


@helper
def look_ahead(X: Rows, rows: Array, p: int, records: Array, w: Array) -> int:
    """Prefetch for the draws after `rows[p]`: their rows of X and of `records`, and parts of `w`.

    Return the offset from which `centred_dot` should go on prefetching.
    """
    last = len(rows) - 1
    far = rows[uint(min(p + _POINTER_LEAD, last))]
    prefetch(records, far * records.shape[1])
    _locate(X, far)
    start, count = span(X, rows[uint(min(p + _lead(X), last))])
    _fetch(X, start)
    _fetch(X, start + count - 1)
    if _is_sparse(X) and len(w) * w.strides[0] > _CACHED_BYTES:
        _prefetch_coefficients(X, rows[uint(min(p + _COEFFICIENT_LEAD, last))], w)
    return start


# Losses
# ------
# A kernel calls a loss's method as `value(loss, r)`. Numba picks the code by the loss's type.


def _clip(value: float, low: float, high: float) -> float:
    value = low if low > value else value
    return high if high < value else value


# The losses call these array functions, and kernels get a scalar version of each. The versions
# avoid the built-in `min` and `max`, each use of which Numba compiles as a function.
compile_as(arrays.minimum, lambda a, b: b if b < a else a)
compile_as(arrays.maximum, lambda a, b: b if b > a else a)
compile_as(arrays.clip, _clip)
compile_as(arrays.where, lambda test, if_true, if_false: if_true if test else if_false)
helper(arrays.square)
helper(bisquare_root_weight)

value = method_named("value")
derivative = method_named("derivative")
curvature = method_named("curvature")
difference = method_named("difference")
fenchel_gap = method_named("fenchel_gap")
infeasibility = method_named("infeasibility")
newton_weight = method_named("newton_weight")


# The penalty
# -----------


@helper
def prox(penalty: Prox, w: float, step: float) -> float:
    """Return the `v` that minimises `(v − w)²/2 + step · penalty(v)`."""
    shrunk = w - min(max(w, -step * penalty.l1), step * penalty.l1)
    return max(shrunk, penalty.lowest) / (1.0 + step * penalty.l2)
