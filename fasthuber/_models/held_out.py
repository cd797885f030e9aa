"""Compute the cross-validation losses of a path's fits.

Predictions are clipped, so that one bad value in X can't decide which fit wins. The scale of the
pooled out-of-fold residuals gives all fits one threshold, so their losses can be compared.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from .._data.blocks import Block
from .._data.design import BLOCK_VALUES
from .._data.inputs import Data
from .._kernels.arrays import Array, weighted_median
from .._kernels.loss import Huber, Loss
from .._solvers.problem import Problem
from .._solvers.scale.rule import GAUSSIAN_MAD
from .._solvers.state import State

# At most this many held-out rows set the shared threshold. They give it to under 1%.
_SCALE_ROWS = 100_000
# A prediction is clipped to `centre ± _CLIPPING_FACTOR · (spread + |y − centre|)`, where the centre
# is the median target, or 0 without an intercept. Only a bad value in X puts it so far out.
_CLIPPING_FACTOR = 10
# A path has passed its best penalty once two fits in a row have this multiple of its least loss.
_PLAINLY_WORSE = 1.003


class Fold(NamedTuple):
    """Holds the held-out rows of positive weight, and the path that was fitted without them.

    Each fit has a column of `thetas`, a threshold in `deltas` and a scale in `scales`.
    """

    rows: Array
    thetas: Array
    deltas: Array
    scales: Array

    def predictions(self, problem: Problem, every: int = 1) -> Iterator[tuple[Array, Array, Array]]:
        """Yield predictions (a row for each fit), targets and weights, in batches.

        One row in `every` is used. Huber's loss is unbounded, so one extreme prediction could
        decide the comparison. It is clipped, to where it still costs more than any usual error.
        """
        data: Data = problem.blocks.local  # type: ignore[assignment]
        values_per_row = data.X.stored // data.X.n + self.thetas.shape[1]
        batch_rows = max(BLOCK_VALUES // values_per_row, 1)
        centre = problem.median_target if problem.fit_intercept else 0.0
        spread = problem.target_spread + abs(problem.median_target - centre)
        for start in range(0, len(self.rows), batch_rows * every):
            X, y, weights = data.take(self.rows[start : start + batch_rows * every : every])
            farthest = _CLIPPING_FACTOR * (spread + np.abs(y - centre))
            fitted = np.clip(X.matmat(self.thetas).T, centre - farthest, centre + farthest)
            yield np.ascontiguousarray(fitted), y, np.ones(len(y)) if weights is None else weights

    def first(self, count: int) -> "Fold":
        return Fold(self.rows, self.thetas[:, :count], self.deltas[:count], self.scales[:count])


def _all_residuals(_block: Block, r: Array) -> list[Array]:
    return [r]


class Watch:
    """Follows a fold's held-out loss along its path, to tell when the best penalty has passed."""

    def __init__(self, rows: Array, weights: Array | None) -> None:
        self._rows, self._weights = rows, None if weights is None else weights[rows]
        self._losses: list[float] = []
        self._delta = 0.0

    def is_past_best(self, state: State) -> bool:
        """Held-out rows have no weight in the fit, so their residuals come with its own."""
        self._delta = self._delta or state.delta  # All fits are judged at the first threshold.
        r = np.concatenate(state.point.sum(_all_residuals))[self._rows]
        farthest = _CLIPPING_FACTOR * self._delta
        losses = Huber(-self._delta, self._delta).value(np.clip(r, -farthest, farthest))
        self._losses.append(float(np.average(losses, weights=self._weights)))
        return min(self._losses[-2:]) > _PLAINLY_WORSE * min(self._losses)


def shared_scale(problem: Problem, folds: list[Fold]) -> float:
    """For each fit, estimate σ from the median absolute residual over all folds.

    Return the smallest positive estimate, or 0 if there is none.
    """
    every = sum(len(fold.rows) for fold in folds) // _SCALE_ROWS + 1
    batches = [batch for fold in folds for batch in fold.predictions(problem, every)]
    fitted, y, weights = (np.concatenate(parts, axis=-1) for parts in zip(*batches, strict=True))
    medians = [weighted_median(np.abs(row - y), weights) for row in fitted]
    return min((median for median in medians if median > 0), default=0.0) / GAUSSIAN_MAD


def held_out_loss(problem: Problem, fold: Fold, loss: Loss) -> tuple[Array, Array]:
    """Return each fit's mean loss, and its difference from the last fit's. The differences are
    taken row by row, so that a gross outlier can't round them away.
    """
    losses = np.zeros(len(fold.deltas))
    differences = np.zeros(len(fold.deltas))
    total_weight = 0.0
    for fitted, y, weights in fold.predictions(problem):
        last_residuals = fitted[-1] - y
        total_weight = total_weight + weights.sum()
        losses += [problem.kernels.total_loss(loss, weights, row - y) for row in fitted]
        differences += [
            problem.kernels.total_difference(loss, weights, last_residuals, row - fitted[-1])
            for row in fitted
        ]
    return losses / total_weight, differences / total_weight
