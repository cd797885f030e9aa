"""A start for the S-estimate, from a random search on a sample: see `_kernels/s_search.py`.

Many dummies make a clean start unlikely. They are then partialled out of the other columns by
robust fits first (Maronna and Yohai, 2000). Either way a sample may miss a rare one, or a number
that is mostly 0, so in the end those are fitted to all rows, with the others held fixed.
"""

import numpy as np

from .._data.blocks import sample_of
from .._data.design import frozen
from .._data.inputs import Data
from .._data.layouts.dense import dense_design
from .._data.pool import Pool
from .._kernels import s_search as kernels
from .._kernels.jit import Array
from .._kernels.small import Rule
from .dummies import refit
from .initialize import Guess
from .methods.small import SmallProblem, work_for
from .problem import Problem

STARTS, _GROUPS, _KEPT = 500, 5, 2  # as in R's lmrob: each group of starts keeps its best few
_SMALL_VALUES, _SMALL_FACTOR = 1000, 4  # so small a sample has many local minima, and cheap starts
_FIRST_STEPS, _LAST_STEPS = 2, 200  # of refinement
_GROUP_ROWS, _ROWS_A_COLUMN = 400, 10  # of one group's subsample
_SEARCHED_COLUMNS = 40  # up to which dummies take part in the search
_TRY_WORK = 50_000  # multiplications that a start may spend on rows that add no direction
_COMMON = 30  # rows of the sample that determine a column's coefficient, if they stand out in it
_FINALISTS = 2  # different minima of the partialled problem, which are compared on the real one
_SAME = 0.5  # thresholds: fits that differ by less are the same minimum
_EXPLAINED = 0.02  # of a column's spread: what a rough fit leaves of one that the dummies explain
_HUBER = Rule(0.0, 2.0, 0.0, 1e-4, 1e-2, 20)  # a rough fit at about 1.345 scales


def _central_half(rows: SmallProblem) -> SmallProblem:
    """The rows nearest to the centre. With many columns they are the likeliest clean start."""
    tile, _, s = rows.packed
    distances = np.where(s > 0, np.square(tile).sum(axis=0), np.inf)
    s = s * (distances <= np.median(distances[s > 0]))
    return rows._replace(packed=rows.packed._replace(s=s / s.sum()))


def _huber_start(rows: SmallProblem) -> Array:
    return rows.centred(rows.fit(_HUBER).theta)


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
        self._central = _huber_start(_central_half(self._whole))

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

    def _unscaled(self, theta: Array) -> Array:
        w = theta[:-1] / self._units
        return np.append(w, theta[-1] + self._whole.level - self._centre @ w)

    def central_fit(self) -> Array:
        return self._unscaled(self._central)

    def _minima(self, thetas: list[Array], pool: Pool) -> list[Guess]:
        """The different ones that these points lead to, with their thresholds; the best first."""
        minima: list[Guess] = []
        seen = np.empty((0, self._sample.X.n))
        for delta, theta in sorted(pool.map(self._polish, thetas), key=lambda pair: pair[0]):
            fitted = self._sample.X.matvec(theta[:-1], theta[-1])
            if (np.abs(seen - fitted).mean(axis=1) > _SAME * delta).all():
                minima.append((self._unscaled(theta), delta))
                seen = np.vstack([seen, fitted])
        return minima

    def run(self, seed: int, pool: Pool) -> list[Guess]:
        seeds = np.random.default_rng(seed).integers(1, 2**62, _GROUPS).tolist()
        thetas = [theta for best in pool.map(self._group, seeds) for theta in best]
        return self._minima([*thetas, _huber_start(self._whole), self._central], pool)

    def better(self, thetas: list[Array], pool: Pool) -> Guess:
        """The best of these points, refined."""
        level = self._whole.level
        scaled = [
            np.append(t[:-1] * self._units, t[-1] + self._centre @ t[:-1] - level) for t in thetas
        ]
        return self._minima(scaled, pool)[0]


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
        common = complete | ~_is_rare(sample.X.columns(numeric).toarray()) if len(numeric) else []
        return _search_partialled(problem, numeric[common], sample, least, seed)
    finder = _Search(sample, problem.fit_intercept, share if complete else 0.5, least)
    pool = problem.blocks.pool
    (theta, delta), rare = finder.run(seed, pool)[0], _is_rare(sample.X.toarray())
    if not rare.any():
        return [(theta, delta)]
    repaired = refit(problem, numeric[~rare[numeric]], theta, delta / kernels.TUNING)
    return [finder.better([theta, repaired], pool) if complete else (repaired, delta)]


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
        return [(effects, 0.0)]
    rests, columns = zip(*(_partialled(problem, numeric, sample, j) for j in numeric), strict=True)
    targets = frozen(sample.y - sample.X.matvec(effects[:-1], effects[-1]))
    rows = Data(dense_design(np.column_stack(columns)), targets, sample.weights)
    has_constant = problem.fit_intercept or not _partialled(problem, numeric, sample, -1)[1].any()
    finder = _Search(rows, has_constant, 0.5, least)
    minima = finder.run(seed, problem.blocks.pool)[:_FINALISTS]
    (best, delta), central = minima[0], finder.central_fit()
    finalists = [theta for theta, _ in minima]
    # Small levels are partialled out only roughly, and that noise can hide the right minimum.
    if np.abs(rows.X.matvec((central - best)[:-1])).mean() > _SAME * delta:
        finalists.append(central)
    starts = (effects + found[:-1] @ np.array(rests) for found in finalists)
    return [(refit(problem, numeric, theta, delta / kernels.TUNING), delta) for theta in starts]
