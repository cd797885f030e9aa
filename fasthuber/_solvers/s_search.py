"""A start for the S-estimate, from a random search on a sample: see `_kernels/s_search.py`.

Dummies can't be outliers themselves, but many of them make a clean start unlikely. They are then
partialled out of the other columns by robust fits first (Maronna and Yohai, 2000). Either way a
sample may miss a rare one, so in the end they are fitted to all rows, with the others held fixed.
"""

from typing import Any

import numpy as np

from .._data.blocks import Block, sample_of
from .._data.design import Design, frozen
from .._data.inputs import Data
from .._data.layouts.dense import dense_design
from .._data.pool import Pool
from .._kernels import s_search as kernels
from .._kernels.jit import Array
from .._kernels.small import Rule
from . import initialize, select
from .driver import minimise
from .history import History
from .methods.small import SmallProblem, work_for
from .methods.solver import Settings
from .objective.penalty import Penalty
from .problem import Problem
from .scale.rule import FixedThreshold
from .task import Task

MOST_NUMERIC = 200  # columns: the search takes their cube, and a clean start is long unlikely
STARTS, _GROUPS, _KEPT = 500, 5, 2  # as in R's lmrob: each group of starts keeps its best few
_SMALL_VALUES, _SMALL_FACTOR = 1000, 4  # so small a sample has many local minima, and cheap starts
_FIRST_STEPS, _LAST_STEPS = 2, 200  # of refinement
_GROUP_ROWS, _ROWS_A_COLUMN = 400, 10  # of one group's subsample
_SEARCHED_COLUMNS = 40  # up to which dummies take part in the search
_TRY_WORK = 50_000  # multiplications that a start may spend on rows that add no direction
_COMMON = 30  # rows of the sample that determine a dummy's coefficient
_ROBUST = Settings("newton", tol=1e-3, max_iter=30)
_NEAR_MEDIAN = 0.3  # a threshold of this share of the scale makes a Huber fit nearly one of medians
_EXPLAINED = 0.02  # of a column's spread: what a rough fit leaves of one that the dummies explain
_HUBER = Rule(0.0, 2.0, 0.0, 1e-4, 1e-2, 20)  # a rough fit at about 1.345 scales


def _count_others(X: Design) -> Any:
    """For each column, the values that are neither 0 nor 1."""
    return sum(X[part].count(lambda x: (x != 0) & (x != 1), 0) for part in X.chunks(0))


def _count_in_block(block: Block, _: Any) -> Array:
    return _count_others(block.X)


def numeric_columns(problem: Problem) -> Array:
    """Those that are no dummies."""
    unknown = np.ones(problem.d, bool)
    for factor in problem.shape.factors:
        unknown[factor.start : factor.stop] = False
    columns = np.flatnonzero(unknown)
    numeric = _count_others(problem.few)[columns] > 0
    if numeric.sum() <= MOST_NUMERIC and not numeric.all():
        numeric = problem.scan(_count_in_block)[columns] > 0
    if numeric.sum() > MOST_NUMERIC:
        raise ValueError(
            f"FastMMRegressor takes at most {MOST_NUMERIC} numeric columns besides categories and "
            f"dummies; X has at least {numeric.sum()}. FastHuberRegressor takes any number"
        )
    return columns[numeric]


def _retarget(block: Block, theta: Array, keep: float) -> Data:
    return Data(
        block.X, frozen(keep * block.y - block.X.matvec(theta[:-1], theta[-1])), block.weights
    )


def _fit_dummies(
    problem: Problem, numeric: Array, theta: Array, keep: float, scale: float
) -> Array:
    """`theta`, with its dummies moved to fit the targets times `keep`, nearly by medians."""
    rest = Problem(problem.blocks.derive(_retarget, theta, keep), problem.fit_intercept)
    rest.pinned = numeric
    start = rest.constant_fit()
    delta = rest.floored(_NEAR_MEDIAN * (scale or rest.spread), start)
    task = Task(rest, FixedThreshold(delta), Penalty(), _ROBUST)
    begun = initialize.begin(task, select.methods(task), (start, 0.0), near=False)
    return theta + minimise(task, begun, History(rest)).theta


def _central_half(rows: SmallProblem) -> SmallProblem:
    """The rows nearest to the centre. With many columns they are the likeliest clean start."""
    tile, _, s = rows.packed
    distances = np.where(s > 0, np.square(tile).sum(axis=0), np.inf)
    s = s * (distances <= np.median(distances[s > 0]))
    return rows._replace(packed=rows.packed._replace(s=s / s.sum()))


class _Search:
    """Columns are scaled to a typical size of 1, so that a new direction can be told."""

    def __init__(self, sample: Data, intercept: bool, share: float, least: float) -> None:
        values = sample.X.toarray().astype(np.float64)
        self._centre = np.median(values, axis=0) * intercept
        sizes = np.sort(np.abs(values - self._centre), axis=0)
        middles = np.minimum(((sizes == 0).sum(axis=0) + len(sizes)) // 2, len(sizes) - 1)
        self._units = sizes[middles, np.arange(len(middles))]
        self._units[self._units == 0] = 1.0
        self._sample = sample._replace(X=dense_design((values - self._centre) / self._units))
        self._intercept, self._share, self._least = intercept, share, least
        self._whole = self._pack(self._sample)

    def _pack(self, data: Data) -> SmallProblem:
        return SmallProblem.of(data, np.zeros(data.X.d), self._intercept)

    def _refine(self, rows: SmallProblem, thetas: Array, steps: int) -> Array:
        out, work = np.empty(len(thetas)), work_for(len(rows.packed.s), thetas.shape[1])
        kernels.refine_all(rows.packed, self._share, steps, self._least, work, thetas, out)
        return np.nan_to_num(out, nan=np.inf)

    def _group(self, seed: int) -> Array:
        """The best few of one group's starts."""
        sample, size = self._sample, self._sample.X.d + 1
        count = STARTS // _GROUPS * (_SMALL_FACTOR if sample.X.stored <= _SMALL_VALUES else 1)
        own = max(_GROUP_ROWS, _ROWS_A_COLUMN * size)
        rows = self._pack(sample_of(sample, own, seed)) if sample.X.n > 2 * own else self._whole
        tries, s = 3 * size + _TRY_WORK // size**2, rows.packed.s
        draws = np.random.default_rng(seed).choice(len(s), count * size + tries, p=s)
        thetas = np.empty((count, size))
        kernels.draw_starts(rows.packed, draws, tries, work_for(len(s), size), thetas)
        best = thetas[np.argsort(self._refine(rows, thetas, _FIRST_STEPS), kind="stable")[:_KEPT]]
        best[:, -1] += rows.level - self._whole.level
        return best

    def _polish(self, theta: Array) -> tuple[float, Array]:
        thetas = theta[None].copy()
        return float(self._refine(self._whole, thetas, _LAST_STEPS)[0]), thetas[0]

    def _best(self, thetas: list[Array], pool: Pool) -> tuple[Array, float]:
        delta, theta = min(pool.map(self._polish, thetas), key=lambda pair: pair[0])
        w = theta[:-1] / self._units
        return np.append(w, theta[-1] + self._whole.level - self._centre @ w), delta

    def run(self, seed: int, pool: Pool) -> tuple[Array, float]:
        """The best point, and its threshold."""
        seeds = np.random.default_rng(seed).integers(1, 2**62, _GROUPS).tolist()
        thetas = [theta for best in pool.map(self._group, seeds) for theta in best]
        for rows in self._whole, _central_half(self._whole):
            thetas.append(rows.centred(rows.fit(_HUBER).theta))
        return self._best(thetas, pool)

    def better(self, thetas: list[Array], pool: Pool) -> tuple[Array, float]:
        """The best of these points, refined."""
        level = self._whole.level
        scaled = [
            np.append(t[:-1] * self._units, t[-1] + self._centre @ t[:-1] - level) for t in thetas
        ]
        return self._best(scaled, pool)


def search(problem: Problem, share: float, seed: int) -> tuple[Array, float]:
    """A point near the S-estimate, and its threshold."""
    problem.blocks.check()
    numeric, intercept, pool = numeric_columns(problem), problem.fit_intercept, problem.blocks.pool
    direct = problem.d <= _SEARCHED_COLUMNS or len(numeric) == problem.d
    size = (problem.d if direct else len(numeric)) + 1
    sample = problem.blocks.sample(_GROUPS * max(_GROUP_ROWS, _ROWS_A_COLUMN * size), seed | 1)
    least = problem.floored(0.0, np.zeros(problem.d + 1))
    if not direct:
        return _search_partialled(problem, numeric, sample, least, seed)
    complete = sample.X.n == problem.count
    finder = _Search(sample, intercept, share if complete else 0.5, least)
    theta, delta = finder.run(seed, pool)
    ones = np.delete((sample.X.toarray() == 1).sum(axis=0), numeric)
    if (np.minimum(ones, sample.X.n - ones) >= _COMMON).all():
        return theta, delta
    repaired = _fit_dummies(problem, numeric, theta, 1.0, delta / kernels.TUNING)
    return finder.better([theta, repaired], pool) if complete else (repaired, delta)


def _search_partialled(
    problem: Problem, numeric: Array, sample: Data, least: float, seed: int
) -> tuple[Array, float]:
    effects = _fit_dummies(problem, numeric, np.zeros(problem.d + 1), 1.0, 0.0)
    theta, delta, columns = effects, 0.0, []
    rests = np.zeros((len(numeric), problem.d + 1))
    for rest, j in zip(rests, numeric, strict=True):
        rest[j] = 1.0
        raw = sample.X.matvec(rest[:-1])
        rest[:] = _fit_dummies(problem, numeric, rest, 0.0, 0.0)
        left = sample.X.matvec(rest[:-1], rest[-1])
        explained = np.abs(left).mean() <= _EXPLAINED * np.median(np.abs(raw - np.median(raw)))
        columns.append(left * (not explained))
    if columns:
        targets = frozen(sample.y - sample.X.matvec(effects[:-1], effects[-1]))
        rows = Data(dense_design(np.column_stack(columns)), targets, sample.weights)
        found, delta = _Search(rows, problem.fit_intercept, 0.5, least).run(
            seed, problem.blocks.pool
        )
        theta = effects + found[:-1] @ rests
        theta[-1] += found[-1]
    return _fit_dummies(problem, numeric, theta, 1.0, delta / kernels.TUNING), delta
