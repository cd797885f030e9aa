"""Centre the columns and divide epochs into kernel calls, for solvers that step row by row."""

from collections.abc import Iterator

import numpy as np

from .._data.design import ROW_COST
from .._kernels.arrays import Array, dot, frozen
from .._kernels.backend import compiled_kernels
from .._linalg.penalty import Penalty
from .._solvers.first_order import FirstOrder
from .._solvers.state import Point, State, evaluate
from .._solvers.task import Goal
from .samplers import RowOrder

# A kernel call takes at most this many rows, so that their numbers stay in the cache.
CALL_ROWS = 1 << 16
_CALL_VALUES = 1 << 22  # It reads at most this many values, so that Ctrl-C acts quickly.
_TARGET, _WEIGHT = range(2)  # Every kernel's `table` begins with these columns.


class Stochastic(FirstOrder):
    """Kernels see a column about its mean if every row stores it, and uncentred otherwise.

    `w` holds the coefficients of those columns, and then the change of the intercept since `start`.
    """

    def start(self, theta: Array, goal: Goal, near: bool) -> State:
        problem = self.problem
        X, y, weights, _ = problem.local
        self.X = X.row_major()
        self.kernels = compiled_kernels()
        # A row's four values lie side by side, so they cost one cache miss.
        self.table = np.zeros((X.n, 4))
        self.table[:, _WEIGHT] = (1.0 if weights is None else weights) / problem.weight
        self.centre = self.columns.mean * problem.always_stored
        self.squares = self.columns.diagonal + (self.columns.mean - self.centre) ** 2
        self.kernel_centre = frozen(self.centre) if self.centre.any() else None
        self.w = np.append(theta[:-1] * self.usable, 0.0)
        # The first intercept is taken out of the targets, since a large one would cost digits.
        self._first_intercept = theta[-1] + dot(self.centre, theta[:-1])
        self.table[:, _TARGET] = y - self._first_intercept
        self.penalty: Penalty | None = None  # the penalty that the steps were prepared for
        self.epochs = 0
        return State(goal.objective, self.evaluate(self.w, goal))

    def uncentred(self, w: Array) -> Array:
        return np.append(w[:-1], w[-1] - dot(self.centre, w[:-1]))

    def evaluate(self, w: Array, goal: Goal, duals: Array | None = None) -> Point:
        theta = self.uncentred(w)
        theta[-1] += self._first_intercept
        return evaluate(self.problem, theta, goal.objective.loss, goal.expected_median, duals)

    def row_constants(self, scales: Array) -> Array:
        """Return each row's weight times its squared norm, with `scales` weighting the columns."""
        out = np.empty(self.X.n)

        def run(part: slice) -> None:
            out[part] = self.X[part].squared_norms(self.kernel_centre, scales)

        list(self.problem.blocks.pool.map(run, self.X.parts()))
        out += scales[-1]
        out *= self.table[:, _WEIGHT]
        self.problem.blocks.passes += 1
        return out

    def stretches(self, order: RowOrder, most_rows: int, batch: int = 1) -> Iterator[Array]:
        """Return an epoch's rows in stretches of whole batches, one for each call.

        A stretch has at most `most_rows` rows, unless a single batch is longer.
        """
        length = min(most_rows, _CALL_VALUES // (self.X.stored // self.X.n + ROW_COST))
        length = max(1, length // batch) * batch
        self.epochs += 1
        self.problem.blocks.passes += order.n / self.X.n
        return (
            order.rows(start, min(start + length, order.n)) for start in range(0, order.n, length)
        )
