"""Weighted moments of the columns about a centre. Rows of weight zero cost nothing.

Subtracting the centre first keeps the digits of a column such as a timestamp. In CSR it is
subtracted from stored values only, so it must be 0 for a column that some row leaves out.
"""

from .intrinsics import PANEL_COLUMNS, PANEL_ROWS, add_panel
from .jit import Array, kernel
from .rows import Rows, about, at, entry, prefetch_row, span, streamed

DEPTH = 64  # rows packed at a time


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
def add_gram_by_pairs(X: Rows, centre: Array, weights: Array, out: Array) -> None:
    """Add to the upper triangle of the Gram matrix of `[X - centre, 1]`: for short rows."""
    one = at(len(centre))
    for i in range(len(weights)):
        if weights[i] != 0.0:
            start, count = span(X, i)
            for k in range(count):
                j, x = entry(X, start, k)
                force = weights[i] * (x - centre[j])
                out[j, one] += force
                for later in range(k, count):
                    other, z = entry(X, start, later)
                    out[min(j, other), max(j, other)] += force * (z - centre[other])


@kernel
def add_gram_by_panels(
    X: Rows, centre: Array, weights: Array, rows: Array, packs: Array, out: Array
) -> None:
    """The same for dense `rows`, in tiles. `packs` is two zeroed `DEPTH`-row arrays."""
    d, left, right = len(centre), packs[0], packs[1]
    for first in range(0, len(rows), DEPTH):
        depth = min(DEPTH, len(rows) - first)
        for p in range(depth):
            prefetch_row(X, rows[min(first + p + 4, len(rows) - 1)])
            i = rows[first + p]
            start, count = span(X, i)
            weight = weights[i]
            for k in range(count):
                j, x = entry(X, start, k)
                right[at(p), j] = x - centre[j]
            right[p, d] = 1.0
            for k in range(count):
                left[at(p), at(k)] = weight * right[at(p), at(k)]
        for across in range(0, d + 1, PANEL_COLUMNS):
            for down in range(0, min(across + PANEL_COLUMNS, d), PANEL_ROWS):
                add_panel(out, left, right, down, across, depth)
