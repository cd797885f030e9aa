"""Sum all that a step of `JointNewton` needs, from one read of each tile of X.

Rows well within the threshold form the core. The Gram matrix is theirs, so only rows that have
entered or left the core change it. `reference.py` defines the sums.
"""

from typing import NamedTuple

import numpy as np

from ..arrays import Array, frozen
from ..operands import (
    GRADIENT,
    MEDIAN_SLOPE,
    THRESHOLD_SLOPE,
    Matrix,
    Rows,
    SweepQuery,
    SweepSums,
    Totals,
)
from .intrinsics import PANEL_COLUMNS, QUAD
from .jit import routine, signed, summing_kernel, uint
from .median import Histogram, add_to_bins
from .rows import curvature, derivative, value
from .tiles import (
    DEPTH,
    SPARE,
    TILE_ROWS,
    Tile,
    add_gram,
    add_sums,
    finish_gram,
    load,
    multiply,
    new_tile,
    padded,
    widen_extents,
)


class Sums(NamedTuple):
    gram: Array  # the change in the core's Gram matrix
    # the products of the columns with ψ, with the outliers' ψ, and with signs in the window
    products: Array
    totals: Array  # the weighted sums of the loss, ψ² and ψ · r, and the outliers' weight
    bins: Array  # the histogram of the absolute residuals
    extents: Array  # each centred column's largest magnitude


class Scratch(NamedTuple):
    r: Array  # a tile's fitted values, and then its absolute residuals
    chosen: Array  # for `add_to_bins`
    rows: Array  # the rows that have entered or left the core, and are not yet in `Sums.gram`
    changes: Array  # the weights of those rows, negative for one that has left


@routine
def _classify(
    query: SweepQuery, s: Array, y: Array, r: Array, core: Array, tile: Tile, totals: Array
) -> None:
    """Turn the fitted values `r` into absolute residuals, and mark the core rows.

    Also add to `totals`, and fill in the three vectors that the tile's columns are multiplied with.
    """
    vectors = tile.vectors
    total = squares = outlying = 0.0
    for p in range(len(y)):
        residual = r[p] - (y[p] - query.offset)
        psi, absolute = derivative(query.loss, residual), abs(residual)
        outside = s[p] * (1.0 - curvature(query.loss, residual))
        signed_weight = s[p] if residual > 0.0 else -s[p]
        vectors[GRADIENT, p], vectors[THRESHOLD_SLOPE, p] = s[p] * psi, outside * psi
        vectors[MEDIAN_SLOPE, p] = (
            signed_weight if (query.low <= absolute) & (absolute <= query.high) else 0.0
        )
        total += s[p] * value(query.loss, residual)
        squares += s[p] * psi * psi
        outlying += outside
        r[p] = residual
    for p in range(len(y)):
        core[p] = curvature(query.core_loss, r[p]) > 0.0
        r[p] = abs(r[p])
    for p in range(len(y), padded(len(y))):
        vectors[0, p] = vectors[1, p] = vectors[2, p] = 0.0
    totals[0] += total
    totals[1] += squares
    totals[2] += total + 0.5 * squares  # ψ · r, since the loss is ψ · (r − ψ/2)
    totals[3] += outlying


@summing_kernel
def _sweep(
    X: Rows,
    y: Array,
    s: Array,
    was_core: Array,
    core: Array,
    query: SweepQuery,
    tile: Tile,
    work: Scratch,
    out: Sums,
) -> None:
    rows, changes, waiting = work.rows, work.changes, signed(0)
    for first in range(0, len(y), DEPTH):
        count = DEPTH if first + DEPTH < len(y) else len(y) - first
        part = slice(first, first + count)
        load(X, tile.no_rows, first, count, tile)
        if query.wants_extents:
            widen_extents(X, first, count, tile, out.extents)
        multiply(X, first, count, tile, query.theta, work.r)
        _classify(query, s[part], y[part], work.r, core[part], tile, out.totals)
        add_sums(X, first, count, tile, out.products)
        add_to_bins(work.r[:count], s[part], query.low, query.high, work.chosen, out.bins)
        # Queue the rows that have entered or left the core. Every row is written, but the count
        # rises only for those, which avoids a branch.
        before = waiting
        for i in range(first, first + count):
            rows[uint(waiting)] = i
            waiting += core[uint(i)] != was_core[uint(i)]
        for p in range(before, waiting):
            row = uint(rows[uint(p)])
            changes[uint(p)] = s[row] if core[row] else -s[row]
        if waiting >= DEPTH // 2 or first + count == len(y):
            load(X, rows, signed(0), waiting, tile)
            add_gram(X, rows, changes, waiting, tile, None, out.gram)
            waiting = 0


def sweep(
    X: Matrix, y: Array, s: Array, centre: Array, was_core: Array, query: SweepQuery
) -> tuple[SweepSums, Array]:
    size = X.d + 1 + SPARE
    tile = new_tile(X.rows, centre)
    core = np.empty(X.n, np.uint8)
    histogram = Histogram.empty(query.low, query.high)
    out = Sums(
        np.zeros((size, size)), np.zeros((size, QUAD)), np.zeros(4), histogram.bins, np.zeros(X.d)
    )
    floats, integers = np.empty((2, TILE_ROWS)), np.empty((2, TILE_ROWS), np.int64)
    work = Scratch(floats[0], integers[0], integers[1], floats[1])
    query = query._replace(theta=query.theta.copy())  # Dask may hand over a read-only one.
    _sweep(X.rows, frozen(y), frozen(s), frozen(was_core), core, query, tile, work, out)
    gram = finish_gram(X.rows, tile, out.gram)[:-SPARE, :-SPARE]
    products = out.products[:-SPARE, :PANEL_COLUMNS]
    totals, extents = Totals(*out.totals.tolist()), [out.extents] if query.wants_extents else []
    return SweepSums(gram, products, totals, histogram.inside, histogram, extents), core
