"""Fit small Huber regressions in one call: a single one, or many with their standard errors.

`_kernels/small.py` has the same fit in NumPy, and explains the method and its constants. The rows
are centred and copied into a tile. `q` is the change of the residuals along a step.
"""

from typing import NamedTuple

import numpy as np

from ..arrays import Array, square
from ..loss import Huber
from ..operands import Matrix, Rows
from ..small import (
    COLLAPSE,
    LEAST_FEEDBACK,
    LEAST_SEEN,
    SECANT_REACH,
    SLOPE_LEFT,
    SPARE_CURVATURE,
    TRIALS,
    UNDAMPED_STEPS,
    UNSEEN,
    WEAK_PIVOT,
    Groups,
    Results,
    SmallFit,
    SmallOptions,
    median_window,
    satterthwaite,
)
from .intrinsics import PANEL_COLUMNS
from .jit import helper, routine, summing_kernel, uint
from .median import weighted_quantile
from .rows import curvature, derivative, entry, span
from .tiles import SPARE, Tile, add_products, add_tile_gram, load, multiply_tile, padded

# One fit
# -------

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
            rest = gram[uint(i), uint(j)]
            for k in range(i):
                rest -= out[uint(i), uint(k)] * out[uint(j), uint(k)]
            if i < j:
                out[uint(j), uint(i)] = rest * out[uint(i), uint(i)]
                continue
            rest += ridge * (j < size - 1)  # The test is 0 for the intercept.
            if not rest > WEAK_PIVOT * gram[uint(j), uint(j)]:
                weak += spare_pivots[j] > 0.0
                rest = spare_pivots[j]
            out[uint(j), uint(j)] = rest**-0.5 if rest > 0.0 else 0.0
    return weak


@routine
def solve(factor: Array, x: Array) -> float:
    """Replace `x` by `H⁻¹x`, where `factor` is `factorise`'s output for H. Return `xᵀH⁻¹x`."""
    size, total = len(x), 0.0
    for j in range(size):
        rest = x[j]
        for k in range(j):
            rest -= factor[uint(j), uint(k)] * x[uint(k)]
        x[j] = rest * factor[uint(j), uint(j)]
        total += x[j] * x[j]
    for j in range(size - 1, -1, -1):
        found = x[uint(j)] = x[uint(j)] * factor[uint(j), uint(j)]
        for k in range(j):
            x[uint(k)] -= factor[uint(j), uint(k)] * found
    return total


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


# Many fits
# ---------
# A fit whose convergence isn't proved is left for the caller's general solver.

helper(median_window)
helper(satterthwaite)

# A fit goes to the general solver if its median absolute residual is below this share of the terms
# that add up to its intercept. Such residuals are too near their rounding error.
_LEAST_RELATIVE_MEDIAN = 1e-9


@routine
def _threshold_terms(data: Packed, size: float, work: Work, direct: Array, indirect: Array) -> None:
    """Compute each row's influence on the logarithm of the estimated threshold.

    The threshold is a multiple of the median `|r|`. Row `i` moves its logarithm by `direct[i]`,
    through the side on which it lies, and by `-indirect[i] · ψᵢ`, through the coefficients. Both
    depend on the density of `|r|` at the median, which is estimated from the rows in a window
    around it.
    """
    tile, s, n = data.tile, data.s, len(data.s)
    r = work.per_row[0]
    slope = work.moves[0]
    median = work.result[MEDIAN]
    absolute = direct[:n]  # Each value is read for the last time just before it is overwritten.
    window = median_window(size)
    window_weight = 0.0
    for i in range(n):
        absolute[i] = abs(r[i])
    low = weighted_quantile(absolute, s, 0.5 - window, median, work.kept)
    high = weighted_quantile(absolute, s, 0.5 + window, median, work.kept)
    median = weighted_quantile(absolute, s, 0.5, median, work.kept)
    # The slope of the log median in the coefficients is the mean signed row in the window, over the
    # median. For now, `indirect` holds the signed weights of those rows, and 0 for the others.
    for i in range(n):
        near = s[i] * ((low <= absolute[i]) & (absolute[i] <= high))
        window_weight += near
        indirect[i] = near if r[i] > 0.0 else -near
    for j in range(len(slope)):
        total = 0.0
        for i in range(n):
            total += indirect[i] * tile[uint(j), uint(i)]
        slope[j] = total / (window_weight * median)
    solve(work.factor, slope)
    multiply_tile(tile, slope, n, indirect)
    half_step = (high - low) / (2 * window_weight * median)
    for i in range(n):  # The difference of the two tests is a sign, without a branch.
        direct[i] = half_step * (1.0 * (absolute[i] > median) - 1.0 * (absolute[i] < median))


@routine
def _errors(
    data: Packed,
    centre: Array,
    size: float,
    is_survey: bool,
    threshold_is_estimated: bool,
    work: Work,
    sensitivities: Array,
    errors: Array,
    df: Array,
) -> None:
    """Write the sandwich standard errors and their degrees of freedom, with the intercept's last.

    This is the estimate of `_inference/covariance.py`. A parameter's squared error is

        Σ sᵢ · unitᵢ · influenceᵢ² / (1 − leverageᵢ), where
        influenceᵢ = (sensitivityᵢ − per_threshold · indirectᵢ) · ψᵢ + per_threshold · directᵢ

    Up to a common sign, `sensitivityᵢ` is how far the parameter moves for a unit of row `i`'s ψ at
    a fixed threshold, and `per_threshold` how far it moves for a unit of the log threshold.
    `direct` and `indirect` come from `_threshold_terms`. `unitᵢ` is the share of the weight that
    one observation has. An error that can't be estimated is left as it is.
    """
    tile, s, d, n = data.tile, data.s, len(centre), len(data.s)
    r, inflation = work.per_row[0], work.per_row[1]
    direct, indirect = work.per_row[2], work.per_row[3]
    loss = Huber(-work.result[DELTA], work.result[DELTA])
    for i in range(n):
        inflation[i] = direct[i] = indirect[i] = 0.0
    if threshold_is_estimated:
        _threshold_terms(data, size, work, direct, indirect)

    # The sensitivities to a centred row `a` are `H⁻¹a`, where H is the inliers' Gram matrix. For
    # now, `inflation` sums `a · H⁻¹a`.
    column, parameters = work.moves[0], 0
    for j in range(d + 1):
        for k in range(d + 1):
            column[k] = j == k
        parameters += solve(work.factor, column) > 0  # A constant column is left out.
        multiply_tile(tile, column, n, sensitivities[j])
        for i in range(n):
            inflation[i] += sensitivities[uint(j), uint(i)] * tile[uint(j), uint(i)]
    for j in range(d):  # Undo the centring in the intercept.
        for i in range(n):
            sensitivities[d, uint(i)] -= centre[j] * sensitivities[uint(j), uint(i)]

    # The threshold moves the coefficients, which move it in turn; `feedback` accounts for that.
    feedback, of_survey, of_count = 1.0, 1.0 * is_survey, (1.0 - is_survey) / size
    for i in range(n):
        inlier = curvature(loss, r[i])
        free = 1.0 - (of_survey * s[i] + of_count) * inlier * inflation[i]
        inflation[i] = (free > UNSEEN) / max(free, UNSEEN)
        feedback += s[i] * indirect[i] * derivative(loss, r[i]) * (1.0 - inlier)

    for j in range(d + 1):
        per_threshold = whole = seen = first = second = fourth = total = 0.0
        for i in range(n):
            sensitivity, inlier = sensitivities[uint(j), uint(i)], curvature(loss, r[i])
            per_threshold += s[i] * sensitivity * derivative(loss, r[i]) * (1.0 - inlier)
            whole += s[i] * (of_survey * s[i] + of_count) * inlier * square(sensitivity)
        if not whole > 0:
            continue
        per_threshold /= max(feedback, LEAST_FEEDBACK)
        per_whole = 1.0 / whole
        for i in range(n):
            sensitivity, unit = sensitivities[uint(j), uint(i)], of_survey * s[i] + of_count
            per_score = sensitivity - per_threshold * indirect[i]
            influence = per_score * derivative(loss, r[i]) + per_threshold * direct[i]
            total += s[i] * unit * inflation[i] * square(influence)
            # A row's share in the variance is split among its observations.
            share = s[i] * unit * curvature(loss, r[i]) * square(sensitivity) * per_whole
            inflated = share * inflation[i]
            of_one = inflated * unit / max(s[i], 1e-300)
            seen += share * (inflation[i] > 0)
            first += inflated
            second += inflated * of_one
            fourth += inflated * of_one * of_one * of_one
        if total > 0 and seen >= LEAST_SEEN and size > parameters:
            errors[j] = (total / seen) ** 0.5
            df[j] = max(min(satterthwaite(first, second, fourth), size - parameters), 1.0)


@summing_kernel
def _fit_groups(
    X: Rows,
    groups: Groups,
    options: SmallOptions,
    is_survey: bool,
    tile: Tile,
    scratch: Array,
    work: Work,
    out: Results,
) -> None:
    """Fit each group in turn.

    `scratch` has a vector for each parameter's sensitivities, then one for y and one for `s`.
    """
    centre, d = tile.centre, len(tile.centre)
    intercept = tile.values[d, 0]  # 1 or 0; without an intercept, nothing may be centred
    for k in range(len(groups.starts)):
        first, count = groups.starts[k], groups.stops[k] - groups.starts[k]
        y = scratch[d + 1][: padded(count)]
        s = scratch[d + 2][: padded(count)]
        # Gather the targets and weights. The padding repeats the last row, with a weight of 0.
        weight_sum = 0.0
        for p in range(len(s)):
            i = groups.rows[first + min(p, count - 1)]
            y[p], s[p] = groups.y[groups.targets[k], i], groups.weights[i] * (p < count)
            weight_sum += s[p]
        for p in range(len(s)):
            s[p] *= 1.0 / weight_sum

        # Centre y on its median, and the columns on the group's middle row, which saves digits.
        level = weighted_quantile(y, s, 0.5, y[0], work.kept) * intercept
        for p in range(len(s)):
            y[p] -= level
        start = span(X, groups.rows[first + count // 2])[0]
        theta = out.thetas[k]
        for j in range(d):
            centre[j], theta[j] = entry(X, start, j)[1] * intercept, 0.0
        theta[d] = 0.0
        load(X, groups.rows, first, count, tile)
        data = Packed(tile.values, y, s)
        fit_huber(data, options, work, theta)

        # Undo the centring in the intercept.
        theta[d] += level
        magnitude = abs(theta[d])
        for j in range(d):
            theta[d] -= centre[j] * theta[j]
            magnitude += abs(centre[j] * theta[j])
        if (
            work.result[STATUS] == PROVED
            and work.result[MEDIAN] > _LEAST_RELATIVE_MEDIAN * magnitude
        ):
            out.medians[k] = work.result[MEDIAN]
            if options.ridge == 0:
                size = count if is_survey else weight_sum
                estimated = options.ratio > 0
                _errors(
                    data,
                    centre,
                    size,
                    is_survey,
                    estimated,
                    work,
                    scratch,
                    out.errors[k],
                    out.df[k],
                )


def fit_groups(
    X: Matrix, groups: Groups, options: SmallOptions, intercept: bool, is_survey: bool, out: Results
) -> None:
    """Fit each group. A fit counts as proved only if its entry of `out.medians` is written."""
    size = X.d + 1
    width = padded(int((groups.stops - groups.starts).max()))
    values = np.zeros((size + SPARE, width))
    work = new_work(width, size)
    values[X.d] = intercept
    tile = Tile(np.zeros(X.d), values, work.vectors, np.empty((0, 0)))
    _fit_groups(X.rows, groups, options, is_survey, tile, np.zeros((size + 2, width)), work, out)
