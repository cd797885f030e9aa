"""A start for the S-estimate, from a random search on a sample: see `fast_s.py`.

Many dummies make a clean start unlikely. They are then partialled out of the other columns by
robust fits first (Maronna and Yohai, 2000). Either way a sample may miss a rare one, or a number
that is mostly 0, so in the end those are fitted to all rows, with the others held fixed.
"""

from typing import Any

import numpy as np

from ..._data.blocks import LocalBlocks, spread_rows
from ..._data.inputs import Data
from ..._data.layouts.dense import dense_design
from ..._data.pool import Pool
from ..._kernels.arrays import Array, frozen
from ..._linalg.penalty import Penalty
from ..._solvers.problem import Problem
from ..._solvers.scale.fixed_point import MedianRule
from ..._solvers.scale.m_scale import TUNING
from ..._solvers.solve import solve
from ..._solvers.task import Guess, Options, Task
from .dummies import refit
from .fast_s import SearchRows

STARTS, _GROUPS, _KEPT = 500, 5, 2  # as in R's lmrob: each group of starts keeps its best few
_SMALL_VALUES, _SMALL_FACTOR = 1000, 4  # so small a sample has many local minima, and cheap starts
_FIRST_STEPS, _LAST_STEPS = 2, 200  # of refinement
_GROUP_ROWS, _ROWS_A_COLUMN = 400, 10  # of one group's subsample
_SEARCHED_COLUMNS = 40  # up to which dummies take part in the search
_COMMON = 30  # rows of the sample that determine a column's coefficient, if they stand out in it
_FINALISTS = 2  # different minima of the partialled problem, which are compared on the real one
_SAME = 0.5  # thresholds: fits that differ by less are the same minimum
_EXPLAINED = 0.02  # of a column's spread: what a rough fit leaves of one that the dummies explain
_HUBER_OPTIONS = Options("newton", tol=1e-4, max_iter=20, certified=False)  # It is only a start.


def _huber_start(A: Array, y: Array, weights: Array) -> Array:
    problem = Problem(LocalBlocks(Data(dense_design(A), y, weights), Pool(), large=False), False)
    return solve(Task(problem, MedianRule(1.345), Penalty(), _HUBER_OPTIONS)).theta[:-1]


class _Search:
    """Columns are scaled to a typical size of 1, so that a new direction can be told."""

    def __init__(self, sample: Data, intercept: bool, share: float, least: float) -> None:
        values = sample.X.toarray().astype(np.float64)
        self._centre = np.median(values, axis=0) * intercept
        sizes = np.sort(np.abs(values - self._centre), axis=0)
        middles = np.minimum(((sizes == 0).sum(axis=0) + len(sizes)) // 2, len(sizes) - 1)
        self._units = sizes[middles, np.arange(len(middles))]
        self._units[self._units == 0] = 1.0
        self._offset = float(np.median(sample.y)) if intercept else 0.0
        A = np.column_stack(
            [(values - self._centre) / self._units, np.full(len(values), float(intercept))]
        )
        weights = np.ones(len(A)) if sample.weights is None else sample.weights
        self._share, self._least = share, least
        self._whole = whole = SearchRows(A, sample.y - self._offset, weights, share, least)
        # With many columns, the rows nearest to the centre are the likeliest clean start.
        distances = np.square(A).sum(axis=1)
        self._central = _huber_start(A, whole.y, weights * (distances <= np.median(distances)))

    def _group(self, seed: int) -> Array:
        """The best few of one group's starts."""
        rows, (n, size) = self._whole, self._whole.A.shape
        count = STARTS // _GROUPS * (_SMALL_FACTOR if n * (size - 1) <= _SMALL_VALUES else 1)
        if n > 2 * (own := max(_GROUP_ROWS, _ROWS_A_COLUMN * size)):
            chosen = spread_rows(n, own, seed)
            rows = SearchRows(
                rows.A[chosen], rows.y[chosen], rows.weights[chosen], self._share, self._least
            )
        thetas, thresholds = rows.refine(
            rows.draw_starts(count, np.random.default_rng(seed)), _FIRST_STEPS
        )
        return thetas[np.argsort(thresholds, kind="stable")[:_KEPT]]

    def _unscaled(self, theta: Array) -> Array:
        w = theta[:-1] / self._units
        return np.append(w, theta[-1] + self._offset - self._centre @ w)

    def central_fit(self) -> Array:
        return self._unscaled(self._central)

    def _minima(self, starts: list[Array]) -> list[Guess]:
        """The different ones that these points lead to, with their thresholds; the best first."""
        minima: list[Guess] = []
        seen = np.empty((0, len(self._whole.y)))
        thetas, thresholds = self._whole.refine(np.array(starts), _LAST_STEPS)
        for k in np.argsort(thresholds, kind="stable"):
            fitted = self._whole.A @ thetas[k]
            if (np.abs(seen - fitted).mean(axis=1) > _SAME * thresholds[k]).all():
                minima.append(Guess(self._unscaled(thetas[k]), float(thresholds[k])))
                seen = np.vstack([seen, fitted])
        return minima

    def run(self, seed: int, pool: Pool) -> list[Guess]:
        seeds, whole = np.random.default_rng(seed).integers(1, 2**62, _GROUPS).tolist(), self._whole
        thetas = [theta for best in pool.map(self._group, seeds) for theta in best]
        return self._minima([*thetas, _huber_start(whole.A, whole.y, whole.weights), self._central])

    def better(self, thetas: list[Array]) -> Guess:
        """The best of these points, refined."""
        scaled = [
            np.append(t[:-1] * self._units, t[-1] + self._centre @ t[:-1] - self._offset)
            for t in thetas
        ]
        return self._minima(scaled)[0]


def _is_rare(values: Array) -> Array:
    """For each column, whether few of a sample's rows differ from the rest."""
    counts = (values != np.median(values, axis=0)).sum(axis=0)
    return counts < min(_COMMON, len(values) / 2)


def search(problem: Problem, numeric: Array, share: float, seed: int) -> list[Guess]:
    """Points and their thresholds, of which one is near the S-estimate."""
    direct = problem.d <= _SEARCHED_COLUMNS or len(numeric) == problem.d
    size = (problem.d if direct else len(numeric)) + 1
    sample = problem.blocks.sample(_GROUPS * max(_GROUP_ROWS, _ROWS_A_COLUMN * size), seed | 1)
    least, complete = problem.floored(0.0, np.zeros(problem.d + 1)), sample.X.n == problem.count
    if not direct:
        common: Any = (
            complete | ~_is_rare(sample.X.columns(numeric).toarray()) if len(numeric) else []
        )
        return _search_partialled(problem, numeric[common], sample, least, seed)
    finder = _Search(sample, problem.fit_intercept, share if complete else 0.5, least)
    pool = problem.blocks.pool
    (theta, delta, _), rare = finder.run(seed, pool)[0], _is_rare(sample.X.toarray())
    if not rare.any():
        return [Guess(theta, delta)]
    repaired = refit(problem, numeric[~rare[numeric]], theta, delta / TUNING)
    return [finder.better([theta, repaired]) if complete else Guess(repaired, delta)]


def _partialled(problem: Problem, numeric: Array, sample: Data, j: int) -> tuple[Array, Array]:
    """What the dummies leave of column `j`: as coefficients, and in the sample's rows."""
    rest = np.zeros(problem.d + 1)
    rest[j] = 1.0
    raw = sample.X.matvec(rest[:-1], rest[-1])
    rest = refit(problem, numeric, rest, 0.0, keep=0.0)
    left, spread = sample.X.matvec(rest[:-1], rest[-1]), np.median(np.abs(raw - np.median(raw)))
    return rest, left * (np.abs(left).mean() > _EXPLAINED * (spread or np.abs(raw).mean()))


def _search_partialled(
    problem: Problem, numeric: Array, sample: Data, least: float, seed: int
) -> list[Guess]:
    effects = refit(problem, numeric, np.zeros(problem.d + 1), 0.0)
    if not len(numeric):
        return [Guess(effects)]
    rests, columns = zip(*(_partialled(problem, numeric, sample, j) for j in numeric), strict=True)
    targets = frozen(sample.y - sample.X.matvec(effects[:-1], effects[-1]))
    rows = Data(dense_design(np.column_stack(columns)), targets, sample.weights)
    has_constant = problem.fit_intercept or not _partialled(problem, numeric, sample, -1)[1].any()
    finder = _Search(rows, has_constant, 0.5, least)
    minima = finder.run(seed, problem.blocks.pool)[:_FINALISTS]
    (best, delta, _), central = minima[0], finder.central_fit()
    finalists = [minimum.theta for minimum in minima]
    # Small levels are partialled out only roughly, and that noise can hide the right minimum.
    if np.abs(rows.X.matvec((central - best)[:-1])).mean() > _SAME * delta:
        finalists.append(central)
    starts = (effects + found[:-1] @ np.array(rests) for found in finalists)
    return [Guess(refit(problem, numeric, theta, delta / TUNING), delta) for theta in starts]
