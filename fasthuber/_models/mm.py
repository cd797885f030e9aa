"""Compute an MM-estimate (Yohai, 1987) in two stages, both with the bisquare loss.

The first stage is the S-estimate: the fit whose residuals have the least M-scale. That is the scale
at which their mean loss is a given `share` of the greatest. A random search (`mm_search.py`) finds
its start. The second stage holds the scale fixed, and descends from that fit with a wider
threshold, which is more efficient.

`numeric` lists the columns that are neither dummies nor levels. A fit whose threshold is below
`least_threshold` is exact.
"""

from dataclasses import replace
from functools import reduce

import numpy as np

from .._data.blocks import Block, add, outside
from .._data.design import Design
from .._data.layouts import dense_design
from .._data.problem import Problem
from .._kernels.arrays import Array, frozen
from .._kernels.loss import Bisquare, ReweightedBisquare
from .._linalg.direct import Accuracy
from .._linalg.hessian import Curvatures, FullHessian, WeightedRows
from .._linalg.subproblem import NO_HINTS, Subproblem
from .._solvers.loop import Fit, History, Report
from .._solvers.state import evaluate
from .._solvers.task import Guess, Task
from .._solvers.threshold import (
    GAUSSIAN_MAD,
    TUNING,
    FixedBisquare,
    FixedThreshold,
    MedianRule,
    MScale,
)
from .fit import descend, fit, scale_off_ties
from .levels import count_parameters
from .mm_search import RandomSearch, are_different, sample_rows, search_sample, typical_sizes
from .solve import solve

# Dummies
# -------
# A dummy holds only 0 and 1, as does each level of a categorical column. Its values can't be
# outliers, so a convex loss is robust enough for it.

# The search's cost grows with the cube of the numeric columns. With this many, a random start is
# also very unlikely to be free of outliers.
MOST_NUMERIC = 200
# A threshold of this share of the scale makes a Huber fit nearly one of medians.
_NEAR_MEDIAN = 0.3
_GREATEST_LOSS = 1 / 6  # This is the greatest bisquare loss at a threshold of 1.
# A level is lost if its mean loss is above this share of the greatest: most of its rows are
# rejected.
_LOST = 0.75
# A level that gains less than this share of the greatest loss is still in the same local minimum.
_WORTHWHILE = 0.1


def _count_nonbinary(X: Design) -> Array:
    """Count each column's values that are neither 0 nor 1."""
    return reduce(add, (X[part].count(lambda x: (x != 0) & (x != 1), 0) for part in X.chunks(0)))


def _count_in_block(block: Block) -> Array:
    return _count_nonbinary(block.X)


def numeric_columns(problem: Problem) -> Array:
    """Find the columns that are neither dummies nor levels."""
    columns = np.flatnonzero(outside(problem.shape.factors, problem.d))
    # A sample can show that a column is numeric, but only all rows can show that it isn't.
    numeric = _count_nonbinary(problem.typical_rows)[columns] > 0
    if numeric.sum() <= MOST_NUMERIC and not numeric.all():
        numeric = problem.scan(_count_in_block)[columns] > 0
    if numeric.sum() > MOST_NUMERIC:
        raise ValueError(
            f"FastMMRegressor takes at most {MOST_NUMERIC} numeric columns besides categories and "
            f"dummies; X has at least {numeric.sum()}. FastHuberRegressor takes any number"
        )
    return columns[numeric]


def _retarget(block: Block, theta: Array) -> Block:
    """Replace the block's targets by what the fit `theta` leaves of them."""
    return Block(block.X, frozen(block.y - block.X.matvec(theta[:-1], theta[-1])), block.weights)


def refit(problem: Problem, held: Array, theta: Array, scale: float) -> Array:
    """Return `theta` with all but the `held` columns refitted, nearly by medians.

    `scale` is that of the residuals, or 0 if it is unknown.
    """
    rest = problem.derive(_retarget, theta).with_pinned(held)
    start = rest.constant_fit()
    delta = rest.floored(_NEAR_MEDIAN * (scale or rest.target_spread), start)
    task = Task(FixedThreshold(delta), tol=1e-3, max_iter=30)  # It only gives a start.
    return theta + solve(rest, task, Guess(start, near=False)).theta


def _level_losses(block: Block, theta: Array, delta: float) -> Array:
    """Return each column's weighted loss, in units of the greatest loss, and its weight."""
    shares = (
        Bisquare(1.0).value(np.clip(block.residuals(theta), -delta, delta) / delta) / _GREATEST_LOSS
    )
    return np.array([block.X.rmatvec(block.weights * v)[:-1] for v in (shares, 1.0)])


def _on_rows_of(block: Block, theta: Array, chosen: Array) -> Block:
    """Like `_retarget`, but give weight only to the rows that are in a `chosen` level."""
    X, y, weights, _ = _retarget(block, theta)
    chosen_weights = (X.matvec(chosen * 1.0) > 0) * (1.0 if weights is None else weights)
    return Block(X, y, frozen(chosen_weights))


def with_lost_levels(problem: Problem, numeric: Array, theta: Array, delta: float) -> Array | None:
    """Refit the levels whose rows are mostly rejected. Return the new theta if it is better.

    A step that lowers the whole objective may throw a small level past its rows, which then have no
    slope to bring it back.
    """
    if len(numeric) == problem.d:
        return None
    losses, level_weights = problem.scan(_level_losses, theta, delta)
    lost = (losses > _LOST * level_weights) & (level_weights > 0)
    lost[numeric] = False
    if not lost.any():
        return None
    rows = Problem(problem.blocks.derive(_on_rows_of, theta, lost), False)
    move = refit(rows, np.flatnonzero(~lost), np.zeros_like(theta), delta / TUNING)
    new_losses = problem.scan(_level_losses, theta + move, delta)[0]
    move[:-1] *= new_losses < losses - _WORTHWHILE * level_weights
    return theta + move if move.any() else None


# Partialling out
# ---------------
# A random search needs a start that is fitted to inliers alone, which many dummies make unlikely.
# Each numeric column is then replaced by its residuals from a robust fit on the dummies, and only
# those columns are searched (Maronna and Yohai, 2000).

_RTOL = 1e-3  # A weighted fit is solved to this share of what it has to explain.
# Partialling takes this many steps. Each moves a level's centre most of the way to its median.
_PARTIALLING_STEPS = 6
# Rows within this many typical sizes of their level's centre all have full weight.
_LEAST_DISTANCE = 1.0
# The typical size of a column's residuals counts as at least this share of the column's own.
_LEAST_UNIT = 1e-3


def _residuals_of_fits(X: Design, y: Array, thetas: Array) -> Array:
    """Return the residuals of each column of `thetas`. The last fits `y`, and the others fit 0."""
    residuals = X.matmat(thetas)
    residuals[:, -1] -= y
    return residuals


def _weigh_by_distance(block: Block, thetas: Array, units: Array) -> tuple[Array, Curvatures]:
    """Weigh each row by one over its largest residual in `units`, and sum each fit's gradient."""
    gradients, h = np.zeros(thetas.shape), np.empty(block.X.n)
    for part in block.X.chunks(len(units), thetas.size):
        residuals = _residuals_of_fits(block.X[part], block.y[part], thetas)
        h[part] = 1 / np.maximum(np.abs(residuals / units).max(axis=1), _LEAST_DISTANCE)
        block.X[part].add_rmatmat(residuals * (h[part] * block.weights[part])[:, None], gradients)
    return gradients, Curvatures(h)


def partial_out(problem: Problem, numeric: Array, sample: Block) -> tuple[Array, Array]:
    """Regress each numeric column, and then the targets, on the dummies.

    Return `thetas` and the sample's residuals, both with a column for each regression. X times a
    column of `thetas` is what the dummies leave of that numeric column. For the last one, it is the
    dummies' fit to the targets.

    The fits share their weights, which fall with a row's largest residual, so that each step needs
    one factorisation.
    """
    dummies = problem.with_pinned(numeric)
    hints = NO_HINTS
    thetas = np.zeros((problem.d + 1, len(numeric) + 1))
    thetas[numeric, np.arange(len(numeric))] = 1.0
    if problem.fit_intercept:
        thetas[-1] = -np.median(_residuals_of_fits(sample.X, sample.y, thetas), axis=0)
    residuals = _residuals_of_fits(sample.X, sample.y, thetas)
    units = typical_sizes(residuals)
    least_units = _LEAST_UNIT * units
    # A column that is mostly 0 keeps the typical size of its other values.
    is_dense = np.average(residuals != 0, 0, sample.weights) > 0.5
    for _ in range(_PARTIALLING_STEPS):
        gradients, curvatures = problem.scan_map(_weigh_by_distance, thetas, units)
        subproblem = Subproblem.least_squares(WeightedRows(dummies, curvatures), hints)
        for k, unit in enumerate(units):
            thetas[:, k] += subproblem.solve(
                np.zeros(len(thetas)), gradients[:, k], unit, Accuracy(_RTOL * unit**2, 0.0)
            ).move
        hints = subproblem.hints()
        residuals = _residuals_of_fits(sample.X, sample.y, thetas)
        units = np.where(is_dense, np.maximum(typical_sizes(residuals), least_units), units)
    return thetas, residuals


# Starts
# ------

_SEARCHED_COLUMNS = 40  # Up to this many columns, dummies take part in the search.
_FINALISTS = 2  # This many minima of the partialled problem are compared on the real one.
# The dummies explain a column if its residuals are all below this share of its typical size.
_EXPLAINED = 1e-3
# With fewer rows per column than this, single levels have local minima that move the scale. A start
# from least squares is then tried too.
_FEW_ROWS_PER_COLUMN = 50


def find_starts(problem: Problem, numeric: Array, share: float, seed: int) -> list[Guess]:
    """Return points and their thresholds, of which one should be near the S-estimate."""
    least_threshold = problem.floored(0.0, np.zeros(problem.d + 1))
    if problem.d > _SEARCHED_COLUMNS and len(numeric) < problem.d:
        starts = _partialled_starts(problem, numeric, least_threshold, seed)
        if problem.count < _FEW_ROWS_PER_COLUMN * problem.d:
            starts.append(_from_least_squares(problem, share))
        return starts
    sample = search_sample(problem, np.arange(problem.d), numeric, sample_rows(problem.d), seed)
    search = RandomSearch(
        sample,
        problem.fit_intercept,
        share if sample.X.n == problem.count else 0.5,
        least_threshold,
    )
    best = search.minima(seed, problem.blocks.pool)[0]
    return [search.refine_rare_directions(best, seed)]


def _from_least_squares(problem: Problem, share: float) -> Guess:
    """Fit least squares, and descend from there by reweighting.

    Its steps are shorter than Newton's, and so often find a lower minimum where levels are small.
    """
    found = solve(problem, Task(FixedThreshold(np.inf), tol=1e-3, certified=False))
    task = Task(MScale(share, ReweightedBisquare), tol=_RANKING_TOL, max_iter=60, certified=False)
    found = solve(problem, task, _with_threshold(problem, found.theta, 0.0))
    return Guess(found.theta, found.delta)


def _partialled_starts(
    problem: Problem, numeric: Array, least_threshold: float, seed: int
) -> list[Guess]:
    """Search the numeric columns with the dummies partialled out, then fit the dummies again."""
    if not len(numeric):
        return [Guess(refit(problem, numeric, np.zeros(problem.d + 1), 0.0))]
    sample = search_sample(problem, numeric, numeric, sample_rows(len(numeric)), seed)
    thetas, residuals = partial_out(problem, numeric, sample)
    raw = sample.X.columns(numeric).toarray()
    spreads = typical_sizes(raw - np.median(raw, axis=0))
    is_unexplained = np.abs(residuals[:, :-1]).max(axis=0) > _EXPLAINED * spreads
    # The last column of `residuals` is the dummies' fit less the targets.
    rows = Block(
        dense_design(residuals[:, :-1] * is_unexplained), frozen(-residuals[:, -1]), sample.weights
    )
    # Outliers shift the centres of all levels alike, which a constant makes up for.
    search = RandomSearch(rows, True, 0.5, least_threshold)
    minima = search.minima(seed, problem.blocks.pool)[:_FINALISTS]
    best, delta, _ = minima[0]
    central = search.central_fit()
    finalists = [minimum.theta for minimum in minima]
    # Small levels are partialled out only roughly, and that noise can hide the right minimum.
    if are_different(rows.X.matvec((central - best)[:-1]), sample.weights, delta):
        finalists.append(central)
    # Express each finalist as coefficients of the original columns.
    starts = (thetas @ np.append(found[:-1], 1.0) for found in finalists)
    refitted = (refit(problem, numeric, theta, delta / TUNING) for theta in starts)
    return [
        _refine_rare_directions(
            sample,
            numeric[is_unexplained],
            Guess(theta, delta),
            problem.fit_intercept,
            least_threshold,
            seed,
        )
        for theta in refitted
    ]


def _refine_rare_directions(
    sample: Block, columns: Array, start: Guess, intercept: bool, least_threshold: float, seed: int
) -> Guess:
    """Correct `start` along the directions that few rows share.

    Partialling spreads a rare column over all rows of its levels, which hides it from the search.
    So the original columns are refined, with the dummies' effects held fixed.
    """
    if not len(columns):
        return start
    targets = sample.y - sample.X.matvec(start.theta[:-1], start.theta[-1])
    rows = Block(sample.X.columns(columns), frozen(targets), sample.weights)
    search = RandomSearch(rows, intercept, 0.5, least_threshold)
    move = search.refine_rare_directions(Guess(np.zeros(len(columns) + 1), start.delta), seed).theta
    theta = start.theta.copy()
    theta[columns] += move[:-1]
    theta[-1] += move[-1]
    return Guess(theta, start.delta)


# The two stages
# --------------

# The median behind a first threshold is found to this relative error, as it is only a guess.
_GUESS_RTOL = 0.1
_RANKING_TOL = 1e-4  # Minima are compared by scales that are right to about this share.
# The rank is exact up to this many columns, since its cost grows with their cube.
_MOST_RANKED_COLUMNS = 2000
# The rank hardly moves the scale if the columns number less than this share of the rows.
_NEGLIGIBLE_SHARE = 1e-3
# A stage makes at most this many descents. Each loses far fewer levels than the one before.
_DESCENTS = 4


def _descend(problem: Problem, task: Task, numeric: Array, guess: Guess, history: History) -> Fit:
    """Descend from `guess`, and again whenever refitting the lost levels gives a better start.

    A level is lost if the fit rejects most of its rows.
    """
    for descents_left in reversed(range(_DESCENTS)):
        found = solve(problem, task, guess, history)
        if not (descents_left and found.converged) or found.at_floor:
            break
        if (theta := with_lost_levels(problem, numeric, found.theta, found.delta)) is None:
            break
        guess = Guess(theta, found.delta)
    return found


def _with_threshold(problem: Problem, theta: Array, delta: float) -> Guess:
    """Pair `theta` with the threshold `delta`, or if that is 0, with one from the median |r|."""
    if not delta:
        median = evaluate(problem, theta, Bisquare(1.0), None).median(_GUESS_RTOL)
        delta = TUNING * median / GAUSSIAN_MAD
    return Guess(theta, problem.floored(delta, theta))


def _rank(problem: Problem) -> int:
    """Count the parameters that the rows determine."""
    if problem.d > _MOST_RANKED_COLUMNS or problem.d < _NEGLIGIBLE_SHARE * problem.count:
        return count_parameters(problem)
    return Subproblem(problem, WeightedRows.equal(problem).hessian(FullHessian)).rank


def _s_estimate(problem: Problem, task: Task, numeric: Array, history: History) -> Fit:
    """Find the S-estimate. Several starts are first ranked by descents to a loose tolerance."""
    # With p parameters and n rows, a share of (1 − p/n) / 2 allows for the degrees of freedom.
    share = (1 - _rank(problem) / max(problem.weight, problem.count)) / 2
    task = task._replace(rule=MScale(share))
    starts = [
        _with_threshold(problem, start.theta, start.delta)
        for start in find_starts(problem, numeric, share, task.seed)
    ]
    if len(starts) > 1:
        loose = task._replace(tol=max(task.tol, _RANKING_TOL), certified=False)
        minima = (_descend(problem, loose, numeric, start, history) for start in starts)
        best = min(minima, key=lambda found: found.implied_delta)
        starts = [Guess(best.theta, best.delta)]
    return _descend(problem, task, numeric, starts[0], history)


def _both_stages(problem: Problem, task: Task, history: History) -> Fit:
    rule = task.rule
    assert isinstance(rule, FixedBisquare)
    problem.blocks.check()
    numeric = numeric_columns(problem)
    if problem.count <= count_parameters(problem):
        # Every row can be fitted exactly, and any loss finds that fit.
        return descend(problem, task._replace(rule=MedianRule(rule.tuning)), history)
    first = _s_estimate(problem, task, numeric, history)
    # A threshold at its floor means a scale of 0. Unless ties caused that, the fit is exact.
    tied_scale = scale_off_ties(problem, first)
    if first.at_floor and not tied_scale:
        return replace(first, n_iter=max(first.n_iter, 1))
    task = task._replace(
        rule=FixedBisquare(rule.tuning, tied_scale or first.implied_delta / TUNING)
    )
    last = _descend(problem, task, numeric, Guess(first.theta), history)
    last.first_stage, last.tied_scale = first.theta, tied_scale
    if not first.converged:
        last.converged, last.delta_error = False, first.delta_error
        last.excess = max(last.excess, first.excess)
    return last


def fit_mm(problem: Problem, task: Task, report: Report = None) -> Fit:
    """The result has converged only if both stages have."""
    return fit(problem, task, report, _both_stages)
