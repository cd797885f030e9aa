"""Sum weighted moments of `A = [X − centre, 1]`: its Gram matrix, or parts of that.

A "sandwich" is `Aᵀ diag(s) A` for the weights `s`, as in tabmat, and not the sandwich estimate of a
covariance. Only stored values are read, so `centre` must be 0 for a column that some row leaves
out. A row of weight 0 is skipped. For products of columns, a few hundred rows at a time are copied
into a tile: see `tiles.py`.
"""

import numpy as np

from .. import reference
from ..arrays import Array, frozen
from ..layouts import Matrix, Rows
from .jit import at, kernel, signed, summing_kernel
from .panels import DEPTH, SPARE
from .rows import about, span, streamed
from .scratch import TILE_ROWS, finish_gram, new_tile
from .tiles import Tile, add_gram, load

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
                x = about(x, centre, j)
                out[j, 0] += weights[i] * x
                out[j, 1] += weights[i] * x * x


# The one-pass Newton kernel also calls `load` and `add_gram`. With the same compiler flags as it
# has, Numba need not compile those two again.
@summing_kernel
def add_sandwich(
    X: Rows, weights: Array, rows: Array, kept: Array, tile: Tile, places: Array | None, out: Array
) -> None:
    """Add the weighted Gram matrix to `out`. `rows` and `kept` gather the numbers and the weights
    of the rows that have weight, until there are `DEPTH` of them to load into the tile.
    """
    count = 0
    for i in range(len(weights)):
        rows[at(count)], kept[at(count)] = i, weights[i]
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
            value = table[at(i), at(j)]
            columns[at(count)], values[at(count)] = j, value
            count += value != 0.0
        for first in range(count):
            column, value = columns[at(first)], values[at(first)]
            for second in range(first, count):
                out[column, columns[at(second)]] += value * values[at(second)]


def table_gram(table: Array) -> Array:
    """Return the upper triangle of `table.T @ table`. In a sparse table, zeros are skipped."""
    counted = table[:: len(table) // _COUNTED_ROWS + 1]
    if np.count_nonzero(counted) >= _SPARSE_SHARE * counted.size:
        return reference.table_gram(table)
    width = table.shape[1]
    out = np.zeros((width, width))
    add_products_of_nonzeros(frozen(table), np.empty(width, np.uint64), np.empty(width), out)
    return out


def sandwich_diagonal(X: Matrix, centre: Array, s: Array) -> Array:
    """Return two columns: the Gram matrix's products with the intercept, and its diagonal."""
    out = np.zeros((X.d + 1, 2))
    add_squares(X.rows, frozen(centre) if centre.any() else None, frozen(s), out)
    out[-1] = s.sum()
    return out


def _gram(X: Matrix, centre: Array, s: Array, places: Array | None, out: Array) -> Array:
    tile, row_numbers = new_tile(X.rows, centre), np.empty(TILE_ROWS, np.int64)
    add_sandwich(X.rows, frozen(s), row_numbers, np.empty(TILE_ROWS), tile, places, out)
    return finish_gram(X.rows, tile, out, places)


def sandwich(X: Matrix, centre: Array, s: Array) -> Array:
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
