"""Find a start for the S-estimate by fast-S (Salibián-Barrera and Yohai, 2006) on a sample.

The S-estimate is the fit whose residuals have the least robust scale. Its bisquare threshold is a
fixed multiple of that scale, so fits are compared by their thresholds.

Random starts are ranked by the scale, on which a direction that few rows share has little effect.
So the best of them may be wrong along such a direction. It is then mended: each rejected row
proposes the least change that would fit it, and a proposal is kept if it lowers the scale.
"""

from functools import cached_property

import numpy as np

from ..._data.blocks import LocalBlocks, spread_rows
from ..._data.inputs import Data
from ..._data.layouts.dense import dense_design
from ..._data.pool import Pool
from ..._kernels.arrays import Array, weighted_median
from ..._linalg.penalty import Penalty
from ..._solvers.problem import Problem
from ..._solvers.scale.fixed_point import MedianRule
from ..._solvers.solve import solve
from ..._solvers.task import Guess, Options, Task
from .fast_s import SearchRows
from .sample import Scaling, inverse_root, typical_sizes, unit_rows

STARTS = 500  # As in R's lmrob, this many random starts are tried.
_GROUPS = 5  # They are split into this many groups, each with its own rows.
_KEPT = 2  # Each group keeps this many of its best starts.
# A sample with at most this many rows has many local minima, and its starts are cheap.
_SMALL_ROWS = 100
# A small sample gets this many times as many starts.
_SMALL_FACTOR = 4
_FIRST_STEPS = 2  # Every start is refined for this many steps, which is enough to rank it.
# The last refinement takes up to this many steps, which is enough to settle.
_LAST_STEPS = 200
_RANKING_STEPS = 10  # The best starts are ranked again after this many steps.
# Only this many starts get the last refinement, since their order seldom changes in it.
_POLISHED = 4
_GROUP_ROWS = 400  # A group of starts runs on this many rows, as in lmrob.
# A group runs on this many rows per column instead, if that is more.
_ROWS_PER_COLUMN = 10
# A row may propose a change of the fit if it lies this many thresholds off it, which the final loss
# would nearly reject.
_REJECTED = 2.0
# A row lies along a rare direction if its leverage is more than this many times the mean.
_RARE_LEVERAGE = 2.0
# The rows of rare directions get this relative weight when the size of a proposed change is
# measured.
_RARE_WEIGHT = 1e-5
_PROPOSALS = 16  # A round tries this many rows' proposals, and mends one direction.
# Mending takes at most this many rounds for each column.
_ROUNDS_PER_COLUMN = 3
_WORTH_MENDING = 1e-5  # A proposal must lower the scale by this share.
_DIFFERENT = 0.25  # Fits that differ by this many thresholds, on average, are different minima.
# A Huber fit is only a start here, so its tolerance is loose.
_HUBER_OPTIONS = Options("newton", tol=1e-4, max_iter=20, certified=False)


def sample_rows(columns: int) -> int:
    """Return how many rows the sample needs for all groups of starts."""
    return _GROUPS * max(_GROUP_ROWS, _ROWS_PER_COLUMN * (columns + 1))


def are_different(differences: Array, weights: Array | None, threshold: float) -> bool:
    """Judge from the differences of their fitted values whether two fits are different minima. A
    few huge differences decide nothing.
    """
    return bool(
        np.average(np.minimum(np.abs(differences), threshold), weights=weights)
        > _DIFFERENT * threshold
    )


def _huber_start(A: Array, y: Array, weights: Array) -> Array:
    """Fit Huber's loss at the usual 1.345 scales. `A` includes the intercept's column."""
    problem = Problem(LocalBlocks(Data(dense_design(A), y, weights), Pool(), large=False), False)
    return solve(Task(problem, MedianRule(1.345), Penalty(), _HUBER_OPTIONS)).theta[:-1]


class RandomSearch:
    """Searches a sample for the fits with the least scale.

    Columns are scaled to a typical size of 1, so that their units don't decide whether a row adds a
    new direction.
    """

    def __init__(self, sample: Data, intercept: bool, share: float, least_threshold: float) -> None:
        """Prepare the sample. The scale is that at which the mean loss is `share` of the greatest,
        and a fit whose threshold is below `least_threshold` is exact.
        """
        values = sample.X.toarray()
        weights = np.ones(sample.X.n) if sample.weights is None else sample.weights
        centre = np.median(values, axis=0).astype(np.float64) if intercept else np.zeros(sample.X.d)
        units = typical_sizes(values - centre)
        self._scaling = Scaling(np.arange(sample.X.d), centre, units, intercept)
        self._offset = weighted_median(sample.y, weights) if intercept else 0.0
        self._share = share
        self._least_threshold = least_threshold
        self._whole = SearchRows(
            self._scaling.apply(sample.X), sample.y - self._offset, weights, share, least_threshold
        )

    def minima(self, seed: int, pool: Pool) -> list[Guess]:
        """Return the different local minima that are found, with their thresholds, best first.

        The best random starts of each group compete on the whole sample with three other starts:
        Huber's fit, least squares, and Huber's fit of the central rows.
        """
        whole = self._whole
        seeds = np.random.default_rng(seed).integers(1, 2**62, _GROUPS)
        starts = list(pool.map(self._group, seeds.tolist()))
        roots = np.sqrt(whole.weights)
        least_squares = np.linalg.lstsq(whole.A * roots[:, None], whole.y * roots)[0]
        starts += [_huber_start(whole.A, whole.y, whole.weights), least_squares, self._central]
        thetas, thresholds = whole.refine(np.vstack(starts), _RANKING_STEPS)
        if whole.A.size > _GROUP_ROWS * _ROWS_PER_COLUMN:  # With few rows, ranks may still change.
            thetas = thetas[self._different(thetas, thresholds)[:_POLISHED]]
        thetas, thresholds = whole.refine(thetas, _LAST_STEPS)
        return [
            Guess(self._unscaled(thetas[k]), float(thresholds[k]))
            for k in self._different(thetas, thresholds)
        ]

    def central_fit(self) -> Array:
        """Return Huber's fit of the central rows, in the units of the original columns."""
        return self._unscaled(self._central)

    @cached_property
    def _central(self) -> Array:
        """Fit Huber's loss to the half of the rows that is nearest to the columns' centre.

        With many columns, those rows are the likeliest to be free of outliers.
        """
        whole = self._whole
        distances = np.square(whole.A).sum(axis=1)
        return _huber_start(
            whole.A,
            whole.y,
            whole.weights * (distances <= weighted_median(distances, whole.weights)),
        )

    def _group(self, seed: int) -> Array:
        """Draw one group of random starts, refine them briefly, and return the best few."""
        rows = self._whole
        n, n_columns = rows.A.shape
        count = STARTS // _GROUPS * (_SMALL_FACTOR if n <= _SMALL_ROWS else 1)
        group_rows = max(_GROUP_ROWS, _ROWS_PER_COLUMN * n_columns)
        if n > 2 * group_rows:
            chosen = spread_rows(n, group_rows, seed)
            rows = SearchRows(
                rows.A[chosen],
                rows.y[chosen],
                rows.weights[chosen],
                self._share,
                self._least_threshold,
            )
        thetas, thresholds = rows.refine(
            rows.draw_starts(count, np.random.default_rng(seed)), _FIRST_STEPS
        )
        return thetas[np.argsort(thresholds, kind="stable")[:_KEPT]]

    def _different(self, thetas: Array, thresholds: Array) -> list[int]:
        """Return the index of the best fit in each local minimum, best first."""
        fitted, weights = thetas @ self._whole.A.T, self._whole.weights
        chosen: list[int] = []
        for k in np.argsort(thresholds, kind="stable").tolist():
            if all(are_different(fitted[j] - fitted[k], weights, thresholds[k]) for j in chosen):
                chosen.append(k)
        return chosen

    def mended(self, start: Guess, seed: int) -> Guess:
        """Improve `start` along rare directions, by the proposals of the rows that it rejects."""
        w, threshold = start.theta[:-1], start.delta
        rng = np.random.default_rng(seed)
        # Express the start in the scaled columns.
        theta = np.append(
            w * self._scaling.units, start.theta[-1] + self._scaling.centre @ w - self._offset
        )
        whole = self._whole
        unit = unit_rows(whole.A)
        root = inverse_root(unit.T @ (whole.weights[:, None] * unit))
        whitened = unit @ root
        leverages = np.einsum("ij,ij->i", whitened, whitened)
        # A row of a rare direction has a far higher leverage than the mean, which is the rank.
        untried = leverages > _RARE_LEVERAGE * root.shape[1]
        # A move must leave the common rows as they are, however far it takes the rare ones.
        weights = whole.weights * np.where(untried, _RARE_WEIGHT, 1.0)
        root = inverse_root(unit.T @ (weights[:, None] * unit))
        for _ in range(_ROUNDS_PER_COLUMN * len(theta)):
            r = whole.A @ theta - whole.y
            rejected = np.flatnonzero(untried & (np.abs(r) > _REJECTED * threshold))
            if threshold < self._least_threshold or not len(rejected):
                break
            rows = rng.permutation(rejected)[:_PROPOSALS]
            # Each move is the least change of the fit that makes one row's residual 0.
            moves = unit[rows] @ root @ root.T
            moves *= (r[rows] / np.einsum("kj,kj->k", moves, whole.A[rows]))[:, None]
            thetas, thresholds = whole.refine(
                np.vstack([theta, theta - moves]), _FIRST_STEPS, threshold
            )
            # The first fit is `theta` after the same refinement, which makes the comparison fair.
            is_better = thresholds[1:] < (1 - _WORTH_MENDING) * thresholds[0]
            untried[rows[~is_better]] = False
            if is_better.any():
                thetas, thresholds = whole.refine(
                    thetas[[thresholds.argmin()]], _RANKING_STEPS, threshold
                )
                theta, threshold = thetas[0], thresholds[0]
        return Guess(self._unscaled(theta), float(threshold))

    def _unscaled(self, theta: Array) -> Array:
        """Express a fit of the scaled columns in the original ones."""
        w = theta[:-1] / self._scaling.units
        return np.append(w, theta[-1] + self._offset - self._scaling.centre @ w)
