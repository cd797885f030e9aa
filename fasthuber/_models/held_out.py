"""The losses of a path's fits on rows that they did not see."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from .._data.design import BLOCK_VALUES
from .._data.inputs import Data
from .._kernels.arrays import Array, weighted_median
from .._kernels.loss import Loss
from .._solvers.problem import Problem
from .._solvers.scale.rule import MAD_TO_SD

_SCALE_ROWS = 100_000  # At most this many held-out rows, over all folds, set the shared threshold.
_WILD = 10  # A prediction this many times farther out than its target comes from a bad value in X.


class Fold(NamedTuple):
    """Held-out rows of positive weight, and the fits that didn't see them: a column each."""

    rows: Array
    thetas: Array
    deltas: Array
    scales: Array

    def predictions(self, problem: Problem, every: int = 1) -> Iterator[tuple[Array, Array, Array]]:
        """Predictions (a row for each fit), targets and weights, in batches.

        Huber's loss bounds a row's slope and not its loss, so one wild prediction could decide
        the comparison. It is drawn in, to where it still costs more than any usual error.
        """
        data: Data = problem.blocks.local  # type: ignore[assignment]
        size = max(BLOCK_VALUES // (data.X.stored // data.X.n + self.thetas.shape[1]), 1)
        level = problem.median_target if problem.fit_intercept else 0.0
        spread = problem.target_spread + abs(problem.median_target - level)
        for start in range(0, len(self.rows), size * every):
            X, y, weights = data.take(self.rows[start : start + size * every : every])
            farthest = _WILD * (spread + np.abs(y - level))
            fitted = np.clip(X.matmat(self.thetas).T, level - farthest, level + farthest)
            yield np.ascontiguousarray(fitted), y, np.ones(len(y)) if weights is None else weights


def shared_scale(problem: Problem, folds: list[Fold]) -> float:
    """The least, over the fits, of the scale of their pooled out-of-fold residuals."""
    every = sum(len(fold.rows) for fold in folds) // _SCALE_ROWS + 1
    batches = [batch for fold in folds for batch in fold.predictions(problem, every)]
    fitted, y, weights = (np.concatenate(parts, axis=-1) for parts in zip(*batches, strict=True))
    sizes = [weighted_median(np.abs(row - y), weights) for row in fitted]
    return min((size for size in sizes if size > 0), default=0.0) / MAD_TO_SD


def held_out_loss(problem: Problem, fold: Fold, loss: Loss) -> tuple[Array, Array]:
    """Each fit's mean loss; and the same less the last fit's, which no gross outlier swallows."""
    losses, differences, total = np.zeros(len(fold.deltas)), np.zeros(len(fold.deltas)), 0.0
    for fitted, y, weights in fold.predictions(problem):
        last, total = fitted[-1] - y, total + weights.sum()
        losses += [problem.kernels.total_loss(loss, weights, row - y) for row in fitted]
        differences += [
            problem.kernels.total_difference(loss, weights, last, row - fitted[-1])
            for row in fitted
        ]
    return losses / total, differences / total
