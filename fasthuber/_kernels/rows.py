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

from .intrinsics import prefetch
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


@helper
def about(x: float, centre: Array | None, j: int) -> float:
    """`x - centre[j]`. With None, the compiled code doesn't even look."""
    if centre is None:
        return x
    return x - centre[j]


def _dot(X: Rows, i: int, w: Array, centre: Array | None) -> float:
    start, count = span(X, i)
    total = 0.0
    for k in range(count):
        j, x = entry(X, start, k)
        total += about(x, centre, j) * w[j]
    return total


def _square(X: Rows, i: int) -> float:
    start, count = span(X, i)
    total = 0.0
    for k in range(count):
        x = entry(X, start, k)[1]
        total += x * x
    return total


# Reordering a CSR sum makes LLVM emit gathers, which are slower than scalar loads.
centred_dot = _by_layout(_dot, _dot, _dot, ANY_ORDER)
row_square = _by_layout(_square, _square, _square, ANY_ORDER)


@helper
def row_dot(X: Rows, i: int, w: Array) -> float:
    return centred_dot(X, i, w, None)


@helper
def row_axpy(X: Rows, i: int, factor: float, w: Array) -> None:
    """`w += factor * X[i]`."""
    start, count = span(X, i)
    for k in range(count):
        j, x = entry(X, start, k)
        w[j] += factor * x


_LINE = 64
_MOST_BYTES = 1024  # the hardware follows a longer row by itself
NEAR, FAR = 8, 16  # draws ahead: of rows, and of what locates them


@helper
def _prefetch_run(array: Array, start: int, count: int) -> None:
    count = min(count, _MOST_BYTES // array.itemsize)
    for k in range(0, count, _LINE // array.itemsize):
        prefetch(array, start + k)
    prefetch(array, start + count - 1)


def _prefetch_dense(X: Dense, near: int, far: int) -> None:
    _prefetch_run(X.data, near * X.stride, X.width)


def _prefetch_csr(X: Csr, near: int, far: int) -> None:
    prefetch(X.indptr, far)
    start, count = span(X, near)
    _prefetch_run(X.data, start, count)
    _prefetch_run(X.indices, start, count)


prefetch_row = _by_layout(_prefetch_dense, lambda X, near, far: None, _prefetch_csr)


@helper
def look_ahead(X: Rows, rows: Array, p: int, records: Array) -> None:
    """Start loading the rows that come after `rows[p]`, and their lines of `records`."""
    last = len(rows) - 1
    far = rows[at(min(p + FAR, last))]
    prefetch(records, far * records.shape[1])
    prefetch_row(X, rows[at(min(p + NEAR, last))], far)


@helper
def clip(value: float, bound: float) -> float:
    """Huber's ψ."""
    return min(max(value, -bound), bound)
