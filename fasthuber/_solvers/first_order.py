"""Give solvers without a Hessian the columns' variances and a bound on the duality gap.

The gap bounds how far the objective is above its minimum. It is computed from a dual value for each
row, which must lie within the bounds of ψ, the loss's derivative. A column's part of the gap is the
square of its gradient over the ridge. The intercept has no ridge, and a column in large units next
to none. So the dual values are first balanced: moved a little, so that those gradients vanish.
"""

import numpy as np

from .._data.blocks import Block
from .._data.design import Design
from .._data.problem import Problem
from .._kernels.arrays import ROUNDING, Array, dot
from .._kernels.loss import Loss
from .._linalg.direct import SUM_ROUNDING
from .._linalg.hessian import DiagonalHessian
from .._linalg.penalty import DualPoint
from .state import Objective, Point, Surrogate
from .task import Solver, Task

# A model keeps at least this share of the curvature, however few the inliers are.
_LEAST_INLIERS = 0.01
_NO_COLUMNS = np.empty(0, np.intp)


def weighted_sum(block: Block, values: Array) -> Array:
    """Sum the rows, with a last column of ones, each times its weight and its entry of `values`."""
    return block.X.rmatvec(block.weights * values[block.part])


def _duals(block: Block, r: Array, loss: Loss, given: Array | None) -> tuple[Array, Array]:
    """Return the dual values, and the room between each and its nearer bound, from 0 to 1/2."""
    duals = np.clip(r if given is None else given[block.part], loss.low, loss.high)
    return duals, np.minimum(loss.high - duals, duals - loss.low) / (loss.high - loss.low)


def _centred_columns(X: Design, columns: Array, centre: Array) -> Array:
    """Copy a few columns, less their centre, with a last column of ones."""
    values = X.columns(columns).toarray() if len(columns) else np.empty((X.n, 0))
    return np.column_stack([values - centre, np.ones(X.n)])


def _imbalance(
    block: Block, r: Array, loss: Loss, given: Array | None, columns: Array, centre: Array
) -> tuple[Array, Array]:
    """Sum the gradient of some columns and the intercept, and their Gram matrix by room."""
    duals, room = _duals(block, r, loss, given)
    gradient, gram = np.zeros(len(columns) + 1), np.zeros((len(columns) + 1,) * 2)
    for part in block.X.chunks(len(columns), block.X.d) if len(columns) else [slice(0, len(r))]:
        values = _centred_columns(block.X[part], columns, centre)
        weighted = values.T * block.weights[part]
        gradient += weighted @ duals[part]
        gram += (weighted * room[part]) @ values
    return gradient, gram


def _balanced_sums(
    block: Block, r: Array, loss: Loss, given: Array | None, shift: Array
) -> tuple[Array, float, float]:
    """Lower each dual value by its room times its fitted value under `shift`.

    Return their gradient, their mean square, and the rows' part of the gap.
    """
    duals, room = _duals(block, r, loss, given)
    duals -= room * (block.X.matvec(shift[:-1], shift[-1]) if shift[:-1].any() else shift[-1])
    duals = np.clip(duals, loss.low, loss.high)
    weighted = block.weights * duals
    rows_gap = block.kernels.evaluate(loss, block.weights, r, duals)[0].fenchel_gap
    return block.X.rmatvec(weighted), dot(weighted, duals), rows_gap


class FirstOrder(Solver):
    """`columns` holds the columns' means and variances, and `usable` marks those that may move."""

    def __init__(self, problem: Problem, task: Task) -> None:
        super().__init__(problem, task)
        problem.blocks.check()
        self._moments = DiagonalHessian.of(problem.column_moments, problem.centre)
        self.columns = self._moments.of_model(problem.fit_intercept)
        self.usable = self.columns.varies
        self.usable[problem.pinned] = False

    def model(self, objective: Objective, point: Point) -> Surrogate:
        """Build a quadratic model from what is at hand, as if the point were the optimum."""
        gradient = np.append(-objective.penalty.gradient(point.theta[:-1]), 0.0)
        inliers = max(1 - point.totals.outlying, _LEAST_INLIERS)
        return Surrogate(point.theta, gradient, self._moments.scaled(inliers))

    def gaps(
        self, objective: Objective, point: Point, duals: Array | None, large: Array = _NO_COLUMNS
    ) -> tuple[float, float]:
        """Return the duality gap and an optimistic estimate of it, at `duals` or else at ψ.

        Those are balanced for the intercept, and under a ridge for the `large` columns.
        """
        penalty, w = objective.penalty, point.theta[:-1]
        shift = self._shift(objective, point, duals, large)
        gradient, squares, rows_gap = point.sum(_balanced_sums, objective.loss, duals, shift)
        self.problem.blocks.passes += 1 + 2 * bool(len(large))
        mean, variances = self.columns.mean, self.columns.diagonal
        level = gradient[-1] * self.problem.fit_intercept
        gradient = gradient[:-1] - mean * level

        # A gradient that is only rounding error is charged at its column's own variance.
        rounding = ROUNDING * (squares * (self.problem.count + 256)) ** 0.5
        is_rounding = np.abs(gradient + penalty.gradient(w)) <= rounding * (
            np.sqrt(variances) + np.abs(mean)
        )
        least = np.where(is_rounding & penalty.smooth, variances, ROUNDING**2 * variances)
        least = np.where(self.usable, np.maximum(least, penalty.curvature), np.inf)
        dual = DualPoint(gradient, least, variances)
        rows_gap += level**2 / 2
        # The estimate counts on each column's whole variance as curvature, which a bound can't.
        hopeful = dual._replace(convexity=np.maximum(least, variances))
        # The dual values may have had too little room to move.
        is_balanced = abs(level) <= SUM_ROUNDING * squares**0.5
        bound = dual.gap(penalty, w, rows_gap) if is_balanced else np.inf
        return bound, hopeful.gap(penalty, w, rows_gap)

    def _shift(
        self, objective: Objective, point: Point, duals: Array | None, large: Array
    ) -> Array:
        """Find the theta with which `_balanced_sums` balances the dual values."""
        ridge, mean = objective.penalty.curvature, self.columns.mean[large]
        gradient, gram = point.sum(_imbalance, objective.loss, duals, large, mean)
        gradient[:-1] += ridge * point.theta[large]
        if not self.problem.fit_intercept:
            gradient[-1] = gram[-1] = gram[:, -1] = 0.0
        units = np.sqrt(np.where(gram.diagonal() > 0, gram.diagonal(), 1.0))
        found = np.linalg.lstsq(gram / units / units[:, None], gradient / units)[0] / units
        shift = np.zeros(self.problem.d + 1)
        shift[large], shift[-1] = found[:-1], found[-1] - dot(mean, found[:-1])
        return shift
