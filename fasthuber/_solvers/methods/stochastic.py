"""What the per-row solvers share: centred rows, and epochs."""

from collections.abc import Iterator

import numpy as np

from ..._data.design import ROW_COST
from ..._data.sampling import RowOrder
from ..._kernels.arrays import Array, dot, frozen
from ..._kernels.backend import compiled_kernels
from ..._linalg.penalty import Penalty
from ..point import Point, evaluate
from ..state import State
from ..task import Goal
from .first_order import FirstOrder

# A kernel call takes at most this many rows, so that their numbers stay in the cache.
CALL_ROWS = 1 << 16
_CALL_VALUES = 1 << 22  # It reads at most this many values, so that Ctrl-C acts quickly.


class Stochastic(FirstOrder):
    """Kernels see columns about their means, where all rows store them, and `w` in those terms."""

    def start(self, theta: Array, goal: Goal, near: bool) -> State:
        problem, blocks = self.problem, self.problem.blocks
        assert blocks.local
        X, y, weights = blocks.local
        self.X = X.row_major()
        self.kernels = compiled_kernels()
        self.table = np.zeros((X.n, 4))  # Side by side, a row's values cost one cache miss.
        self.table[:, 1] = (1.0 if weights is None else weights) / problem.weight
        self.centre = self.columns.mean * problem.always_stored
        self.squares = self.columns.diagonal + (self.columns.mean - self.centre) ** 2
        self.kernel_centre = frozen(self.centre) if self.centre.any() else None
        self.w = np.append(theta[:-1] * self.usable, 0.0)
        self._level = theta[-1] + dot(self.centre, theta[:-1])  # kept apart, or it eats digits
        self.table[:, 0] = y - self._level
        self.penalty: Penalty | None = None  # that the steps have been prepared for
        self.epochs = 0
        return State(goal.objective, self.evaluate(self.w, goal))

    def uncentred(self, w: Array) -> Array:
        return np.append(w[:-1], w[-1] - dot(self.centre, w[:-1]))

    def evaluate(self, w: Array, goal: Goal, duals: Array | None = None) -> Point:
        theta = self.uncentred(w)
        theta[-1] += self._level
        return evaluate(self.problem, theta, goal.objective.loss, goal.expected_median, duals)

    def row_constants(self, scales: Array) -> Array:
        """Each row's weight times its squared norm, with `scales` as the columns' weights."""
        out = np.empty(self.X.n)

        def run(part: slice) -> None:
            out[part] = self.X[part].squared_norms(self.kernel_centre, scales)

        list(self.problem.blocks.pool.map(run, self.X.parts()))
        out += scales[-1]
        out *= self.table[:, 1]
        self.problem.blocks.passes += 1
        return out

    def stretches(self, order: RowOrder, most: int, batch: int = 1) -> Iterator[Array]:
        """One epoch's rows, in stretches of whole batches and about `most` rows at most."""
        size = min(most, _CALL_VALUES // (self.X.stored // self.X.n + ROW_COST))
        size = max(1, size // batch) * batch
        order.next_epoch()
        self.epochs += 1
        self.problem.blocks.passes += 1
        return (order.rows(start, min(start + size, order.n)) for start in range(0, order.n, size))
