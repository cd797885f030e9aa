"""Fit a quantile. On tall data, only the rows near it are solved (Portnoy and Koenker, 1997).

The solvers minimise a smoothed loss, which is quadratic within a threshold `delta` of 0. The rule
`Smoothing` shrinks that until it no longer matters, so a residual within it counts as 0. `tol` is
relative to the median nonzero absolute residual.

A fit to a sample shows which rows lie surely above or below. Each of those two sets becomes one
row, at its mean. By Jensen's inequality that can only lower the objective, and it changes nothing
while every row stays on its side. So the smaller problem's duality gap holds for the whole.
"""

from functools import partial

import numpy as np

from .._data.blocks import Block, RowState, join
from .._data.design import Design
from .._data.layouts import dense_design
from .._data.problem import Problem, median
from .._kernels.arrays import Array, dot, frozen, weighted_median, weighted_quantiles
from .._kernels.loss import Loss, Pinball
from .._kernels.operands import Line
from .._linalg.direct import SUM_ROUNDING, Accuracy, DirectSystem
from .._linalg.hessian import Curvatures, DiagonalHessian, FullHessian, WeightedRows, row_products
from .._linalg.penalty import NO_PENALTY
from .._linalg.subproblem import Subproblem
from .._solvers.loop import Fit, History, Report
from .._solvers.state import evaluate, residuals_above
from .._solvers.task import Guess, Task
from .._solvers.threshold import ExactQuantile, Smoothing
from .fit import fit
from .levels import references
from .solve import needs_no_smoothing, solve, uses_gram

# The band
# --------
# The band holds the rows whose residuals may yet change sign. A residual is judged against the
# standard error of the sample's fitted value at that row. A row's side is 0 within the band, and
# otherwise the sign of its residual.

# The bandwidth of the kernel that estimates the residuals' density at 0, as a share of the median
# absolute residual. It leaves about a sixth of the rows within one bandwidth of the fit.
_KERNEL_WIDTH = 0.3
# This share of each column's variance is added to the Hessian's diagonal. A row that varies in a
# direction in which the sample doesn't then gets a huge standard error, and falls in the band.
_RIDGE = 1e-6
# A fitted value with a leverage of 1 / k rests on about k rows of the sample. It is trusted only if
# this many of those are expected beyond the quantile. With fewer, rows outside the band still
# change sides now and then, and the fit has to be repeated.
_LEAST_TAIL_ROWS = 3


def _hessian(problem: Problem, X: Design, weights: Array) -> FullHessian:
    """Compute the Hessian of weighted least squares on a few of the problem's rows."""
    X, s = X.on(problem.blocks.compiled), weights / weights.sum()
    gram = X.weighted_gram(problem.centre, s)
    return FullHessian.of(gram, problem.centre, partial(row_products, X, s))


def _whitening(problem: Problem, X: Design, weights: Array) -> Array:
    """Whiten a sample's Hessian, with a ridge for what it hasn't seen."""
    hessian = _hessian(problem, X, weights)
    own = hessian.of_model(problem.fit_intercept)
    unseen = _RIDGE * np.where(own.varies, own.diagonal, np.maximum(own.mean**2, 1))
    return Subproblem(problem, hessian + DiagonalHessian(0.0, hessian.mean, unseen)).whitening()


def _errors(block: Block, basis: Array) -> tuple[None, Array]:
    """Find numbers that are proportional to the standard errors of the fitted values."""
    return None, np.sqrt(block.X.projected_norms(basis))


def _gradient(block: Block, errors: Array, most_error: float, theta: Array, loss: Loss) -> Array:
    """Sum the gradient over the rows whose error is at most `most_error`."""
    weights = block.weights * (errors <= most_error)
    return block.X.rmatvec(weights * loss.derivative(block.residuals(theta)))


def _sides(
    block: Block, errors: Array, theta: Array, low: float, high: float, tie: float
) -> tuple[None, Array]:
    """A row is in the band if its residual over its error is between `low` and `high`."""
    r = block.residuals(theta)
    return None, (r > high * errors + tie).astype(np.int8) - (r < low * errors - tie)


def _low_leverage_rows(problem: Problem, sample: Block, quantile: float) -> Block:
    """Return the sample's rows of low leverage. Weights are divided by the whole sample's total.

    The fit bends to the other rows, such as those of a rare level, so their residuals understate
    its error. Once they are left out, all rows like them count as unseen, and fall in the band.
    """
    X, weights = sample.X, sample.weights_or_ones / sample.weights_or_ones.sum()
    leverages = weights * X.projected_norms(_whitening(problem, X, weights))
    kept = leverages < min(quantile, 1 - quantile) / _LEAST_TAIL_ROWS
    return sample._replace(weights=weights).take(np.flatnonzero(kept))


def _assign_sides(
    problem: Problem, sample: Block, sample_fit: Fit, quantile: float, share: float
) -> tuple[Array, RowState]:
    """Return a fit, and each row's side of a band about it: 1 or −1 beyond it, and 0 within it.

    The band holds about that `share` of the rows on each side. The fit is the sample's. Without a
    penalty, it is first improved by a Newton step on all rows.

    If the noise grows with a column, leverage understates the error of the fitted values where that
    column is large. So the step and the band both use the Hessian H of the exact quantile loss,
    which weights each row by the residuals' density at 0.
    """
    theta, delta = sample_fit.theta, sample_fit.delta
    sample = _low_leverage_rows(problem, sample, quantile)
    X, y, weights, _ = sample
    r = X.matvec(theta[:-1], theta[-1]) - y

    # Residuals within the threshold are ties, which would drive the bandwidth to 0.
    width = _KERNEL_WIDTH * weighted_median(np.abs(r), weights * (np.abs(r) > delta)) or delta
    densities = weights * width / (np.pi * (width**2 + r * r))  # Cauchy's kernel
    root = _whitening(problem, X, densities) / densities.sum() ** 0.5

    # With G the ordinary Gram matrix, the fit's covariance is proportional to `H⁻¹ G H⁻¹`. Here
    # `root` is a square root of H⁻¹, and `gram_root` one of G⁻¹. If `root @ M = gram_root`, then
    # `root @ M⁻ᵀ` is a square root of that covariance.
    gram_root = _whitening(problem, X, weights)
    change_of_basis = np.linalg.lstsq(root, gram_root)[0]
    basis = root @ np.linalg.pinv(change_of_basis).T
    sample_errors = np.sqrt(np.maximum(X.projected_norms(basis), np.finfo(float).tiny))
    _, errors = problem.scan_map(_errors, basis)

    if not sample_fit.task.penalty.shrinks:
        # H knows nothing of rows that are unlike the sample's, and they would throw the step far.
        arguments = sample_errors.max(), theta, sample_fit.objective.loss
        gradient = problem.scan(_gradient, errors, *arguments) / delta
        theta = theta - root @ (gradient @ root)
        r = X.matvec(theta[:-1], theta[-1]) - y

    distances = np.sort(r / sample_errors)
    first_nonnegative = int(distances.searchsorted(0.0))
    rows_each_side = int(share * X.n) + problem.d
    low = distances[max(first_nonnegative - rows_each_side, 0)]
    high = distances[min(first_nonnegative + rows_each_side, X.n - 1)]
    _, sides = problem.scan_map(_sides, errors, theta, min(low, 0.0), max(high, 0.0), delta)
    return theta, sides


# The reduced problem
# -------------------

# The median nonzero residual is only the unit of `tol`, so this relative accuracy is enough.
_MEDIAN_RTOL = 0.02
_MEDIAN_WINDOW = 2.0  # The search for that median starts within this factor of its guess.


def _near_rows_and_sums(block: Block, sides: Array) -> tuple[list[Block], Array]:
    """Return the near rows, and a row of weighted sums for each side: of X's columns, 1 and y."""
    near = np.flatnonzero((sides == 0) & (block.weights > 0))
    shares = [block.weights * (sides == side) for side in (-1, 1)]
    sums = np.array([np.append(block.X.rmatvec(s), np.einsum("i,i", s, block.y)) for s in shares])
    return [block.take(near)] if len(near) else [], sums


def _restore_collinearity(problem: Problem, near: Block, means: Array) -> Array:
    """Make the mean rows obey the exact linear relations that hold among the near rows' columns.

    Rounding in the means breaks such a relation slightly. The fit would exploit that, and give
    collinear columns huge coefficients.
    """
    # Find the relations: the combinations of columns that are constant over the near rows.
    hessian = _hessian(problem, near.X, near.weights).of_model(problem.fit_intercept)
    varies, norms = hessian.varies, np.sqrt(hessian.diagonal + hessian.mean**2)
    null = DirectSystem(hessian, NO_PENALTY, varies).null
    null = np.hstack([null, np.eye(len(norms))[:, ~varies & (norms > 0)]])
    if not null.size:
        return means
    norms[norms == 0] = 1.0
    null = np.linalg.qr(null * norms[:, None])[0]

    # Measure how far each mean row departs from those constants, which any near row shows.
    near_row = near.X[0:1].toarray()
    departures = (means - near_row * problem.fit_intercept) / norms @ null

    # A large departure is real, as when no near row has some level. So the SVD separates the
    # departures by their magnitude, and only those at the level of rounding are removed.
    left, values, right = np.linalg.svd(departures, full_matrices=False)
    rounding = np.where(values <= SUM_ROUNDING, values, 0.0)
    return means - (left * rounding) @ right @ null.T * norms


def _reduced_rows(problem: Problem, sides: RowState) -> Block:
    """Build the smaller problem's rows: the near ones, and a weighted mean row for each side."""
    pieces, sums = problem.scan(_near_rows_and_sums, sides)
    near = join(pieces)
    del pieces  # The last join below can then reuse their memory.
    x_sums, weights, y_sums = sums[:, :-2], sums[:, -2], sums[:, -1]
    has_rows = weights > 0
    if not has_rows.any():
        return near
    weights = weights[has_rows]
    x_means = _restore_collinearity(problem, near, x_sums[has_rows] / weights[:, None])
    y_means = y_sums[has_rows] / weights
    return join([near, Block(dense_design(x_means), frozen(y_means), frozen(weights))])


def _uncrossed(block: Block, line: Line, sides: Array) -> tuple[int, Array]:
    """Count the rows whose residual's sign differs from their side, and mark them as near."""
    crossed = (line.r * sides < 0) & (block.weights > 0)
    return int(np.count_nonzero(crossed)), sides * ~crossed


# The fit
# -------

# The sample is fitted to this `tol`, which is well within its own sampling error.
_SAMPLE_TOL = 1e-3
_LEAST_ROWS = 10_000  # With fewer, the fit of a sample takes as long as that of all rows.
# A row within this many standard errors of the sample's fit may yet change sides.
_BAND_ERRORS = 3.0
_TAIL_ROWS = 10  # For each column, the sample needs this many rows beyond the quantile.
# Solving all rows is as quick if the sample and the band, or the rows that changed sides, make up
# more than this share of them.
_MOST_ROW_SHARE = 0.4
_ROUNDS = 6  # Rows that changed sides are added at most this often, and then all rows are solved.
# One fit of the smaller problem gets this many Newton steps, about twice what it normally needs.
# If it lacks rows that belong near the fit, it can be very hard, and more steps would be wasted.
_ROUND_STEPS = 40
# When rows are added, the threshold is raised by this factor, so that they can move the fit.
_THRESHOLD_RISE = 8.0
# From the sample's fit to the last, the median nonzero residual seldom falls below this share.
_MEDIAN_MARGIN = 0.8


def _squared_shares(block: Block) -> float:
    return dot(block.weights, block.weights)


def _sample_and_band(problem: Problem, quantile: float) -> tuple[int, float]:
    """Return a sample's size and the band's share of rows on each side, which cost about alike."""
    n, p = problem.count, problem.d + 1
    # Uneven weights make a sample as noisy as one with this many times fewer rows (Kish, 1965).
    design_effect = n * problem.sum(_squared_shares)
    # A sample of m rows needs a band with the share `error / √m` on each side. The band's rows then
    # match the sample's when `m = n · error / √m`.
    error = _BAND_ERRORS * (design_effect * p * quantile * (1 - quantile)) ** 0.5
    least_rows = design_effect * _TAIL_ROWS * p / min(quantile, 1 - quantile)
    rows = int(max((n * error) ** (2 / 3), least_rows))
    return rows, error / rows**0.5


def _solve_exactly(problem: Problem, task: Task, quantile: float, history: History) -> Fit:
    """Minimise the exact loss, from the constant fit."""
    theta = np.zeros(problem.d + 1)
    if problem.fit_intercept:
        y, weights = problem.local.y, problem.local.weights_or_ones
        theta[-1] = weighted_quantiles(y[weights > 0], weights[weights > 0], [quantile])[0]
    exact = task._replace(rule=ExactQuantile(quantile, task.tol))
    return solve(problem, exact, Guess(theta, near=False), history)


def _solve(problem: Problem, task: Task, history: History) -> Fit:
    assert isinstance(task.rule, Smoothing)
    quantile, tol, max_iter = task.rule.quantile, task.tol, task.max_iter
    if needs_no_smoothing(problem, task):
        return _solve_exactly(problem, task, quantile, history)
    sample_rows, band_share = _sample_and_band(problem, quantile)
    saves_time = sample_rows / problem.count + 2 * band_share <= _MOST_ROW_SHARE
    if not (problem.count >= _LEAST_ROWS and saves_time and uses_gram(problem, task)):
        return solve(problem, task, Guess(problem.constant_fit(), near=False), history)

    # A fit to a sample gives the band. The seed is made odd, because 0 would select a fixed
    # pattern of rows and not random ones.
    problem.blocks.check()
    sample = problem.blocks.sample(sample_rows, task.seed | 1)
    few, rough_tol = problem.on_rows(sample, problem.blocks.compiled), max(tol, _SAMPLE_TOL)
    rough = task._replace(rule=Smoothing(quantile, rough_tol), tol=rough_tol)
    found = solve(few, rough, Guess(few.constant_fit(), near=False))
    theta, sides = _assign_sides(problem, sample, found, quantile, band_share)
    guess = Guess(theta, found.delta, near=False)
    # `Smoothing` sets a state's unit to its threshold times its median nonzero residual.
    assumed_median = _MEDIAN_MARGIN * (found.unit / found.delta)

    # Solve the smaller problem, and add to it the rows that have crossed the fit, until none has.
    # Leaving the loop without a result means that all rows are solved after all.
    for _ in range(_ROUNDS):
        last_iteration = min(history.iterations + _ROUND_STEPS, max_iter)
        smaller = problem.on_rows(_reduced_rows(problem, sides), problem.blocks.compiled)
        rule = Smoothing(quantile, tol, assumed_median)
        found = solve(smaller, task._replace(rule=rule, max_iter=last_iteration), guess, history)
        point = evaluate(problem, found.theta, found.objective.loss)
        crossed, sides = problem.map(_uncrossed, point.lines, sides)

        # An unconverged fit may be anywhere, as when a mean row has come to lie on it. So it is
        # kept only if no row has crossed it and no iterations are left to find a better one.
        is_last_chance = not crossed and history.iterations >= max_iter
        if found.converged or is_last_chance:
            guess = Guess(found.theta, _THRESHOLD_RISE * found.delta, near=False)

        if crossed > _MOST_ROW_SHARE * problem.count:
            break
        if crossed:
            continue
        if not found.converged:  # No row was added, so another round would fail in the same way.
            break

        # The fit is optimal if its `tol` was measured in a unit no larger than the true one.
        window = assumed_median / _MEDIAN_WINDOW, assumed_median * _MEDIAN_WINDOW
        unit = median(point.sum, residuals_above, found.delta, window=window, rtol=_MEDIAN_RTOL)
        if unit >= assumed_median:
            return found
        if unit == 0:
            break
        assumed_median = _MEDIAN_MARGIN * unit
    return solve(problem, task, guess, history)


# Tied targets
# ------------
# Where targets tie, the smoothed fit ends within a few thresholds of their value. It is then moved
# to pass exactly through its inliers, and a coefficient that is within rounding of a round number
# takes that number. Neither change is made if the exact objective would rise.

# The smoothing may have moved a coefficient's effect by this many thresholds.
_SMOOTHING_ERROR = 30
# Round numbers lie at least this many errors apart, so few values are near one by chance.
_ERRORS_BETWEEN = 100
_TIED = 1e-3  # Below this share of the median residual, a threshold has been driven down by ties.
# An outlier keeps this weight, which holds still what no inlier determines.
_OUTLIER_WEIGHT = 1e-12
# That weight and rounding leave a fit within this many thresholds of its inliers.
_LEFT_ERROR = 1e-3
_SLACK = 1e-15  # A rise of this share of the median residual is rounding.


def _rounded(values: Array, errors: Array) -> Array:
    """Replace each value by a round decimal number, if one lies within its error."""
    places = -np.ceil(np.log10(_ERRORS_BETWEEN * errors))
    up, down = 10.0 ** np.maximum(places, 0), 10.0 ** np.maximum(-places, 0)
    near = np.rint(values * up / down) * down / up
    return np.where(np.abs(near - values) <= errors, near, values)


def _rise(block: Block, theta: Array, move: Array, quantile: float) -> float:
    """Sum the rise of the exact loss under `move`, without subtracting two large sums."""
    r, q = block.residuals(theta), block.X.matvec(move[:-1], move[-1])
    before, after = (r > 0) - quantile, (r + q > 0) - quantile
    return dot(block.weights, after * q + (after - before) * r)


def _inliers(block: Block, theta: Array, reach: float) -> tuple[Array, Curvatures]:
    r = block.residuals(theta)
    inliers = 1.0 * (np.abs(r) <= reach)
    return block.X.rmatvec(block.weights * inliers * r), Curvatures(inliers + _OUTLIER_WEIGHT)


def _through_inliers(problem: Problem, theta: Array, delta: float) -> Array:
    """Fit least squares to the rows that may lie on the exact fit, and move nothing else."""
    gradient, curvatures = problem.scan_map(_inliers, theta, _SMOOTHING_ERROR * delta)
    least_squares = Subproblem.least_squares(WeightedRows(problem, curvatures))
    return theta + least_squares.solve(theta, gradient, delta, Accuracy(delta**2)).move


def _snapped(problem: Problem, found: Fit, quantile: float) -> Array:
    """Return the fit's theta, or a rounder one that is as good on all of the problem's rows."""
    theta, delta, size = found.coefficients, found.delta, found.unit / found.delta
    is_smoothed = not isinstance(found.objective.loss, Pinball)
    if not is_smoothed:  # Where targets tie, the error of such a fit is about its gap.
        delta = found.task.tol * size
    if delta > _TIED * size:
        return theta
    squares, presence = problem.column_moments[:-1, 1], problem.level_weights
    sizes = np.sqrt(squares / np.where(presence > 0, presence, 1.0))  # of the stored values

    def rounded(theta: Array, error: float) -> Array:
        w = _rounded(theta[:-1], error / np.where(sizes > 0, sizes, 1.0))
        shift = dot(problem.centre, theta[:-1] - w) if problem.fit_intercept else 0.0
        return np.append(w, _rounded(theta[-1] + shift, np.array(error)))

    def is_no_worse(new: Array) -> bool:
        move = new - theta
        rise = problem.scan(_rise, theta, move, quantile) if move.any() else 0.0
        return rise + found.task.penalty.difference(theta[:-1], move[:-1]) <= _SLACK * size

    if is_smoothed and not found.task.penalty.shrinks:
        pinned = references(problem.shape.factors, presence, problem.fit_intercept)
        exact = _through_inliers(problem.with_pinned(pinned), theta, delta)
        exact = rounded(exact, _LEFT_ERROR * delta)
        if is_no_worse(exact):
            return exact
    near = rounded(theta, _SMOOTHING_ERROR * delta)
    return near if is_no_worse(near) else theta


def fit_quantile(problem: Problem, task: Task, report: Report = None) -> Fit:
    """Fit the quantile of the task's rule."""
    assert isinstance(task.rule, Smoothing)
    found = fit(problem, task, report, _solve)
    found.coefficients = _snapped(problem, found, task.rule.quantile)
    return found
