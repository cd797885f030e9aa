"""Give solvers without a Hessian the columns' variances and a bound on the duality gap.

The gap bounds how far the objective is above its minimum. It is computed from a dual value for each
row, which must lie within the bounds of ψ, the residual clipped to the threshold.
"""

from typing import Any

import numpy as np

from ..._data.blocks import Block
from ..._kernels.arrays import Array, dot
from ..._kernels.loss import Huber
from ..._linalg.gap import DualPoint
from ..._linalg.hessian import DiagonalHessian
from ..._linalg.numerics import ROUNDING
from ..objective import Objective, Surrogate
from ..point import Point, block_totals
from ..task import Task
from .solver import Solver

# A model keeps at least this share of the curvature, however few the inliers are.
_LEAST_INLIERS = 0.01


def _duals(block: Block, r: Array, loss: Huber, given: Array | None) -> tuple[Array, Array]:
    """Return the dual values, and the room between each and its nearer bound."""
    duals = loss.derivative(r if given is None else np.ascontiguousarray(given[block.part]))
    return duals, np.minimum(loss.high - duals, duals - loss.low)


def _sum_duals_and_room(block: Block, r: Array, *loss_and_duals: Any) -> tuple[float, float]:
    duals, room = _duals(block, r, *loss_and_duals)
    return dot(block.weights, duals), dot(block.weights, room)


def _balance(block: Block, r: Array, loss: Huber, given: Array | None, shift: float) -> Any:
    """Lower each dual value by `shift` times its room, and return their gradient and sums."""
    duals, room = _duals(block, r, loss, given)
    duals -= shift * room
    return block.X.rmatvec(block.weights * duals), block_totals(block, r, duals, loss, None)[0]


class FirstOrder(Solver):
    """`columns` holds the columns' means and variances, and `usable` marks those that may move."""

    def __init__(self, task: Task) -> None:
        super().__init__(task)
        problem = task.problem
        problem.blocks.check()
        self._moments = DiagonalHessian.of(problem.column_moments, problem.centre)
        self.columns = self._moments if problem.fit_intercept else self._moments.without_intercept()
        self.usable = self.columns.varies
        self.usable[problem.pinned] = False

    def model(self, objective: Objective, point: Point) -> Surrogate:
        """Build a quadratic model from what is at hand, as if the point were the optimum."""
        gradient = np.append(-objective.penalty.gradient(point.theta[:-1]), 0.0)
        inliers = max(1 - point.outlying, _LEAST_INLIERS)
        return Surrogate(point.theta, gradient, self._moments.scaled(inliers))

    def gaps(self, objective: Objective, point: Point, duals: Array | None) -> tuple[float, float]:
        """Return the duality gap and an optimistic estimate of it, at `duals` or else at ψ.

        A free intercept needs dual values that sum to 0, so each gives up a share of the room
        between it and its bound. If there is too little room, the gap is infinite.
        """
        loss_and_duals = objective.loss, duals
        penalty, w = objective.penalty, point.theta[:-1]
        total, room = (
            point.sum(_sum_duals_and_room, *loss_and_duals)
            if self.problem.fit_intercept
            else (0, 0)
        )
        balanced = abs(total) <= room
        shift = total / room if room and balanced else 0.0
        gradient, sums = point.sum(_balance, *loss_and_duals, shift)
        self.problem.blocks.passes += 1
        variances = self.columns.diagonal
        rows_gap = float(sums[4])  # the rows' part of the duality gap
        least_curvature = np.where(
            self.usable, np.maximum(ROUNDING**2 * variances, penalty.curvature), np.inf
        )
        dual = DualPoint(
            gradient[:-1] - self.columns.mean * gradient[-1], least_curvature, variances
        )
        # The estimate counts on each column's whole variance as curvature, which a bound can't.
        estimate = dual._replace(convexity=np.maximum(least_curvature, variances)).gap(
            penalty, w, rows_gap
        )
        if not balanced:
            return np.inf, estimate + total**2 / 2
        return dual.gap(penalty, w, rows_gap), estimate
