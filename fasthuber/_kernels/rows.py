"""The row interface: the only kernel file that knows how a matrix is stored.

A kernel walks row `i` of any layout the same way, and Numba picks the code at compile time:

    start, count = span(X, i)
    for k in range(count):
        j, x = entry(X, start, k)

Offsets are 64-bit. Subscripts are cast to unsigned, which spares the test for wrap-around.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numba.extending import overload

from .intrinsics import LANES, lane_dot, prefetch
from .jit import ANY_ORDER, IN_ORDER, INLINE, Array, helper

at = np.uint64


class Dense(NamedTuple):
    """Row `i` is `data[i * stride:][:width]`."""

    data: Array
    stride: int
    width: int


class Columns(NamedTuple):
    """Column `j` starts at `data[j * stride]`: Fortran order."""

    data: Array
    stride: int
    width: int


class Csr(NamedTuple):
    """Checked CSR arrays with unsigned indices, in any order but with no column twice in a row."""

    data: Array
    indices: Array
    indptr: Array


Rows = Dense | Columns | Csr


def _by_layout(dense: Any, columns: Any, csr: Any, dense_options: Any = IN_ORDER) -> Any:
    """One name for three functions, chosen by the type of the first argument."""

    def name(*args: Any) -> Any:
        raise TypeError("only kernels can call the row interface")

    def register(layout: type, function: Callable[..., Any], options: Any) -> None:
        @overload(name, jit_options={**options, **INLINE}, strict=False)
        def choose(X: Any, *rest: Any) -> Any:
            return function if X.instance_class is layout else None

    register(Dense, dense, dense_options)
    register(Columns, columns, IN_ORDER)
    register(Csr, csr, IN_ORDER)
    return name


def _csr_span(X: Csr, i: int) -> tuple[Any, Any]:
    start = np.int64(X.indptr[at(i)])
    return start, np.int64(X.indptr[at(i + 1)]) - start


span = _by_layout(lambda X, i: (i * X.stride, X.width), lambda X, i: (i, X.width), _csr_span)

entry = _by_layout(
    lambda X, start, k: (at(k), np.float64(X.data[at(start + k)])),
    lambda X, start, k: (at(k), np.float64(X.data[at(start + k * X.stride)])),
    lambda X, start, k: (at(X.indices[at(start + k)]), np.float64(X.data[at(start + k)])),
)

is_sparse = _by_layout(lambda X: False, lambda X: False, lambda X: True)


_LINE = 64
_STREAM = 512  # values ahead, in storage order
_SOON, NEAR, FAR = 4, 12, 24  # draws ahead: of coefficients, of rows, and of what locates rows
_CACHED_BYTES = 2 << 20  # of coefficients, up to which prefetching them costs more than it saves
_FAR_BYTES = 8192  # of dense rows on their way at once


def _fetch_csr(X: Csr, offset: int) -> None:
    prefetch(X.data, offset)
    prefetch(X.indices, offset)


_fetch = _by_layout(lambda X, offset: prefetch(X.data, offset), lambda X, offset: None, _fetch_csr)


@helper
def streamed(X: Rows, start: int, k: int) -> tuple[Any, float]:
    """`entry` for a pass in storage order, where the hardware alone doesn't keep up with CSR."""
    if is_sparse(X):
        _fetch(X, start + k + _STREAM)
    return entry(X, start, k)


@helper
def about(x: float, centre: Array | None, j: int) -> float:
    """`x - centre[j]`. With None, the compiled code doesn't even look."""
    if centre is None:
        return x
    return x - centre[j]


@helper
def _term(X: Rows, start: int, k: int, w: Array, centre: Array | None) -> float:
    j, x = entry(X, start, k)
    return about(x, centre, j) * w[j]


def _dot_in_fours(X: Rows, i: int, w: Array, centre: Array | None, ahead: int) -> float:
    """Four sums by hand: left to reorder them, LLVM emits gathers, which are slower."""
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
    total = lane_dot(X.data, start, count // LANES, w, centre, ahead)
    _fetch(X, ahead + count - count % LANES)
    for k in range(count - count % LANES, count):
        total += _term(X, start, k, w, centre)
    return total


# (X[i] - centre) @ w. Meanwhile it starts loading as many values from the offset `ahead` on.
centred_dot = _by_layout(_dot_in_lanes, _dot_in_fours, _dot_in_fours)


@helper
def row_dot(X: Rows, i: int, w: Array) -> float:
    """`X[i] @ w`, in a pass in storage order."""
    return centred_dot(X, i, w, None, span(X, i)[0] + _STREAM)


def _square(X: Rows, i: int) -> float:
    start, count = span(X, i)
    total = 0.0
    for k in range(count):
        x = streamed(X, start, k)[1]
        total += x * x
    return total


row_square = _by_layout(_square, _square, _square, ANY_ORDER)


@helper
def row_axpy(X: Rows, i: int, factor: float, w: Array) -> None:
    """`w += factor * X[i]`, for a row that has just been read."""
    start, count = span(X, i)
    for k in range(count):
        j, x = entry(X, start, k)
        w[j] += factor * x


@helper
def prefetch_row(X: Rows, i: int) -> None:
    start, count = span(X, i)
    for k in range(0, count, _LINE // X.data.itemsize):
        _fetch(X, start + k)
    _fetch(X, start + count - 1)


_lead = _by_layout(
    lambda X: min(_FAR_BYTES // (X.width * X.data.itemsize) + 1, NEAR), lambda X: 0, lambda X: NEAR
)
_locate = _by_layout(lambda X, i: None, lambda X, i: None, lambda X, i: prefetch(X.indptr, i))


@helper
def _prefetch_coefficients(X: Rows, i: int, w: Array) -> None:
    start, count = span(X, i)
    for k in range(count):
        prefetch(w, np.int64(entry(X, start, k)[0]))


@helper
def look_ahead(X: Rows, rows: Array, p: int, records: Array, w: Array) -> int:
    """Start loading what comes after `rows[p]`. Returns where `centred_dot` goes on loading."""
    last = len(rows) - 1
    far = rows[at(min(p + FAR, last))]
    prefetch(records, far * records.shape[1])
    _locate(X, far)
    start, count = span(X, rows[at(min(p + _lead(X), last))])
    _fetch(X, start)
    _fetch(X, start + count - 1)
    if is_sparse(X) and len(w) * w.strides[0] > _CACHED_BYTES:
        _prefetch_coefficients(X, rows[at(min(p + _SOON, last))], w)
    return start


@helper
def clip(value: float, bound: float) -> float:
    """Huber's ψ."""
    return min(max(value, -bound), bound)
