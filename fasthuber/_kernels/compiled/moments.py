"""Sum weighted moments of `A = [X − centre, 1]`: its Gram matrix, or parts of that.

The rows are read a few hundred at a time, through `tiles.py`. A row of weight 0 is skipped.
"""

import numpy as np

from ..arrays import Array, frozen
from ..layouts import Matrix, Rows
from .jit import at, kernel, signed, summing_kernel
from .panels import DEPTH, SPARE
from .rows import about, span, streamed
from .scratch import TILE_ROWS, finish_gram, new_tile
from .tiles import Tile, add_gram, load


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


# Numba compiles a helper again for a caller with other flags, so this has those of the sweep.
@summing_kernel
def add_sandwich(
    X: Rows, weights: Array, rows: Array, kept: Array, tile: Tile, places: Array | None, out: Array
) -> None:
    """Add the weighted Gram matrix to `out`. `rows` and `kept` gather the numbers and the weights
    of the rows that have weight, until they fill a tile.
    """
    count = 0
    for i in range(len(weights)):
        rows[at(count)], kept[at(count)] = i, weights[i]
        count += weights[i] != 0.0
        if count == DEPTH or i == len(weights) - 1:
            load(X, rows, signed(0), count, tile)
            add_gram(X, rows, kept, count, tile, places, out)
            count = 0


def sandwich_diagonal(X: Matrix, centre: Array, s: Array) -> Array:
    out = np.zeros((X.d + 1, 2))
    add_squares(X.rows, frozen(centre) if centre.any() else None, frozen(s), out)
    out[-1] = s.sum()
    return out


def _gram(X: Matrix, centre: Array, s: Array, places: Array | None, out: Array) -> Array:
    tile, row_numbers = new_tile(X.rows, centre), np.empty(TILE_ROWS, np.int64)
    add_sandwich(X.rows, frozen(s), row_numbers, np.empty(TILE_ROWS), tile, places, out)
    return finish_gram(X.rows, tile, out, places)


def sandwich(X: Matrix, centre: Array, s: Array) -> Array:
    return _gram(X, centre, s, None, np.zeros((X.d + 1 + SPARE,) * 2))[:-SPARE, :-SPARE]


def border(
    X: Matrix, centre: Array, s: Array, columns: Array, levels: Array
) -> tuple[Array, Array]:
    """Sum only the Gram matrix's products with `columns` and the intercept.

    `places` orders the columns: those first, then one spare place that takes all unwanted columns,
    and then the `levels`.
    """
    size = len(columns) + 1
    places = np.full(X.d + 1, size, np.int32)
    places[np.append(columns, -1)] = np.arange(size)
    places[levels] = size + 1 + np.arange(len(levels))
    out = _gram(X, centre, s, frozen(places), np.zeros((size + 1 + len(levels), size + 1)))
    return out[:size, :size].T, out[size + 1 :, :size]
