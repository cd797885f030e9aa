"""Fits over a falling grid of penalties, and their losses on held-out rows."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from .._data.blocks import Block
from .._data.inputs import Data
from .._data.matrix import BLOCK_VALUES
from .._data.median import Histogram, median
from .._kernels import loss
from .._kernels.jit import Array
from .curvature import Curvature, moments
from .fit import Fit
from .penalty import Penalty
from .problem import MAD_TO_SD, Problem, State
from .solver import Settings
from .threshold import Threshold

_SCALE_ROWS = 100_000  # the most held-out rows, over all folds, that set the shared threshold


def _null_sums(block: Block, state: State, delta: float, centre: Array) -> Any:
    forces = state.s * np.clip(state.r, -delta, delta)
    gradient = np.append(block.X.pull_back(forces), forces.sum())
    return gradient, moments(block.X, centre, state.s, False)


def grid(problem: Problem, threshold: Threshold, shape: Penalty, count: int) -> Array:
    """From a penalty that leaves (almost) no coefficient, to one that hardly acts.

    `shape` is the penalty at `alpha=1`.
    """
    with np.errstate(over="ignore"):
        null = Fit(problem, threshold, Settings("newton", tol=1e-8)).run(Penalty(l1=1e250))
    probe = problem.move_to(null.theta, null.delta, None)
    gradient, sums = problem.blocks.sum(_null_sums, null.delta, problem.centre)
    columns = Curvature.of(sums, problem.centre)
    columns = columns if problem.fit_intercept else columns.about_origin()
    variances, n = columns.scatter[columns.scatter > 0], max(problem.weight, problem.blocks.n)
    if not len(variances):
        return np.geomspace(1.0, 1e-3, count)
    tall, typical = n > 2 * len(variances), float(np.median(variances))
    pull = columns.mean * gradient[-1] - gradient[:-1]
    strongest = pull.max() if shape.positive and pull.max() > 0 else np.abs(pull).max()
    # Ridge is at its best near the total variance over n times the signal-to-noise ratio.
    top = 10 * variances.sum()
    bottom = min(variances.sum(), typical * len(variances)) / n / (100 if tall else 10)
    if tall:  # a dense column in small units must get its turn too
        faintest = np.min(columns.scatter[problem.full & (columns.scatter > 0)], initial=typical)
        typical, bottom = faintest, min(bottom, faintest / 100)
    if shape.l1 and strongest > 0:
        noise = (probe.squares * typical / n) ** 0.5  # the pull of a column that doesn't matter
        top = 1.001 * strongest / shape.l1
        lasso = min(top / 1000, noise / 30 / shape.l1) if tall else top / 100
        bottom = min(lasso, bottom / shape.l2) if shape.l2 else lasso
    return np.geomspace(top, bottom, count)


class Fold(NamedTuple):
    """Held-out rows of positive weight, and the fits that didn't see them: a column each."""

    rows: Array
    thetas: Array
    deltas: Array

    def predictions(self, data: Data, every: int = 1) -> Iterator[tuple[Array, Array, Array]]:
        """Predictions (a row for each fit), targets and weights, in batches."""
        X, y, weights = data
        size = max(BLOCK_VALUES // (X.stored // X.n + self.thetas.shape[1]), 1)
        for start in range(0, len(self.rows), size * every):
            rows = self.rows[start : start + size * every : every]
            fitted = np.ascontiguousarray((X.take(rows) @ self.thetas[:-1] + self.thetas[-1]).T)
            yield fitted, y[rows], np.ones(len(rows)) if weights is None else weights[rows]


def shared_scale(data: Data, folds: list[Fold]) -> float:
    """The least, over the fits, of the scale of their pooled out-of-fold residuals."""
    every = sum(len(fold.rows) for fold in folds) // _SCALE_ROWS + 1
    batches = [batch for fold in folds for batch in fold.predictions(data, every)]
    fitted, y, weights = (np.concatenate(parts, axis=-1) for parts in zip(*batches, strict=True))

    def middle(sizes: Array) -> float:
        def zoom(*window: float) -> Histogram:
            return Histogram(sizes, weights, *window)

        return median(zoom(0.0, float(sizes.max())), zoom, 0.0)

    sizes = [middle(np.abs(row - y)) for row in fitted]
    return min((size for size in sizes if size > 0), default=0.0) / MAD_TO_SD


def held_out_loss(data: Data, fold: Fold, delta: float) -> tuple[Array, Array]:
    """Each fit's mean loss; and the same less the last fit's, which no gross outlier swallows."""
    losses, rises, total = np.zeros(fold.thetas.shape[1]), np.zeros(fold.thetas.shape[1]), 0.0
    for fitted, y, weights in fold.predictions(data):
        last, total = fitted[-1] - y, total + weights.sum()
        losses += [loss.total_loss(row - y, weights, delta) for row in fitted]
        rises += [loss.total_rise(last, row - fitted[-1], 1.0, weights, delta) for row in fitted]
    return losses / total, rises / total
