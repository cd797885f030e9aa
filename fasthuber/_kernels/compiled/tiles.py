"""Sum over a few hundred rows of `A = [X − centre, 1]` at a time, for every layout of X.

Dense rows are centred and transposed into a tile (`panels.py`). Sparse rows are used where they
lie, and only their stored values are centred, so `centre` must be 0 for a column that some row
leaves out. Subtracting the centre first keeps the digits of a column such as a timestamp.
"""

from typing import Any, NamedTuple

import numpy as np

from ..arrays import Array
from ..layouts import Coded, Columns, Csr, Dense, Renumbered, Rows
from .intrinsics import bits_float, float_bits, prefetch
from .jit import ANY_ORDER, IN_ORDER, at, by_type, helper, routine, signed
from .panels import add_products, add_tile_gram, multiply_tile
from .rows import centred_dot, entry, span
from .vectors import LANES, PANEL_COLUMNS, QUAD, short_axpy, transpose_quad

# It prefetches this many values ahead, since the hardware doesn't follow four rows at a time.
_PREFETCH_VALUES = 1024
# This mask drops a float's sign. Magnitudes then compare as integers, and NaN is the largest.
_MAGNITUDE = (1 << 63) - 1


class Tile(NamedTuple):
    """Scratch space for one block's pass."""

    centre: Array
    values: Array  # see `panels.py`; for coded rows, a short row of multipliers for each
    vectors: Array  # three rows
    products: Array  # for coded rows: the Gram matrix's columns for the numbers and the intercept
    no_rows: Array = np.empty(0, np.int64)  # what `load` takes for consecutive rows


def _by_density(dense: Any, sparse: Any, coded: Any = None, options: Any = IN_ORDER) -> Any:
    kinds = {Dense: dense, Columns: dense, Csr: sparse, Renumbered: sparse, Coded: coded or sparse}
    return by_type(kinds, options)


@helper
def padded(count: int) -> int:
    return (count + LANES - 1) // LANES * LANES


@helper
def _row(rows: Array, first: int, p: int) -> int:
    return rows[at(first + p)] if len(rows) else first + p


def _load_by_columns(X: Rows, rows: Array, first: int, count: int, tile: Tile) -> None:
    values, centre = tile.values, tile.centre
    for j in range(len(centre)):
        middle = centre[j]
        for p in range(count):
            values[at(j), at(p)] = entry(X, span(X, _row(rows, first, p))[0], j)[1] - middle


def _load_by_rows(X: Dense, rows: Array, first: int, count: int, tile: Tile) -> None:
    d, data, centre, values = X.width, X.data, tile.centre, tile.values
    if d < QUAD:
        for p in range(count):
            start = _row(rows, first, p) * X.stride
            values[0, at(p)] = data[at(start)] - centre[0]
            if d > 1:
                values[1, at(p)] = data[at(start + 1)] - centre[1]
            if d > 2:
                values[2, at(p)] = data[at(start + 2)] - centre[2]
        return
    lead = _PREFETCH_VALUES + QUAD * X.stride
    for p in range(0, count, QUAD):
        starts = (  # Past the last row, an earlier one stands in.
            _row(rows, first, p) * X.stride,
            _row(rows, first, p + 1 if p + 1 < count else p) * X.stride,
            _row(rows, first, p + 2 if p + 2 < count else p) * X.stride,
            _row(rows, first, p + 3 if p + 3 < count else p) * X.stride,
        )
        for j in range(0, d, QUAD):
            prefetch(data, starts[0] + lead + QUAD * j)
            prefetch(data, starts[0] + lead + QUAD * j + LANES)
            transpose_quad(data, starts, centre, values, j if j + QUAD < d else d - QUAD, p)


def _load_nothing(X: Rows, rows: Array, first: int, count: int, tile: Tile) -> None:
    pass


# Make `rows[first:][:count]` the tile's rows, or if `rows` is empty, `count` rows from `first` on.
load = by_type(
    {Dense: _load_by_rows, Columns: _load_by_columns}
    | dict.fromkeys((Csr, Renumbered, Coded), _load_nothing),
    {**IN_ORDER, "forceinline": False},  # A sweep calls it twice, and one copy compiles sooner.
)


def _dense_multiply(X: Rows, first: int, count: int, tile: Tile, theta: Array, out: Array) -> None:
    multiply_tile(tile.values, theta, padded(count), out)


def _sparse_multiply(X: Rows, first: int, count: int, tile: Tile, theta: Array, out: Array) -> None:
    for p in range(count):
        out[p] = centred_dot(X, first + p, theta, tile.centre, 0) + theta[-1]


# out = A @ theta, over loaded rows.
multiply = _by_density(_dense_multiply, _sparse_multiply)


def _dense_sums(X: Rows, first: int, count: int, tile: Tile, out: Array) -> None:
    add_products(
        tile.values, len(tile.centre) + 1, tile.vectors, signed(0), padded(count), out, signed(0)
    )


def _sparse_sums(X: Rows, first: int, count: int, tile: Tile, out: Array) -> None:
    centre, vectors, intercept = tile.centre, tile.vectors, at(len(tile.centre))
    for p in range(count):
        start, stored = span(X, first + p)
        a, b, c = vectors[0, at(p)], vectors[1, at(p)], vectors[2, at(p)]
        for k in range(stored):
            j, x = entry(X, start, k)
            x -= centre[j]
            out[j, 0] += a * x
            out[j, 1] += b * x
            out[j, 2] += c * x
        out[intercept, 0] += a
        out[intercept, 1] += b
        out[intercept, 2] += c


_axpy_four = short_axpy(QUAD)


@routine
def _add_multiples(X: Coded, rows: Array, first: int, count: int, tile: Tile, out: Array) -> None:
    """`out += A.T @ tile.values`, four columns at a time: one vector operation for each entry."""
    centre, values, width, size = tile.centre, tile.values, len(X.numeric), out.shape[1]
    for q in range(0, size, QUAD):
        for p in range(count):
            i, line = _row(rows, first, p), p * values.shape[1] + q
            for k in range(width):
                j = X.numeric[k]
                _axpy_four(
                    values, line, X.data[at(i * width + k)] - centre[at(j)], out, j * size + q
                )
            for k in range(X.factors):
                _axpy_four(
                    values, line, 1.0, out, signed(X.codes[at(i * X.factors + k)]) * size + q
                )
            _axpy_four(values, line, 1.0, out, len(centre) * size + q)


def _coded_sums(X: Coded, first: int, count: int, tile: Tile, out: Array) -> None:
    for v in range(PANEL_COLUMNS):
        for p in range(count):
            tile.values[at(p), at(v)] = tile.vectors[at(v), at(p)]
    _add_multiples(X, tile.no_rows, first, count, tile, out)


# out[:, :3] += A.T @ tile.vectors.T, over loaded rows. The vectors must be 0 in the padding, and
# out has a spare fourth column.
add_sums = _by_density(_dense_sums, _sparse_sums, _coded_sums, ANY_ORDER)


def _dense_extents(X: Rows, first: int, count: int, tile: Tile, out: Array) -> None:
    for j in range(len(out)):
        most = float_bits(out[j])
        for p in range(count):
            size = float_bits(tile.values[at(j), at(p)]) & _MAGNITUDE
            most = size if size > most else most
        out[j] = bits_float(most)


def _sparse_extents(X: Rows, first: int, count: int, tile: Tile, out: Array) -> None:
    for p in range(count):
        start, stored = span(X, first + p)
        for k in range(stored):
            j, x = entry(X, start, k)
            size = float_bits(x - tile.centre[j]) & _MAGNITUDE
            if size > float_bits(out[j]):
                out[j] = bits_float(size)


# Raise out[j] to the largest |A[i, j]| of the loaded rows, or to NaN.
widen_extents = _by_density(_dense_extents, _sparse_extents)


@helper
def _add_entry(out: Array, places: Array | None, low: Any, high: Any, value: float) -> None:
    if places is None:
        out[low, high] += value
    else:
        a, b = places[low], places[high]
        out[at(max(a, b)), at(min(min(a, b), out.shape[1] - 1))] += value


def _dense_gram(
    X: Rows, rows: Array, weights: Array, count: int, tile: Tile, places: None, out: Array
) -> None:
    for p in range(count, padded(count)):
        weights[p] = 0.0
    add_tile_gram(tile.values, weights, padded(count), tile.vectors, out)


def _sparse_gram(
    X: Csr, rows: Array, weights: Array, count: int, tile: Tile, places: Array | None, out: Array
) -> None:
    centre, one = tile.centre, at(len(tile.centre))
    for p in range(count):
        start, stored = span(X, rows[p])
        _add_entry(out, places, one, one, weights[p])
        for k in range(stored):
            j, x = entry(X, start, k)
            weighted = weights[p] * (x - centre[j])
            _add_entry(out, places, j, one, weighted)
            for later in range(k, stored):
                other, z = entry(X, start, later)
                product = weighted * (z - centre[other])
                _add_entry(out, places, min(j, other), max(j, other), product)


def _coded_gram(
    X: Coded, rows: Array, weights: Array, count: int, tile: Tile, places: Array | None, out: Array
) -> None:
    """Add the products of two categorical columns to `out`, and the others to `tile.products`."""
    width = len(X.numeric)
    for k in range(width):
        middle = tile.centre[at(X.numeric[k])]
        for p in range(count):
            tile.values[at(p), at(k)] = weights[p] * (X.data[at(rows[p] * width + k)] - middle)
    for p in range(count):
        tile.values[at(p), at(width)] = weights[p]
    _add_multiples(X, rows, signed(0), count, tile, tile.products)
    for k in range(X.factors):
        for earlier in range(k):
            for p in range(count):
                start = rows[p] * X.factors
                j, other = X.codes[at(start + earlier)], X.codes[at(start + k)]
                _add_entry(out, places, j, other, weights[p])


# Add the loaded rows[:count] to A.T @ diag(weights) @ A, and overwrite the tile's values.
# `finish_gram` ends the sum. With no places, out is the upper triangle. Sparse layouts also take
# each column's place in a lower triangle that is cut off on the right, where a last column takes
# the rest.
add_gram = _by_density(_dense_gram, _sparse_gram, _coded_gram, ANY_ORDER)
