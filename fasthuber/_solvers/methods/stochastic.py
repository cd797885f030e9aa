"""What the per-row solvers share: centred rows, epochs, and bounds on the excess."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from ..._data.design import ROW_COST, frozen
from ..._data.sampling import RowOrder
from ..._kernels import passes
from ..._kernels.jit import Array
from ..._kernels.loss import Huber
from ..linalg.hessian import DiagonalHessian
from ..numerics import ROUNDING, dot
from ..objective.gap import DualPoint
from ..objective.objective import Objective, Surrogate
from ..objective.penalty import Penalty
from ..objective.residuals import Point, Totals, block_totals, derivatives, evaluate
from .solver import Request, Solver, Step

CALL_ROWS = 1 << 16  # so that their numbers stay in the cache
_CALL_VALUES = 1 << 22  # so that Ctrl-C is heard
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


class Stochastic(Solver):
    """Kernels see columns about their means, where all rows store them, and `w` in those terms."""

    def start(self, theta: Array, request: Request, near: bool) -> Step:
        problem, blocks = self.problem, self.problem.blocks
        assert blocks.local
        blocks.check()
        X, y, weights = blocks.local
        self.X = X.row_major()
        self.table = np.zeros((X.n, 4))  # side by side, a row's values cost one cache miss
        self.table[:, 1] = (1.0 if weights is None else weights) / problem.weight
        self._moments = DiagonalHessian.of(problem.scan(_squares, problem.centre), problem.centre)
        self.columns = self._moments if problem.fit_intercept else self._moments.without_intercept()
        self.usable = self.columns.varies
        self.usable[problem.pinned] = False
        self.centre = self.columns.mean * problem.full
        self.squares = self.columns.diagonal + (self.columns.mean - self.centre) ** 2
        self.kernel_centre = frozen(self.centre) if self.centre.any() else None
        self.w = np.append(theta[:-1] * self.usable, 0.0)
        self._level = theta[-1] + dot(self.centre, theta[:-1])  # kept apart, or it eats digits
        self.table[:, 0] = y - self._level
        self.penalty: Penalty | None = None  # that the steps have been prepared for
        self.epochs = 0
        return Step(request.objective, self.evaluate(self.w, request)[0])

    def uncentred(self, w: Array) -> Array:
        return np.append(w[:-1], w[-1] - dot(self.centre, w[:-1]))

    def evaluate(
        self, w: Array, request: Request, duals: Array | None = None
    ) -> tuple[Point, float]:
        theta = self.uncentred(w)
        theta[-1] += self._level
        return evaluate(self.problem, theta, request.objective.loss, request.guess, duals)

    def model(self, objective: Objective, point: Point) -> Surrogate:
        """From what is at hand, and as if the point were the optimum."""
        gradient = np.append(-objective.penalty.gradient(point.theta[:-1]), 0.0)
        inliers = max(1 - point.totals.outlying, _LEAST_INLIERS)
        return Surrogate(point.theta, gradient, self._moments.scaled(inliers))

    def row_constants(self, scales: Array) -> Array:
        """Each row's weight times its squared norm, with `scales` as the columns' weights."""
        out = np.empty(self.X.n)

        def run(part: slice) -> None:
            passes.scaled_norms(self.X[part].rows, self.kernel_centre, scales, out[part])

        list(self.problem.blocks.pool.map(run, self.X.parts()))
        out += scales[-1]
        out *= self.table[:, 1]
        self.problem.passes += 1
        return out

    def stretches(self, order: RowOrder, most: int, batch: int = 1) -> Iterator[Array]:
        """One epoch's rows, in stretches of whole batches and about `most` rows at most."""
        size = min(most, _CALL_VALUES // (self.X.stored // self.X.n + ROW_COST))
        size = max(1, size // batch) * batch
        order.next_epoch()
        self.epochs += 1
        self.problem.passes += 1
        return (order.rows(start, min(start + size, order.n)) for start in range(0, order.n, size))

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
