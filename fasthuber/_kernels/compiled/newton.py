"""Do the work of Newton's method on narrow data: one step's sums, or a whole small fit."""

from typing import NamedTuple

import numpy as np

from ..arrays import Array, frozen
from ..loss import Huber
from ..operands import (
    GRADIENT,
    MEDIAN_SLOPE,
    THRESHOLD_SLOPE,
    Matrix,
    Rows,
    SmallFit,
    SmallOptions,
    SweepQuery,
    SweepSums,
)
from ..reference import (
    COLLAPSE,
    SECANT_REACH,
    SLOPE_LEFT,
    SPARE_CURVATURE,
    TRIALS,
    UNDAMPED_STEPS,
    WEAK_PIVOT,
)
from .intrinsics import PANEL_COLUMNS, QUAD
from .jit import at, routine, signed, summing_kernel
from .median import Histogram, add_to_bins, weighted_quantile
from .rows import curvature, derivative, value
from .tiles import (
    DEPTH,
    SPARE,
    TILE_ROWS,
    Tile,
    add_gram,
    add_products,
    add_sums,
    add_tile_gram,
    finish_gram,
    load,
    multiply,
    multiply_tile,
    new_tile,
    padded,
    widen_extents,
)

# One step's sums
# ---------------
# Sum all that a Newton step on narrow data needs, from one read of each tile of X.
#
# A tile is a few hundred consecutive rows. Rows well within the threshold form the core. The Gram
# matrix is theirs, so only rows that have entered or left the core change it. docs/derivations.md
# shows how that matrix proves convergence.
#
# The window, from `query.low` to `query.high`, is where the median absolute residual is expected.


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
            rows[at(waiting)] = i
            waiting += core[at(i)] != was_core[at(i)]
        for p in range(before, waiting):
            row = at(rows[at(p)])
            changes[at(p)] = s[row] if core[row] else -s[row]
        if waiting >= DEPTH // 2 or first + count == len(y):
            load(X, rows, signed(0), waiting, tile)
            add_gram(X, rows, changes, waiting, tile, None, out.gram)
            waiting = 0


def sweep(
    X: Matrix, y: Array, s: Array, centre: Array, was_core: Array, query: SweepQuery
) -> SweepSums:
    """Read the block at `query.theta`. `was_core` marks the rows in the Gram matrix so far."""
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
    return SweepSums(gram, products, out.totals, histogram.inside, histogram, out.extents, core)


# Small systems
# -------------
# Solve the small systems inside kernels by Cholesky's method. Other code calls LAPACK.


@routine
def factorise(gram: Array, ridge: float, spare_pivots: Array, out: Array) -> int:
    """Write the lower Cholesky factor of `gram` plus a ridge to `out`, with its diagonal inverted.

    Only the upper triangle of `gram` is read. The last column, the intercept's, gets no `ridge`. A
    pivot is weak if it is at most `WEAK_PIVOT` times its diagonal entry, and `spare_pivots[j]` then
    replaces it. If that is 0 too, the column is constant and is left out. Return the number of weak
    pivots, not counting those of constant columns.
    """
    size, weak = len(spare_pivots), 0
    for j in range(size):
        for i in range(j + 1):
            rest = gram[at(i), at(j)]
            for k in range(i):
                rest -= out[at(i), at(k)] * out[at(j), at(k)]
            if i < j:
                out[at(j), at(i)] = rest * out[at(i), at(i)]
                continue
            rest += ridge * (j < size - 1)  # The test is 0 for the intercept.
            if not rest > WEAK_PIVOT * gram[at(j), at(j)]:
                weak += spare_pivots[j] > 0.0
                rest = spare_pivots[j]
            out[at(j), at(j)] = rest**-0.5 if rest > 0.0 else 0.0
    return weak


@routine
def solve(factor: Array, x: Array) -> float:
    """Replace `x` by `H⁻¹x`, where `factor` is `factorise`'s output for H. Return `xᵀH⁻¹x`."""
    size, total = len(x), 0.0
    for j in range(size):
        rest = x[j]
        for k in range(j):
            rest -= factor[at(j), at(k)] * x[at(k)]
        x[j] = rest * factor[at(j), at(j)]
        total += x[j] * x[j]
    for j in range(size - 1, -1, -1):
        found = x[at(j)] = x[at(j)] * factor[at(j), at(j)]
        for k in range(j):
            x[at(k)] -= factor[at(j), at(k)] * found
    return total


# A whole small fit
# -----------------
# Run a whole Huber fit in one call, for rows that fit in the cache.
#
# Each step is Newton's, in the coefficients `theta` and the threshold `delta` together. With the
# inliers held fixed, the residuals after a step are linear in the threshold, and a secant step
# finds the threshold that equals `options.ratio` times their median absolute value. A line search
# guards the step. `reference.py` has the same method in NumPy, and explains its constants.
#
# `s` holds the rows' weights, `r` their residuals (fitted value minus target), and `q` the change
# of the residuals along a step. The intercept is last in `theta`.

DELTA, MEDIAN, GAP, STATUS = range(4)  # These are the places in `Work.result`.
# A fit is LOST if its threshold collapses, and PROVED if it is shown to be within the tolerance.
# Otherwise it is ROUGH, which is still a good start for another solver.
LOST, ROUGH, PROVED = 0.0, 1.0, 2.0


class Packed(NamedTuple):
    """One fit's rows. `tile[j, i]` is centred column `j` of row `i`, and the weights sum to 1."""

    tile: Array
    y: Array
    s: Array


class Work(NamedTuple):
    """The scratch arrays of a fit. Some of them also hold its results at the end."""

    per_row: Array  # 4 vectors with a value for each row; the first holds the residuals
    vectors: Array  # 3 such vectors, to be multiplied with the tile
    kept: Array  # 2 such vectors, for `weighted_quantile`
    gram: Array  # the Gram matrix of the inliers
    factor: Array  # the Cholesky factor of `gram` with the penalty added
    products: Array  # the columns' products with `vectors`; the first is the loss's gradient
    moves: Array  # 3 vectors as long as theta
    result: Array


@routine
def clear(matrix: Array) -> None:
    for i in range(matrix.shape[0]):
        for j in range(matrix.shape[1]):
            matrix[i, j] = 0.0


@routine
def median_size(r: Array, q: Array, t: float, s: Array, guess: float, work: Work) -> float:
    """Find the weighted median of `|r + t · q|`."""
    absolute = work.per_row[3]
    for i in range(len(s)):
        absolute[i] = abs(r[i] + t * q[i])
    return weighted_quantile(absolute[: len(s)], s, 0.5, guess, work.kept)


@routine
def prepare(data: Packed, theta: Array, r: Array, spare_pivots: Array) -> None:
    """Compute the residuals, and the Cholesky pivots that will stand in for weak ones."""
    tile, y, s = data
    multiply_tile(tile, theta, len(s), r)
    for i in range(len(s)):
        r[i] -= y[i]
    for j in range(len(theta)):
        total = 0.0
        for i in range(len(s)):
            total += s[i] * tile[j, i] * tile[j, i]
        spare_pivots[j] = SPARE_CURVATURE * total


@routine
def _step_length(loss: Huber, s: Array, r: Array, q: Array, slope: float, second: float) -> float:
    """Find a length `t` at which the objective's slope along the step has mostly gone.

    The penalty adds `slope + t · second` to the loss's slope. The length grows until the slope
    turns positive, and from then on `low` and `high` bracket the slope's zero.
    """
    low = high = t = at_zero = at_low = at_high = 0.0
    for trial in range(TRIALS):
        at_t = slope + t * second
        for i in range(len(s)):
            at_t += s[i] * derivative(loss, r[i] + t * q[i]) * q[i]
        if trial == 0:
            at_zero = at_t
        if at_zero >= 0.0 or abs(at_t) <= -SLOPE_LEFT * at_zero:
            return t
        if at_t < 0.0:
            low, at_low = t, at_t
        else:
            high, at_high = t, at_t
        share = min(max(at_low / (at_low - at_high), 0.1), 0.9)  # safeguarded false position
        t = low + share * (high - low) if high else max(3.0 * t, 1.0)
    return low


@summing_kernel
def fit_huber(data: Packed, options: SmallOptions, work: Work, theta: Array) -> int:
    """Improve `theta`, and return the number of steps. The residuals end in `work.per_row[0]`."""
    tile, s, size, n = data.tile, data.s, len(theta), len(data.s)
    r, q, r_per_delta, h = work.per_row[0], work.per_row[1], work.per_row[2], work.per_row[3]
    move, move_per_delta, spare_pivots = work.moves[0], work.moves[1], work.moves[2]
    vectors, result = work.vectors, work.result
    prepare(data, theta, r, spare_pivots)
    # Without a first threshold (`options.delta` is 0), the starting residuals give one.
    delta = first_delta = options.delta or options.ratio * median_size(r, r, 0.0, s, 0.0, work)
    result[STATUS] = LOST
    for step in range(options.max_steps + 1):
        if not delta > COLLAPSE * first_delta:
            result[STATUS] = LOST
            return step

        # Sum the inliers' Gram matrix, and the columns' products with ψ and with the outliers' ψ.
        loss = Huber(-delta, delta)
        squares = 0.0
        for i in range(n):
            h[i] = s[i] * curvature(loss, r[i])
        clear(work.gram)
        add_tile_gram(tile, h, n, vectors, work.gram)
        for i in range(n):
            psi = derivative(loss, r[i])
            vectors[0, i], vectors[1, i] = s[i] * psi, (s[i] - h[i]) * psi
            squares += s[i] * psi * psi
        clear(work.products)
        add_products(tile, size, vectors, 0, n, work.products, 0)

        # Solve for Newton's move. The factor `j < size - 1` spares the intercept the penalty.
        weak_pivots = factorise(work.gram, options.ridge, spare_pivots, work.factor)
        for j in range(size):
            move[j] = -work.products[j, 0] - options.ridge * theta[j] * (j < size - 1)
            move_per_delta[j] = -work.products[j, 1] / delta
        gap = 0.5 * solve(work.factor, move)  # the predicted decrease of the objective
        multiply_tile(tile, move, n, q)

        # Test for convergence. The gap is a proof if no pivot is weak and the move turns no inlier
        # into an outlier.
        leaving = 0
        for i in range(n):
            leaving += (h[i] > 0.0) & (abs(r[i] + q[i]) > delta)
        guess = delta / options.ratio if options.ratio else delta  # of the median |r|
        result[DELTA], result[GAP], result[STATUS] = delta, gap, ROUGH
        if gap <= 0.25 * options.tol * squares:
            result[MEDIAN] = median_size(r, q, 0.0, s, guess, work)
            settled = (
                not options.ratio
                or abs(delta - options.ratio * result[MEDIAN]) <= options.threshold_rtol * delta
            )
            if settled and (weak_pivots or not leaving):
                result[STATUS] = ROUGH if weak_pivots else PROVED
                return step
        if step == options.max_steps:
            break

        # Take a secant step in the threshold. A shortfall is how far a threshold lies below the
        # one that its residuals ask for. Meanwhile `q` holds the residuals after Newton's move.
        for i in range(n):
            q[i] += r[i]
        change = 0.0
        if options.ratio:
            solve(work.factor, move_per_delta)
            multiply_tile(tile, move_per_delta, n, r_per_delta)
            shortfall = options.ratio * median_size(q, q, 0.0, s, guess, work) - delta
            guess += shortfall / options.ratio
            next_shortfall = (
                options.ratio * median_size(q, r_per_delta, shortfall, s, guess, work)
                - delta
                - shortfall
            )
            drop = shortfall - next_shortfall
            change = shortfall * shortfall / drop if shortfall * drop > 0.0 else shortfall
            change = (
                min(
                    max(delta + change, (delta + shortfall) / SECANT_REACH),
                    (delta + shortfall) * SECANT_REACH,
                )
                - delta
            )
            # Late in a fit, two changes of every three are halved, which ends cycles.
            change *= 1.0 if step < UNDAMPED_STEPS or step % 3 == 2 else 0.5

        # Adjust the move to the new threshold, and search along it.
        slope = second = 0.0
        for j in range(size):
            move[j] += change * move_per_delta[j]
            slope += options.ridge * theta[j] * move[j] * (j < size - 1)
            second += options.ridge * move[j] * move[j] * (j < size - 1)
        multiply_tile(tile, move, n, q)
        delta += change
        t = _step_length(Huber(-delta, delta), s, r, q, slope, second)
        for j in range(size):
            theta[j] += t * move[j]
        for i in range(n):
            r[i] += t * q[i]
    return options.max_steps


def new_work(padded_rows: int, size: int) -> Work:
    """Allocate the scratch arrays for a fit of `size` parameters."""
    rows = np.zeros((9, padded_rows))
    gram, factor = np.zeros((2, size + SPARE, size + SPARE))
    products = np.zeros((size + SPARE, PANEL_COLUMNS))
    moves = np.zeros((3, size))
    return Work(rows[:4], rows[4:7], rows[7:], gram, factor, products, moves, np.zeros(4))


def fit_small(columns: Array, y: Array, s: Array, options: SmallOptions, theta: Array) -> SmallFit:
    """Improve a copy of `theta`. `columns` is the centred design, transposed; `s` sums to 1."""
    size, n = columns.shape
    block = np.zeros((size + SPARE + 2, padded(n)))
    work = new_work(padded(n), size)
    theta = theta.copy()
    block[:size, :n], block[-2, :n], block[-1, :n] = columns, y, s
    steps = fit_huber(Packed(block[:-2], block[-2], block[-1]), options, work, theta)
    delta, _, gap, status = work.result.tolist()
    gap = np.inf if status == LOST else gap
    gradient = work.products[:size, 0]
    gram = work.gram[:size, :size]
    return SmallFit(theta, delta, steps, gap, status == PROVED, work.per_row[0, :n], gradient, gram)
