"""What solvers without a Hessian share: the columns' variances, and bounds on the excess."""

from typing import Any

import numpy as np

from ..._kernels.jit import Array
from ..._kernels.loss import Huber
from ..linalg.hessian import DiagonalHessian
from ..numerics import ROUNDING, dot
from ..objective.gap import DualPoint
from ..objective.objective import Objective, Surrogate
from ..objective.residuals import Point, Totals, block_totals, derivatives
from ..problem import Problem
from .solver import Settings, Solver

_LEAST_INLIERS = 0.01  # the share of the curvature that a model keeps in any case


def _squares(block: Any, _: Any, centre: Array) -> Array:
    return block.X.sandwich_diagonal(centre, block.weights)


def _duals(block: Any, r: Array, loss: Huber, given: Array | None) -> tuple[Array, Array]:
    """The dual values, and the room between each and its nearer bound."""
    duals = derivatives(loss, r if given is None else np.ascontiguousarray(given[block.part]))
    return duals, np.minimum(loss.high - duals, duals - loss.low)


def _room(block: Any, r: Array, *how: Any) -> tuple[float, float]:
    duals, room = _duals(block, r, *how)
    return dot(block.weights, duals), dot(block.weights, room)


def _balance(block: Any, r: Array, loss: Huber, given: Array | None, shift: float) -> Any:
    duals, room = _duals(block, r, loss, given)
    duals -= shift * room
    return block.X.rmatvec(block.weights * duals), block_totals(block, r, duals, loss, None)[0]


class FirstOrder(Solver):
    def __init__(self, problem: Problem, settings: Settings) -> None:
        super().__init__(problem, settings)
        problem.blocks.check()
        self._moments = DiagonalHessian.of(problem.scan(_squares, problem.centre), problem.centre)
        self.columns = self._moments if problem.fit_intercept else self._moments.without_intercept()
        self.usable = self.columns.varies
        self.usable[problem.pinned] = False

    def model(self, objective: Objective, point: Point) -> Surrogate:
        """From what is at hand, and as if the point were the optimum."""
        gradient = np.append(-objective.penalty.gradient(point.theta[:-1]), 0.0)
        inliers = max(1 - point.totals.outlying, _LEAST_INLIERS)
        return Surrogate(point.theta, gradient, self._moments.scaled(inliers))

    def gaps(self, objective: Objective, point: Point, duals: Array | None) -> tuple[float, float]:
        """The duality gap at these dual values, or else at ψ; and an optimistic estimate.

        A free intercept needs dual values that sum to 0, so each gives up a share of the room
        between it and its bound.
        """
        how, penalty, w = (objective.loss, duals), objective.penalty, point.theta[:-1]
        total, room = point.residuals.sum(_room, *how) if self.problem.fit_intercept else (0, 0)
        balanced = abs(total) <= room
        gradient, sums = point.residuals.sum(
            _balance, *how, total / room if room and balanced else 0.0
        )
        self.problem.passes += 1
        variances, rows = self.columns.diagonal, float(sums[len(Totals._fields)])
        least = np.where(
            self.usable, np.maximum(ROUNDING**2 * variances, penalty.curvature), np.inf
        )
        dual = DualPoint(gradient[:-1] - self.columns.mean * gradient[-1], least, variances)
        estimate = dual._replace(convexity=np.maximum(least, variances)).gap(penalty, w, rows)
        return (
            (dual.gap(penalty, w, rows), estimate)
            if balanced
            else (np.inf, estimate + total**2 / 2)
        )
