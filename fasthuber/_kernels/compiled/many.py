"""Fit many small Huber regressions, with their sandwich standard errors, in one call.

Each group of rows is centred, copied into a tile (`tile[j, i]` is column `j` of row `i`), and
fitted by Newton's method in the coefficients and the threshold together (`newton.py`). A fit whose
convergence isn't proved is left for the caller's general solver.

`s` holds a group's weights, scaled to sum to 1, and `r` its residuals. ψ is the loss's derivative.
"""

import numpy as np

from ..arrays import Array, square
from ..loss import Huber
from ..operands import Groups, Matrix, Results, Rows, SmallOptions
from ..small_sample import LEAST_FEEDBACK, LEAST_SEEN, UNSEEN, median_window, satterthwaite
from .jit import at, helper, routine, summing_kernel
from .median import weighted_quantile
from .newton import DELTA, MEDIAN, PROVED, STATUS, Packed, Work, fit_huber, new_work, solve
from .rows import curvature, derivative, entry, span
from .tiles import SPARE, Tile, load, multiply_tile, padded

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
            total += indirect[i] * tile[at(j), at(i)]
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
            inflation[i] += sensitivities[at(j), at(i)] * tile[at(j), at(i)]
    for j in range(d):  # Undo the centring in the intercept.
        for i in range(n):
            sensitivities[d, at(i)] -= centre[j] * sensitivities[at(j), at(i)]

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
            sensitivity, inlier = sensitivities[at(j), at(i)], curvature(loss, r[i])
            per_threshold += s[i] * sensitivity * derivative(loss, r[i]) * (1.0 - inlier)
            whole += s[i] * (of_survey * s[i] + of_count) * inlier * square(sensitivity)
        if not whole > 0:
            continue
        per_threshold /= max(feedback, LEAST_FEEDBACK)
        per_whole = 1.0 / whole
        for i in range(n):
            sensitivity, unit = sensitivities[at(j), at(i)], of_survey * s[i] + of_count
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
