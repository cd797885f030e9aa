"""What solvers without a Hessian share: the columns' variances, and bounds on the excess."""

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
    """The dual values, and the room between each and its nearer bound."""
    duals = loss.derivative(r if given is None else np.ascontiguousarray(given[block.part]))
    return duals, np.minimum(loss.high - duals, duals - loss.low)


def _room(block: Block, r: Array, *dual_values: Any) -> tuple[float, float]:
    duals, room = _duals(block, r, *dual_values)
    return dot(block.weights, duals), dot(block.weights, room)


def _balance(block: Block, r: Array, loss: Huber, given: Array | None, shift: float) -> Any:
    duals, room = _duals(block, r, loss, given)
    duals -= shift * room
    return block.X.rmatvec(block.weights * duals), block_totals(block, r, duals, loss, None)[0]


class FirstOrder(Solver):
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
        """The duality gap at these dual values, or else at ψ; and an optimistic estimate.

        A free intercept needs dual values that sum to 0, so each gives up a share of the room
        between it and its bound.
        """
        dual_values, penalty, w = (objective.loss, duals), objective.penalty, point.theta[:-1]
        total, room = point.sum(_room, *dual_values) if self.problem.fit_intercept else (0, 0)
        balanced = abs(total) <= room
        gradient, sums = point.sum(
            _balance, *dual_values, total / room if room and balanced else 0.0
        )
        self.problem.blocks.passes += 1
        variances, rows = self.columns.diagonal, float(sums[4])  # the Fenchel gap
        least = np.where(
            self.usable, np.maximum(ROUNDING**2 * variances, penalty.curvature), np.inf
        )
        dual = DualPoint(gradient[:-1] - self.columns.mean * gradient[-1], least, variances)
        estimate = dual._replace(convexity=np.maximum(least, variances)).gap(penalty, w, rows)
        if not balanced:
            return np.inf, estimate + total**2 / 2
        return dual.gap(penalty, w, rows), estimate
