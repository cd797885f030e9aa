"""Weighted moments of the columns about a centre, as in `tiles.py`. A weight of 0 costs nothing."""

from .jit import Array, at, kernel
from .panels import DEPTH
from .rows import Rows, about, span, streamed
from .tiles import Tile, add_gram


@kernel
def add_squares(X: Rows, centre: Array | None, weights: Array, out: Array) -> None:
    """`out[j] +=` the first and the second moment of column `j`."""
    for i in range(len(weights)):
        if weights[i] != 0.0:
            start, count = span(X, i)
            for k in range(count):
                j, x = streamed(X, start, k)
                x = about(x, centre, j)
                out[j, 0] += weights[i] * x
                out[j, 1] += weights[i] * x * x


@kernel
def add_sandwich(
    X: Rows, weights: Array, rows: Array, kept: Array, tile: Tile, places: Array | None, out: Array
) -> None:
    """`add_gram`, for all rows. `rows` and `kept` are scratch."""
    count = 0
    for i in range(len(weights)):
        rows[at(count)], kept[at(count)] = i, weights[i]
        count += weights[i] != 0.0
        if count == DEPTH or i == len(weights) - 1:
            add_gram(X, rows, kept, count, tile, places, out)
            count = 0
