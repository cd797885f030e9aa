"""Compute weighted Gram matrices of `A = [X − centre, 1]`, a few hundred rows at a time.

Dense rows are centred and transposed into a tile, so that vectors run across rows. Sparse rows are
used where they lie. Subtracting the centre first keeps the digits of a column such as a timestamp.
"""

from typing import Any, NamedTuple

import numpy as np

from .. import reference
from ..arrays import Array, frozen
from ..operands import Coded, Columns, Csr, Dense, Matrix, Renumbered, Rows
from .intrinsics import (
    LANES,
    PANEL_COLUMNS,
    PANEL_ROWS,
    QUAD,
    add_panel,
    bits_float,
    float_bits,
    prefetch,
    short_axpy,
    transpose_quad,
)
from .jit import ANY_ORDER, IN_ORDER, by_type, helper, kernel, routine, signed, summing_kernel, uint
from .rows import centred, centred_dot, entry, span, streamed

# Products with a tile
# --------------------
# `tile[j, p]` is column `j` of row `p`. After the `d` columns comes one of ones, and then `SPARE`
# of zeros, which let a panel overhang. The number of rows is padded to `LANES`, with weight zero.
# A panel is a block of `PANEL_ROWS` by `PANEL_COLUMNS` dot products, which are summed in
# registers.

SPARE = PANEL_ROWS - 1
# This many rows are multiplied at a time. They hide the cost of a panel's closing sums, and fit in
# the cache.
DEPTH = 256


@routine
def multiply_tile(tile: Array, theta: Array, n: int, out: Array) -> None:
    """`out[:n] = theta @ tile[:, :n]`."""
    last = len(theta) - 1
    for p in range(n):
        out[p] = 0.0
    for j in range(0, last + 1, PANEL_ROWS):  # Past the end of theta, the tile holds zeros.
        a = theta[j]
        b = theta[j + 1 if j + 1 < last else last]
        c = theta[j + 2 if j + 2 < last else last]
        d = theta[j + 3 if j + 3 < last else last]
        k = uint(j)
        for p in range(n):
            q = uint(p)
            first = a * tile[k, q] + b * tile[k + uint(1), q]
            out[q] += first + c * tile[k + uint(2), q] + d * tile[k + uint(3), q]


@routine
def add_products(
    tile: Array, height: int, vectors: Array, start: int, n: int, out: Array, j: int
) -> None:
    """`out[:height, j:j + 3] += tile[:height, start:start + n] @ vectors[:3, :n].T`."""
    for i in range(0, height, PANEL_ROWS):
        add_panel(out, tile, vectors, i, j, start, n)


@routine
def add_tile_gram(tile: Array, weights: Array, n: int, vectors: Array, out: Array) -> None:
    """Add `tile @ diag(weights) @ tile.T` to the upper triangle of `out`. `vectors` is scratch."""
    height = len(tile) - SPARE
    for start in range(0, n, DEPTH):
        depth = DEPTH if start + DEPTH < n else n - start
        for j in range(0, height, PANEL_COLUMNS):
            for k in range(PANEL_COLUMNS):
                for p in range(depth):
                    row = uint(start + p)
                    vectors[uint(k), uint(p)] = weights[row] * tile[uint(j + k), row]
            reach = j + PANEL_COLUMNS if j + PANEL_COLUMNS < height else height
            for i in range(0, reach, PANEL_ROWS):
                add_panel(out, tile, vectors, i, j, start, depth)


# Sums over a tile, for every layout
# ----------------------------------

# It prefetches this many values ahead, since the hardware doesn't follow four rows at a time.
_PREFETCH_VALUES = 1024
# This mask drops a float's sign. Magnitudes then compare as integers, and NaN is the largest.
_MAGNITUDE = (1 << 63) - 1


class Tile(NamedTuple):
    """Scratch space for one block's pass."""

    centre: Array
    values: Array  # the transposed rows; for coded rows, a short row of multipliers for each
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
    return rows[uint(first + p)] if len(rows) else first + p


def _load_by_columns(X: Rows, rows: Array, first: int, count: int, tile: Tile) -> None:
    values, centre = tile.values, tile.centre
    for j in range(len(centre)):
        middle = centre[j]
        for p in range(count):
            values[uint(j), uint(p)] = entry(X, span(X, _row(rows, first, p))[0], j)[1] - middle


def _load_by_rows(X: Dense, rows: Array, first: int, count: int, tile: Tile) -> None:
    d, data, centre, values = X.width, X.data, tile.centre, tile.values
    if d < QUAD:
        for p in range(count):
            start = _row(rows, first, p) * X.stride
            values[0, uint(p)] = data[uint(start)] - centre[0]
            if d > 1:
                values[1, uint(p)] = data[uint(start + 1)] - centre[1]
            if d > 2:
                values[2, uint(p)] = data[uint(start + 2)] - centre[2]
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
    centre, vectors, intercept = tile.centre, tile.vectors, uint(len(tile.centre))
    for p in range(count):
        start, stored = span(X, first + p)
        a, b, c = vectors[0, uint(p)], vectors[1, uint(p)], vectors[2, uint(p)]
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
                    values, line, X.data[uint(i * width + k)] - centre[uint(j)], out, j * size + q
                )
            for k in range(X.factors):
                _axpy_four(
                    values, line, 1.0, out, signed(X.codes[uint(i * X.factors + k)]) * size + q
                )
            _axpy_four(values, line, 1.0, out, len(centre) * size + q)


def _coded_sums(X: Coded, first: int, count: int, tile: Tile, out: Array) -> None:
    for v in range(PANEL_COLUMNS):
        for p in range(count):
            tile.values[uint(p), uint(v)] = tile.vectors[uint(v), uint(p)]
    _add_multiples(X, tile.no_rows, first, count, tile, out)


# out[:, :3] += A.T @ tile.vectors.T, over loaded rows. The vectors must be 0 in the padding, and
# out has a spare fourth column.
add_sums = _by_density(_dense_sums, _sparse_sums, _coded_sums, ANY_ORDER)


def _dense_extents(X: Rows, first: int, count: int, tile: Tile, out: Array) -> None:
    for j in range(len(out)):
        most = float_bits(out[j])
        for p in range(count):
            size = float_bits(tile.values[uint(j), uint(p)]) & _MAGNITUDE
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
        out[uint(max(a, b)), uint(min(min(a, b), out.shape[1] - 1))] += value


def _dense_gram(
    X: Rows, rows: Array, weights: Array, count: int, tile: Tile, places: None, out: Array
) -> None:
    for p in range(count, padded(count)):
        weights[p] = 0.0
    add_tile_gram(tile.values, weights, padded(count), tile.vectors, out)


def _sparse_gram(
    X: Csr, rows: Array, weights: Array, count: int, tile: Tile, places: Array | None, out: Array
) -> None:
    centre, one = tile.centre, uint(len(tile.centre))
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
        middle = tile.centre[uint(X.numeric[k])]
        for p in range(count):
            tile.values[uint(p), uint(k)] = weights[p] * (
                X.data[uint(rows[p] * width + k)] - middle
            )
    for p in range(count):
        tile.values[uint(p), uint(width)] = weights[p]
    _add_multiples(X, rows, signed(0), count, tile, tile.products)
    for k in range(X.factors):
        for earlier in range(k):
            for p in range(count):
                start = rows[p] * X.factors
                j, other = X.codes[uint(start + earlier)], X.codes[uint(start + k)]
                _add_entry(out, places, j, other, weights[p])


# Add the loaded rows[:count] to A.T @ diag(weights) @ A, and overwrite the tile's values.
# `finish_gram` ends the sum. With no places, out is the upper triangle. Sparse layouts also take
# each column's place in a lower triangle that is cut off on the right, where a last column takes
# the rest.
add_gram = _by_density(_dense_gram, _sparse_gram, _coded_gram, ANY_ORDER)


# Scratch arrays
# --------------
# Their shapes depend on the layout. Coded rows, which hold numeric columns and the level codes of
# categorical ones, also keep a part of the Gram matrix there until `finish_gram` moves it.

# A sweep loads at most this many rows at once: `DEPTH` new ones, half as many that were waiting,
# and padding. A power of 2 would make the tile's columns compete for the same cache sets.
TILE_ROWS = 3 * DEPTH // 2 + LANES


def aligned_zeros(height: int, width: int) -> Array:
    """Return zeros that start on a cache line. A vector that straddles two costs twice as much."""
    flat = np.zeros(height * width + LANES)
    skip = -flat.__array_interface__["data"][0] // flat.itemsize % LANES
    return flat[skip : skip + height * width].reshape(height, width)


def new_tile(rows: Rows, centre: Array) -> Tile:
    """Allocate the scratch space for one pass over `rows`, whose columns will be centred."""
    d = len(centre)
    values, products = np.zeros((0, 0)), np.zeros((0, 0))
    if isinstance(rows, Dense | Columns):
        values = aligned_zeros(d + 1 + SPARE, TILE_ROWS)
        values[d] = 1.0  # the intercept's column
    elif isinstance(rows, Coded):
        # The numeric columns and the intercept are padded to a multiple of `QUAD`.
        width = (len(rows.numeric) // QUAD + 1) * QUAD
        values = aligned_zeros(TILE_ROWS, width)
        products = aligned_zeros(d + 1, width)
    return Tile(frozen(centre), values, aligned_zeros(PANEL_COLUMNS, TILE_ROWS), products)


def finish_gram(rows: Rows, tile: Tile, out: Array, places: Array | None = None) -> Array:
    """Complete the Gram matrix `out`, and return it.

    For coded rows, `add_gram` leaves the products with the numeric columns and with the intercept
    in the tile. `places` gives each column's position in `out`, if their order differs from X's.
    """
    if not isinstance(rows, Coded):
        return out
    places = np.arange(len(tile.centre) + 1) if places is None else places
    size = out.shape[1]
    square = out[:size]
    # These are the positions of the numeric columns, and then of the intercept (index -1).
    numeric = np.minimum(places[np.append(rows.numeric, -1)], size - 1)
    out[places[:, None], numeric] = tile.products[:, : len(numeric)]
    # A level's column holds 0 or 1, so its square equals its product with the intercept's.
    diagonal = square[:, numeric[-1]].copy()
    diagonal[numeric] = square[numeric, numeric]
    square[numeric] = square[:, numeric].T
    np.fill_diagonal(square, diagonal)
    return out


# Gram matrices
# -------------

# Below this share of nonzeros, multiplying only those is quicker than BLAS on all values.
_SPARSE_SHARE = 0.2
_COUNTED_ROWS = 64  # That share is estimated from this many rows, which is close enough.


@kernel
def add_squares(X: Rows, centre: Array | None, weights: Array, out: Array) -> None:
    """Add the first and the second moment of column `j` to `out[j]`."""
    for i in range(len(weights)):
        if weights[i] != 0.0:
            start, count = span(X, i)
            for k in range(count):
                j, x = streamed(X, start, k)
                x = centred(x, centre, j)
                out[j, 0] += weights[i] * x
                out[j, 1] += weights[i] * x * x


# The one-pass Newton kernel also calls `load` and `add_gram`. With the same compiler flags as it
# has, Numba need not compile those two again.
@summing_kernel
def add_weighted_gram(
    X: Rows, weights: Array, rows: Array, kept: Array, tile: Tile, places: Array | None, out: Array
) -> None:
    """Add the weighted Gram matrix to `out`. `rows` and `kept` gather the numbers and the weights
    of the rows that have weight, until there are `DEPTH` of them to load into the tile.
    """
    count = 0
    for i in range(len(weights)):
        rows[uint(count)], kept[uint(count)] = i, weights[i]
        count += weights[i] != 0.0
        if count == DEPTH or i == len(weights) - 1:
            load(X, rows, signed(0), count, tile)
            add_gram(X, rows, kept, count, tile, places, out)
            count = 0


@kernel
def add_products_of_nonzeros(table: Array, columns: Array, values: Array, out: Array) -> None:
    """Add `table.T @ table` to the upper triangle of `out`. `columns` and `values` are scratch."""
    for i in range(table.shape[0]):
        count = 0
        for j in range(table.shape[1]):  # This gathers the row's nonzeros without a branch.
            value = table[uint(i), uint(j)]
            columns[uint(count)], values[uint(count)] = j, value
            count += value != 0.0
        for first in range(count):
            column, value = columns[uint(first)], values[uint(first)]
            for second in range(first, count):
                out[column, columns[uint(second)]] += value * values[uint(second)]


def table_gram(table: Array) -> Array:
    """Return the upper triangle of `table.T @ table`. In a sparse table, zeros are skipped."""
    counted = table[:: len(table) // _COUNTED_ROWS + 1]
    if np.count_nonzero(counted) >= _SPARSE_SHARE * counted.size:
        return reference.table_gram(table)
    width = table.shape[1]
    out = np.zeros((width, width))
    add_products_of_nonzeros(frozen(table), np.empty(width, np.uint64), np.empty(width), out)
    return out


def gram_diagonal(X: Matrix, centre: Array, s: Array) -> Array:
    """Return two columns: the Gram matrix's products with the intercept, and its diagonal."""
    out = np.zeros((X.d + 1, 2))
    add_squares(X.rows, frozen(centre) if centre.any() else None, frozen(s), out)
    out[-1] = s.sum()
    return out


def _gram(X: Matrix, centre: Array, s: Array, places: Array | None, out: Array) -> Array:
    tile, row_numbers = new_tile(X.rows, centre), np.empty(TILE_ROWS, np.int64)
    add_weighted_gram(X.rows, frozen(s), row_numbers, np.empty(TILE_ROWS), tile, places, out)
    return finish_gram(X.rows, tile, out, places)


def weighted_gram(X: Matrix, centre: Array, s: Array) -> Array:
    """Return the upper triangle of the Gram matrix."""
    size = X.d + 1 + SPARE  # The vector loops write up to `SPARE` places past the last column.
    return _gram(X, centre, s, None, np.zeros((size, size)))[:-SPARE, :-SPARE]


def border(
    X: Matrix, centre: Array, s: Array, columns: Array, levels: Array
) -> tuple[Array, Array]:
    """Sum only the Gram matrix's products with `columns` and the intercept.

    `levels` lists the positions of some one-hot columns. Return the upper triangle of the Gram
    matrix of `columns` and the intercept, and their products with `levels`, one row for each level.
    """
    size = len(columns) + 1
    # `places` reorders the columns: `columns` and the intercept, then one spare place that takes
    # all unwanted columns, and then the `levels`. In that order the lower triangle is summed.
    places = np.full(X.d + 1, size, np.int32)
    places[np.append(columns, -1)] = np.arange(size)
    places[levels] = size + 1 + np.arange(len(levels))
    # `np.zeros` would be slower here: the system would set up each page of its memory twice, once
    # when the kernel reads it and once when it writes.
    out = _gram(X, centre, s, frozen(places), np.full((size + 1 + len(levels), size + 1), 0.0))
    return out[:size, :size].T, out[size + 1 :, :size]
