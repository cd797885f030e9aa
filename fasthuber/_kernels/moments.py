"""Weighted moments of the columns about a centre, as in `tiles.py`. A weight of 0 costs nothing."""

from .jit import Array, at, kernel
from .panels import DEPTH
from .rows import Rows, about, entry, span, streamed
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
def add_sandwich(X: Rows, weights: Array, rows: Array, kept: Array, tile: Tile, out: Array) -> None:
    """Add to the upper triangle of the Gram matrix. `rows` and `kept` are scratch."""
    count = 0
    for i in range(len(weights)):
        rows[at(count)], kept[at(count)] = i, weights[i]
        count += weights[i] != 0.0
        if count == DEPTH or i == len(weights) - 1:
            add_gram(X, rows, kept, count, tile, out)
            count = 0


@kernel
def add_border(
    X: Rows, centre: Array, weights: Array, places: Array, found: Array, gram: Array, cross: Array
) -> None:
    """The Gram matrix of the border columns, and their products with the levels of one factor.

    `places[j]` is column `j`'s place in the border, or `-2 - level`, or -1 for neither. The
    intercept is the border's last column. Half of each product is added, on either side of the
    diagonal. `found` is two rows of scratch.
    """
    for i in range(len(weights)):
        start, stored = span(X, i)
        found[0, 0], found[1, 0] = len(gram) - 1, 1.0
        count, level = 1, -1
        for k in range(stored):
            j, x = entry(X, start, k)
            level = max(level, -2 - places[j])
            found[0, at(count)], found[1, at(count)] = places[j], x - centre[j]
            count += places[j] >= 0
        for a in range(count):
            place, weighted = at(found[0, at(a)]), weights[i] * found[1, at(a)]
            gram[place, place] += 0.5 * weighted * found[1, at(a)]
            for b in range(a):
                gram[place, at(found[0, at(b)])] += weighted * found[1, at(b)]
            if level >= 0:
                cross[at(level), place] += weighted
