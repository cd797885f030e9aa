"""A start for the S-estimate, from a random search on a few dense rows: see `fast_s.py`.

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
_SMALL_FACTOR = 4  # So it gets this many times more of them.
_FIRST_STEPS = 2  # Every start is refined for this many steps, which is enough to rank it.
_LAST_STEPS = 200  # The best starts are refined for up to this many, which is enough to settle.
_RANKING_STEPS = 10  # The best starts are ranked again after this many steps.
_POLISHED = 4  # Only this many of them then go on, since the order seldom changes later.
_GROUP_ROWS = 400  # A group of starts runs on this many rows, as in lmrob.
_ROWS_PER_COLUMN = 10  # With many columns, it runs on this many rows for each instead.
# A row may propose a change of the fit if it lies this many thresholds off it, which the final loss
# would nearly reject.
_REJECTED = 2.0
# Its leverage must also be this many times the mean, as a rare direction's rows have.
_RARE_LEVERAGE = 2.0
_RARE_WEIGHT = 1e-5  # Such rows count this much in the size of a proposal's change.
_PROPOSALS = 16  # A round tries this many rows' proposals, and mends one direction.
_ROUNDS_PER_COLUMN = 3  # There are at most this many rounds for each column.
_WORTH_MENDING = 1e-5  # A proposal must lower the scale by this share.
_DIFFERENT = 0.25  # Fits that differ by this many thresholds, on average, are different minima.
_HUBER_OPTIONS = Options("newton", tol=1e-4, max_iter=20, certified=False)  # It is only a start.


def sample_rows(columns: int) -> int:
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
    problem = Problem(LocalBlocks(Data(dense_design(A), y, weights), Pool(), large=False), False)
    return solve(Task(problem, MedianRule(1.345), Penalty(), _HUBER_OPTIONS)).theta[:-1]


class RandomSearch:
    """Columns are scaled to a typical size of 1, so that a new direction can be told."""

    def __init__(self, sample: Data, intercept: bool, share: float, least: float) -> None:
        """See `SearchRows` for `share` and `least`."""
        values = sample.X.toarray()
        weights = np.ones(sample.X.n) if sample.weights is None else sample.weights
        centre = np.median(values, axis=0).astype(np.float64) if intercept else np.zeros(sample.X.d)
        units = typical_sizes(values - centre)
        self._scaling = Scaling(np.arange(sample.X.d), centre, units, intercept)
        self._offset = weighted_median(sample.y, weights) if intercept else 0.0
        self._share, self._least = share, least
        self._whole = SearchRows(
            self._scaling.apply(sample.X), sample.y - self._offset, weights, share, least
        )

    def minima(self, seed: int, pool: Pool) -> list[Guess]:
        """The different minima that were found, with their thresholds. The best comes first."""
        whole, seeds = self._whole, np.random.default_rng(seed).integers(1, 2**62, _GROUPS)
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
        return self._unscaled(self._central)

    @cached_property
    def _central(self) -> Array:
        """With many columns, the rows nearest to the centre are the likeliest clean start."""
        whole = self._whole
        distances = np.square(whole.A).sum(axis=1)
        return _huber_start(
            whole.A,
            whole.y,
            whole.weights * (distances <= weighted_median(distances, whole.weights)),
        )

    def _group(self, seed: int) -> Array:
        """The best few of one group's starts."""
        rows, (n, size) = self._whole, self._whole.A.shape
        count = STARTS // _GROUPS * (_SMALL_FACTOR if n <= _SMALL_ROWS else 1)
        if n > 2 * (own := max(_GROUP_ROWS, _ROWS_PER_COLUMN * size)):
            chosen = spread_rows(n, own, seed)
            rows = SearchRows(
                rows.A[chosen], rows.y[chosen], rows.weights[chosen], self._share, self._least
            )
        thetas, thresholds = rows.refine(
            rows.draw_starts(count, np.random.default_rng(seed)), _FIRST_STEPS
        )
        return thetas[np.argsort(thresholds, kind="stable")[:_KEPT]]

    def _different(self, thetas: Array, thresholds: Array) -> list[int]:
        """The best fit in each minimum, best first."""
        fitted, weights = thetas @ self._whole.A.T, self._whole.weights
        chosen: list[int] = []
        for k in np.argsort(thresholds, kind="stable").tolist():
            if all(are_different(fitted[j] - fitted[k], weights, thresholds[k]) for j in chosen):
                chosen.append(k)
        return chosen

    def mended(self, start: Guess, seed: int) -> Guess:
        """A minimum that no rejected row of a rare direction can improve."""
        w, threshold, rng = start.theta[:-1], start.delta, np.random.default_rng(seed)
        theta = np.append(
            w * self._scaling.units, start.theta[-1] + self._scaling.centre @ w - self._offset
        )
        whole, unit = self._whole, unit_rows(self._whole.A)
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
            if threshold < self._least or not len(rejected):
                break
            rows = rng.permutation(rejected)[:_PROPOSALS]
            moves = unit[rows] @ root @ root.T
            moves *= (r[rows] / np.einsum("kj,kj->k", moves, whole.A[rows]))[:, None]
            thetas, thresholds = whole.refine(
                np.vstack([theta, theta - moves]), _FIRST_STEPS, threshold
            )
            is_better = thresholds[1:] < (1 - _WORTH_MENDING) * thresholds[0]
            untried[rows[~is_better]] = False
            if is_better.any():
                thetas, thresholds = whole.refine(
                    thetas[[thresholds.argmin()]], _RANKING_STEPS, threshold
                )
                theta, threshold = thetas[0], thresholds[0]
        return Guess(self._unscaled(theta), float(threshold))

    def _unscaled(self, theta: Array) -> Array:
        w = theta[:-1] / self._scaling.units
        return np.append(w, theta[-1] + self._offset - self._scaling.centre @ w)
