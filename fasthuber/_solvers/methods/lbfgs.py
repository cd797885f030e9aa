"""Fit a ridge on tall sparse data by L-BFGS (Liu and Nocedal, 1989) on centred, scaled columns.

A step is one pass in storage order, which threads share. A new threshold changes only the outliers'
gradient, and a new penalty none of the rows', so the stored steps stay valid across both. The line
search reads nothing: the next step starts where the slope, interpolated along the last step, is 0.
On a quadratic that is exact, and gives the iterates of conjugate gradients.
"""

from collections import deque
from typing import Any, NamedTuple

import numpy as np

from ..._data.blocks import Block
from ..._kernels.arrays import Array, dot
from ..._kernels.loss import Loss
from ..monitor import Patience
from ..objective import Objective
from ..point import Point, block_totals, stationary_line
from ..state import State
from ..task import Goal
from .first_order import FirstOrder

_MEMORY = 5  # It remembers this many steps. More cost more than they save.
_INLIER_CURVATURE_SHARE = 0.7  # The inliers hold about this share of each column's curvature.
# The first step has this share of its full length, since a diagonal understates the curvature.
_FIRST_LENGTH = 0.5
_LONGEST_EXTRAPOLATION = 2.0  # The gradient is extrapolated to at most this multiple of a step.


class _Pair(NamedTuple):
    """A step, and the change of the objective's gradient along it."""

    move: Array
    change: Array
    curvature: float  # their product


def _read(
    block: Block, _state: Any, theta: Array, loss: Loss, expected_median: float | None
) -> Any:
    gradient, r = block.kernels.gradient_pass(block.X, block.y, block.weights, theta, loss)
    return (gradient, block_totals(block, r, None, loss, expected_median)), stationary_line(r)


def _outliers_change(block: Block, r: Array, old: Loss, new: Loss) -> Array:
    return block.X.rmatvec(block.weights * (new.derivative(r) - old.derivative(r)))


class Lbfgs(FirstOrder):
    """The last entry of a move or a gradient is for the fit at the columns' means.

    Only `_theta` holds the intercept itself.
    """

    name = "newton"
    patience = Patience(trial=3, budget=35)  # Another solver would cost about 35 passes.

    def start(self, theta: Array, goal: Goal, near: bool) -> State:
        self._pairs: deque[_Pair] = deque(maxlen=_MEMORY)
        self._objective = goal.objective
        self._theta = np.append(theta[:-1] * self.usable, theta[-1])
        self._theta[-1] += dot(self.columns.mean, theta[:-1] - self._theta[:-1])
        self._point, self._gradient = self._read(self._theta, goal)
        self._set_scales(goal.objective)
        return State(goal.objective, self._point)

    def _set_scales(self, objective: Objective) -> None:
        """Scale each column by one over its estimated curvature, or by 0 if it may not move."""
        diagonal = _INLIER_CURVATURE_SHARE * np.append(self.columns.diagonal, 1.0)
        diagonal[:-1] += objective.penalty.curvature
        self._scales = np.append(self.usable, self.problem.fit_intercept) / diagonal

    def _centred(self, gradient: Array) -> Array:
        gradient[:-1] -= self.columns.mean * gradient[-1]
        return gradient

    def _read(self, theta: Array, goal: Goal) -> tuple[Point, Array]:
        objective = goal.objective
        (gradient, summary), lines = self.problem.scan_map(
            _read, theta, objective.loss, goal.expected_median
        )
        gradient[:-1] += objective.penalty.gradient(theta[:-1])
        return Point(self.problem, theta, summary[0], summary[1], lines), self._centred(gradient)

    def _change_objective(self, new: Objective) -> None:
        """Correct the gradient and the stored steps for a new threshold or penalty."""
        old, self._objective = self._objective, new
        if new.loss != old.loss:
            change = self._point.sum(_outliers_change, old.loss, new.loss)
            self._gradient += self._centred(change)
        if new.penalty != old.penalty:
            added_ridge = np.append(
                np.full(self.problem.d, new.penalty.curvature - old.penalty.curvature), 0.0
            )
            self._gradient += added_ridge * self._theta
            old_pairs = list(self._pairs)
            self._pairs.clear()
            for move, change, _ in old_pairs:
                self._remember(move, change + added_ridge * move)
            self._set_scales(new)

    def _remember(self, move: Array, change: Array) -> None:
        if (curvature := dot(move, change)) > 0:
            self._pairs.append(_Pair(move, change, curvature))

    def _direction(self) -> Array:
        """Return L-BFGS's estimate of Newton's step, by the two-loop recursion."""
        move = -self._gradient
        shares = []
        length = _FIRST_LENGTH
        for pair in reversed(self._pairs):
            shares.append(dot(pair.move, move) / pair.curvature)
            move -= shares[-1] * pair.change
        if self._pairs:
            last = self._pairs[-1]
            length = last.curvature / dot(last.change * self._scales, last.change)
        move *= length * self._scales
        for pair, share in zip(self._pairs, reversed(shares), strict=True):
            move += (share - dot(pair.change, move) / pair.curvature) * pair.move
        return move

    def step(self, last: State, goal: Goal) -> State:
        objective = goal.objective
        self._change_objective(objective)
        move = self._direction()
        uncentred_move = np.append(move[:-1], move[-1] - dot(self.columns.mean, move[:-1]))
        self._point, gradient = self._read(self._theta + uncentred_move, goal)
        change = gradient - self._gradient
        self._remember(move, change)
        # The next step starts where the interpolated slope along this one is 0.
        descent, curvature = -dot(move, self._gradient), dot(move, change)
        length = descent / curvature if descent < _LONGEST_EXTRAPOLATION * curvature else 1.0
        self._theta = self._theta + length * uncentred_move
        self._gradient = self._gradient + length * change
        # The state describes the point that was read. A ridge's gap is ‖gradient‖² / (2·alpha).
        slopes = gradient[:-1] * self.usable
        gap = dot(slopes, slopes) / objective.penalty.curvature / 2
        estimate = dot(gradient * self._scales, gradient) / 2
        model = self.model(objective, self._point)
        return State(objective, self._point, 1, estimate, gap_to_close=gap, model=model)

    def certify(self, state: State, goal: Goal) -> State:
        if not state.iterations or state.gap_to_close > goal.gap:
            return state
        return state._replace(bound=self.gaps(state.objective, state.point, None)[0])
