"""Find the points from which to descend to the S-estimate, the fit with the least robust scale.

A random search needs a start that is fitted to inliers alone, which many dummies make unlikely.
They are then partialled out first (Maronna and Yohai, 2000): each numeric column is replaced by its
residuals from a robust fit on the dummies, and only those columns are searched.

`numeric` lists the columns that aren't dummies. The scale is that at which the mean bisquare loss
is `share` of the greatest. A fit whose threshold is below `least_threshold` is exact.
"""

import numpy as np

from ..._data.inputs import Data
from ..._data.layouts.dense import dense_design
from ..._kernels.arrays import Array, frozen
from ..._linalg.penalty import Penalty
from ..._solvers.problem import Problem
from ..._solvers.scale.m_scale import TUNING
from ..._solvers.scale.rule import GAUSSIAN_MAD, FixedThreshold
from ..._solvers.solve import solve
from ..._solvers.task import Guess, Options, Task
from .dummies import refit
from .reweighting import partial_out, reweight
from .sample import search_sample, typical_sizes
from .search import RandomSearch, are_different, sample_rows

_SEARCHED_COLUMNS = 40  # Up to this many columns, dummies take part in the search.
_FINALISTS = 2  # This many minima of the partialled problem are compared on the real one.
# The dummies explain a column if its residuals are all below this share of its typical size.
_EXPLAINED = 1e-3
# With fewer rows per column than this, single levels have local minima that move the scale. A start
# from least squares is then tried too.
_FEW_ROWS_PER_COLUMN = 50
# The least-squares fit is only a start, so its tolerance is loose.
_LEAST_SQUARES = Options("newton", tol=1e-3, certified=False)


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
    return [search.mended(search.minima(seed, problem.blocks.pool)[0], seed)]


def _from_least_squares(problem: Problem, share: float) -> Guess:
    """Fit least squares, and go on from there by reweighting with the bisquare loss."""
    found = solve(Task(problem, FixedThreshold(np.inf), Penalty(), _LEAST_SQUARES))
    threshold = problem.floored(TUNING * found.point.median(0.1) / GAUSSIAN_MAD, found.theta)
    return reweight(problem, Guess(found.theta, threshold), share)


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
    rows = Data(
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
        _mended(
            sample,
            numeric[is_unexplained],
            Guess(theta, delta),
            problem.fit_intercept,
            least_threshold,
            seed,
        )
        for theta in refitted
    ]


def _mended(
    sample: Data, columns: Array, start: Guess, intercept: bool, least_threshold: float, seed: int
) -> Guess:
    """Correct `start` along the directions that few rows share, by `RandomSearch.mended`.

    Partialling spreads a rare column over all rows of its levels, which hides it from the search.
    So the original columns are mended, with the dummies' effects held fixed.
    """
    if not len(columns):
        return start
    targets = sample.y - sample.X.matvec(start.theta[:-1], start.theta[-1])
    rows = Data(sample.X.columns(columns), frozen(targets), sample.weights)
    search = RandomSearch(rows, intercept, 0.5, least_threshold)
    move = search.mended(Guess(np.zeros(len(columns) + 1), start.delta), seed).theta
    theta = start.theta.copy()
    theta[columns] += move[:-1]
    theta[-1] += move[-1]
    return Guess(theta, start.delta)
