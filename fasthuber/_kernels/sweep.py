"""All that a Newton step on narrow data needs, from one read of each tile of X.

Rows well within the threshold form the core. The Gram matrix is theirs, and only rows that have
entered or left the core change it. docs/derivations.md shows how it proves convergence.
"""

from typing import NamedTuple

from .bins import add_to_bins
from .jit import Array, at, routine, summing_kernel
from .loss import Loss, curvature, derivative, value
from .panels import DEPTH
from .rows import Rows
from .tiles import Tile, add_gram, add_sums, load, multiply, padded, widen_extents

GRADIENT, THRESHOLD_SLOPE, MEDIAN_SLOPE = range(3)  # the columns of `Sums.products`


class Query(NamedTuple):
    theta: Array  # for centred columns
    level: float  # subtracted from y first, so that it costs no digits
    loss: Loss
    core: Loss  # the same with a lower threshold
    low: float  # the window for the median absolute residual
    high: float
    first: bool  # whether extents are wanted


class Sums(NamedTuple):
    gram: Array  # its change
    products: Array  # of the columns with ψ, with the outliers' ψ, and with signs in the window
    totals: Array  # the sums of `Totals`
    bins: Array
    extents: Array


class Scratch(NamedTuple):
    r: Array
    chosen: Array
    rows: Array  # that wait to be added to the Gram matrix
    changes: Array  # their weights


@routine
def _classify(
    query: Query, s: Array, y: Array, r: Array, core: Array, tile: Tile, totals: Array
) -> None:
    """Turn fitted values `r` into the sizes of residuals, and fill in the tile's vectors."""
    vectors = tile.vectors
    total = squares = outlying = 0.0
    for p in range(len(y)):
        now = r[p] - (y[p] - query.level)
        psi, size = derivative(query.loss, now), abs(now)
        outside = s[p] * (1.0 - curvature(query.loss, now))
        signed = s[p] if now > 0.0 else -s[p]
        vectors[GRADIENT, p], vectors[THRESHOLD_SLOPE, p] = s[p] * psi, outside * psi
        vectors[MEDIAN_SLOPE, p] = signed if (query.low <= size) & (size <= query.high) else 0.0
        total += s[p] * value(query.loss, now)
        squares += s[p] * psi * psi
        outlying += outside
        r[p] = now
    for p in range(len(y)):
        core[p] = curvature(query.core, r[p]) > 0.0
        r[p] = abs(r[p])
    for p in range(len(y), padded(len(y))):
        vectors[0, p] = vectors[1, p] = vectors[2, p] = 0.0
    totals[0] += total
    totals[1] += squares
    totals[2] += total + 0.5 * squares  # ψ · r, since the loss is ψ · (r − ψ/2)
    totals[3] += outlying


@summing_kernel
def sweep(
    X: Rows,
    y: Array,
    s: Array,
    was_core: Array,
    core: Array,
    query: Query,
    tile: Tile,
    work: Scratch,
    out: Sums,
) -> None:
    rows, changes, waiting = work.rows, work.changes, 0
    for first in range(0, len(y), DEPTH):
        count = min(DEPTH, len(y) - first)
        part = slice(first, first + count)
        load(X, None, first, count, tile)
        if query.first:
            widen_extents(X, first, count, tile, out.extents)
        multiply(X, first, count, tile, query.theta, work.r)
        _classify(query, s[part], y[part], work.r, core[part], tile, out.totals)
        add_sums(X, first, count, tile, out.products)
        add_to_bins(work.r[:count], s[part], query.low, query.high, work.chosen, out.bins)
        before = waiting
        for i in range(first, first + count):
            rows[at(waiting)] = i
            waiting += core[at(i)] != was_core[at(i)]
        for p in range(before, waiting):
            row = at(rows[at(p)])
            changes[at(p)] = s[row] if core[row] else -s[row]
        if waiting >= DEPTH // 2 or first + count == len(y):
            add_gram(X, rows, changes, waiting, tile, None, out.gram)
            waiting = 0
