"""Many small Huber fits, with their sandwich errors, in one call."""

import numpy as np

from ..arrays import Array
from ..layouts import Matrix, Rows
from ..loss import Huber
from ..operands import Groups, Results, SmallOptions
from ..row_variance import LEAST_FEEDBACK, median_window, missing_variance, typical_variance
from .cholesky import solve
from .jit import at, helper, routine, summing_kernel
from .loss import curvature, derivative
from .panels import SPARE, multiply_tile
from .rows import entry, span
from .select import weighted_quantile
from .small import DELTA, MEDIAN, PROVED, STATUS, Packed, Work, fit_huber, new_work
from .tiles import Tile, load, padded

helper(median_window)
helper(missing_variance)
helper(typical_variance)

# A fit whose threshold is below this share of its terms is near rounding, and goes to the general
# solver.
_DIGITS = 1e-9


@routine
def _threshold_terms(data: Packed, size: float, work: Work, scores: Array, pulls: Array) -> None:
    """Each row's influence on the logarithm of the threshold: directly, in `scores`, and through
    the coefficients for each unit of its ψ, in `pulls`.
    """
    tile, s, n = data.tile, data.s, len(data.s)
    r, slope, middle = work.lines[0], work.moves[0], work.result[MEDIAN]
    sizes, window, inside = scores[:n], median_window(size), 0.0
    for i in range(n):
        sizes[i] = abs(r[i])
    low = weighted_quantile(sizes, s, 0.5 - window, middle, work.kept)
    high = weighted_quantile(sizes, s, 0.5 + window, middle, work.kept)
    middle = weighted_quantile(sizes, s, 0.5, middle, work.kept)
    for i in range(n):
        near = s[i] * ((low <= sizes[i]) & (sizes[i] <= high))
        inside, pulls[i] = inside + near, near if r[i] > 0.0 else -near
    for j in range(len(slope)):
        total = 0.0
        for i in range(n):
            total += pulls[i] * tile[at(j), at(i)]
        slope[j] = total / (inside * middle)
    solve(work.factor, slope)
    multiply_tile(tile, slope, n, pulls)
    half_step = (high - low) / (2 * inside * middle)
    for i in range(n):
        scores[i] = half_step * (1.0 * (sizes[i] > middle) - 1.0 * (sizes[i] < middle))


@routine
def _errors(
    data: Packed, centre: Array, size: float, estimated: bool, work: Work, lines: Array, out: Array
) -> None:
    """As `_inference/covariance.py` finds them. `size` is the weights' sum, and `estimated` says
    whether the threshold is.
    """
    tile, s, d, n = data.tile, data.s, len(centre), len(data.s)
    r, added, scores, pulls = work.lines[0], work.lines[1], work.lines[2], work.lines[3]
    loss, p = Huber(-work.result[DELTA], work.result[DELTA]), d + tile[d, 0]
    squares = inliers = 0.0
    for i in range(n):
        squares += s[i] * derivative(loss, r[i]) ** 2
        inliers += s[i] * curvature(loss, r[i])
        added[i] = scores[i] = pulls[i] = 0.0
    if estimated:
        _threshold_terms(data, size, work, scores, pulls)
    response = work.moves[0]
    for j in range(d + 1):
        for k in range(d):
            response[k] = -centre[k] if j == d else 1.0 * (j == k)
        response[d] = j == d
        variance = solve(work.factor, response) * size
        multiply_tile(tile, response, n, lines[j])
        for i in range(n if variance > 0 else 0):  # For now, `added` is a row's largest share.
            added[i] = max(added[i], lines[at(j), at(i)] ** 2 * (1.0 / variance))
        if j < d and variance == 0:  # A constant column is left out.
            p = p - 1
    typical = typical_variance(squares, inliers)
    inflation = size / (size - p)
    feedback = 1.0
    for i in range(n):
        psi = derivative(loss, r[i])
        added[i] = missing_variance(psi * psi * inflation, typical, added[i])
        feedback += s[i] * pulls[i] * psi * (1.0 - curvature(loss, r[i]))
    for j in range(d + 1):
        per_threshold = total = 0.0
        for i in range(n):
            per_threshold += (
                s[i] * lines[at(j), at(i)] * derivative(loss, r[i]) * (1.0 - curvature(loss, r[i]))
            )
        per_threshold /= max(feedback, LEAST_FEEDBACK)
        for i in range(n):
            per_score = lines[at(j), at(i)] - per_threshold * pulls[i]
            influence = per_score * derivative(loss, r[i]) + per_threshold * scores[i]
            total += s[i] * (inflation * influence**2 + added[i] * per_score**2)
        if total > 0 and size > p:
            out[j] = (total / size) ** 0.5


@summing_kernel
def _fit_groups(
    X: Rows,
    groups: Groups,
    options: SmallOptions,
    tile: Tile,
    lines: Array,
    work: Work,
    out: Results,
) -> None:
    """`lines` has a row for each parameter and two more, as long as the tile's."""
    centre, d = tile.centre, len(tile.centre)
    intercept = tile.values[d, 0]
    for k in range(len(groups.starts)):
        first, count = groups.starts[k], groups.stops[k] - groups.starts[k]
        y = lines[d + 1][: padded(count)]
        s = lines[d + 2][: padded(count)]
        size = 0.0
        for p in range(len(s)):
            i = groups.rows[first + min(p, count - 1)]
            y[p], s[p] = groups.y[groups.targets[k], i], groups.weights[i] * (p < count)
            size += s[p]
        for p in range(len(s)):
            s[p] *= 1.0 / size
        level = weighted_quantile(y, s, 0.5, y[0], work.kept) * intercept
        for p in range(len(s)):
            y[p] -= level
        start, theta = span(X, groups.rows[first + count // 2])[0], out.thetas[k]
        for j in range(d):
            centre[j], theta[j] = entry(X, start, j)[1] * intercept, 0.0
        theta[d] = 0.0
        load(X, groups.rows, first, count, tile)
        data = Packed(tile.values, y, s)
        fit_huber(data, options, work, theta)
        theta[d] += level
        terms = abs(theta[d])
        for j in range(d):
            theta[d] -= centre[j] * theta[j]
            terms += abs(centre[j] * theta[j])
        if work.result[STATUS] == PROVED and work.result[MEDIAN] > _DIGITS * terms:
            out.medians[k] = work.result[MEDIAN]
            if options.ridge == 0:
                _errors(data, centre, size, options.ratio > 0, work, lines, out.errors[k])


def fit_groups(
    X: Matrix, groups: Groups, options: SmallOptions, intercept: bool, out: Results
) -> None:
    """Fill in a row of `out` for each fit that can be proved."""
    size, width = X.d + 1, padded(int((groups.stops - groups.starts).max()))
    values, work = np.zeros((size + SPARE, width)), new_work(width, size)
    values[X.d] = intercept
    tile = Tile(np.zeros(X.d), values, work.vectors, np.empty((0, 0)))
    _fit_groups(X.rows, groups, options, tile, np.zeros((size + 2, width)), work, out)
