"""Multiply by a tile, which holds centred rows of X, transposed so that vectors run across rows.

`tile[j, p]` is column `j` of row `p`. After the `d` columns comes one of ones, and then `SPARE`
of zeros, which let a panel overhang. The number of rows is padded to `LANES`, with weight zero.
A panel is a block of `PANEL_ROWS` by `PANEL_COLUMNS` dot products, which are summed in registers.
"""

from ..arrays import Array
from .jit import at, routine
from .vectors import PANEL_COLUMNS, PANEL_ROWS, add_panel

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
        k = at(j)
        for p in range(n):
            q = at(p)
            first = a * tile[k, q] + b * tile[k + at(1), q]
            out[q] += first + c * tile[k + at(2), q] + d * tile[k + at(3), q]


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
                    row = at(start + p)
                    vectors[at(k), at(p)] = weights[row] * tile[at(j + k), row]
            reach = j + PANEL_COLUMNS if j + PANEL_COLUMNS < height else height
            for i in range(0, reach, PANEL_ROWS):
                add_panel(out, tile, vectors, i, j, start, depth)
