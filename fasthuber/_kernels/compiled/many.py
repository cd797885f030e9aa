"""Many small Huber fits, with their sandwich errors, in one call."""

import numpy as np

from ..arrays import Array
from ..layouts import Matrix, Rows
from ..loss import Huber
from ..operands import Groups, Results, SmallOptions
from ..row_variance import row_variance, typical_variance
from .cholesky import solve
from .jit import at, helper, routine, summing_kernel
from .loss import curvature, derivative
from .panels import SPARE, multiply_tile
from .rows import entry, span
from .select import weighted_median
from .small import DELTA, MEDIAN, PROVED, STATUS, Packed, Work, fit_huber, new_work
from .tiles import Tile, load, padded

helper(row_variance)
helper(typical_variance)

_DIGITS = 1e-9  # a threshold below this share of the fit's terms is left to the general solver


@routine
def _errors(data: Packed, centre: Array, size: float, work: Work, lines: Array, out: Array) -> None:
    """As `_inference/covariance.py` finds them. `size` is the weights' sum."""
    tile, s, d, n = data.tile, data.s, len(centre), len(data.s)
    r, shares, response = work.lines[0], work.lines[1], work.moves[0]
    loss, p = Huber(-work.result[DELTA], work.result[DELTA]), d + tile[d, 0]
    squares = inliers = shifted = 0.0
    for i in range(n):
        squares += s[i] * derivative(loss, r[i]) ** 2
        inliers += s[i] * curvature(loss, r[i])
        shares[i] = 0.0
    for j in range(d + 1):
        for k in range(d):
            response[k] = -centre[k] if j == d else 1.0 * (j == k)
        response[d] = j == d
        variance = solve(work.factor, response) * size
        multiply_tile(tile, response, n, lines[j])
        for i in range(n if variance > 0 else 0):
            shares[i] = max(shares[i], lines[at(j), at(i)] ** 2 * (1.0 / variance))
        if j < d and variance == 0:  # a constant column, which hides the intercept unless it is 0
            p, shifted = p - 1, shifted + abs(centre[j])
    typical, inflation = typical_variance(squares, inliers), size / (size - p)
    for i in range(n):
        shares[i] = s[i] * row_variance(derivative(loss, r[i]) ** 2 * inflation, typical, shares[i])
    for j in range(d + 1):
        total = 0.0
        for i in range(n):
            total += shares[i] * lines[at(j), at(i)] ** 2
        if total > 0 and size > p and not (j == d and shifted):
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
        y, s, size = lines[d + 1][: padded(count)], lines[d + 2][: padded(count)], 0.0
        for p in range(len(s)):
            i = groups.rows[first + min(p, count - 1)]
            y[p], s[p] = groups.y[groups.targets[k], i], groups.weights[i] * (p < count)
            size += s[p]
        for p in range(len(s)):
            s[p] *= 1.0 / size
        level = weighted_median(y, s, y[0], work.kept) * intercept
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
                _errors(data, centre, size, work, lines, out.errors[k])


def fit_groups(
    X: Matrix, groups: Groups, options: SmallOptions, intercept: bool, out: Results
) -> None:
    """Fill in a row of `out` for each fit that can be proved."""
    size, width = X.d + 1, padded(int((groups.stops - groups.starts).max()))
    values, work = np.zeros((size + SPARE, width)), new_work(width, size)
    values[X.d] = intercept
    tile = Tile(np.zeros(X.d), values, work.vectors, np.empty((0, 0)))
    _fit_groups(X.rows, groups, options, tile, np.zeros((size + 2, width)), work, out)
