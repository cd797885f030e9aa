"""L-BFGS (Liu and Nocedal, 1989) on centred and scaled columns, for a ridge on tall sparse data.

A step is one pass in storage order, which threads share. A new threshold changes only the outliers'
gradient, and a new penalty none of the rows', so the stored steps stay valid across both. The
line search reads nothing: the next step starts where the gradient, interpolated along the last
one, is level. On a quadratic that is exact, and gives the iterates of conjugate gradients.
"""

from collections import deque
from typing import Any, NamedTuple

import numpy as np

from ..._data.design import frozen
from ..._kernels import passes
from ..._kernels.jit import Array
from ..._kernels.loss import Loss
from ..numerics import dot
from ..objective.objective import Objective
from ..objective.residuals import Point, as_point, at_rest, block_totals, derivatives
from .first_order import FirstOrder
from .solver import Request, Step

_MEMORY = 5  # steps; more cost more than they save
_INLIERS = 0.7  # about their share of each column's curvature
_FIRST_LENGTH = 0.5  # a diagonal understates the curvature along the first gradient
_LONGEST = 2.0  # of a step, up to which the gradient is extrapolated
_TRIAL_STEPS = 4  # show the rate, and so how many more it needs
_RIVAL_STEPS = 35  # about what another solver would cost from here
_MOST_STEPS = 80  # for one penalty
_TINY = 1e-300


class _Pair(NamedTuple):
    """A step, and the change of the objective's gradient along it."""

    move: Array
    change: Array
    curvature: float  # their product


def _read(block: Any, _: Any, theta: Array, loss: Loss, guess: float | None) -> Any:
    X, r, gradient = block.X, np.empty(block.X.n), np.zeros(block.X.d + 1)
    arrays = block.y, block.weights, frozen(theta)
    gradient[-1] = passes.add_gradient(X.rows, *arrays, loss, r, gradient)
    return (gradient, block_totals(block, r, None, loss, guess)), at_rest(r)


def _outliers_change(block: Any, r: Array, old: Loss, new: Loss) -> Array:
    return block.X.rmatvec(block.weights * (derivatives(new, r) - derivatives(old, r)))


class Lbfgs(FirstOrder):
    """Moves and gradients are in terms of the fit at the columns' means, not the intercept."""

    name = "newton"

    def start(self, theta: Array, request: Request, near: bool) -> Step:
        self._pairs: deque[_Pair] = deque(maxlen=_MEMORY)
        self._objective = request.objective
        self._theta = np.append(theta[:-1] * self.usable, theta[-1])
        self._theta[-1] += dot(self.columns.mean, theta[:-1] - self._theta[:-1])
        self._point, self._gradient = self._read(self._theta, request)
        self._begin(request.objective)
        return Step(request.objective, self._point)

    def _begin(self, objective: Objective) -> None:
        diagonal = _INLIERS * np.append(self.columns.diagonal, 1.0)
        diagonal[:-1] += objective.penalty.curvature
        self._scales = np.append(self.usable, self.problem.fit_intercept) / diagonal
        self._estimates: list[float] = []

    def _centred(self, gradient: Array) -> Array:
        gradient[:-1] -= self.columns.mean * gradient[-1]
        return gradient

    def _read(self, theta: Array, request: Request) -> tuple[Point, Array]:
        objective = request.objective
        (gradient, summary), lines = self.problem.scan_map(
            _read, theta, objective.loss, request.guess
        )
        gradient[:-1] += objective.penalty.gradient(theta[:-1])
        return as_point(self.problem, theta, summary, lines)[0], self._centred(gradient)

    def _turn_to(self, new: Objective) -> None:
        old, self._objective = self._objective, new
        if new.loss != old.loss:
            change = self._point.residuals.sum(_outliers_change, old.loss, new.loss)
            self._gradient += self._centred(change)
        if new.penalty != old.penalty:
            more = np.append(
                np.full(self.problem.d, new.penalty.curvature - old.penalty.curvature), 0.0
            )
            self._gradient += more * self._theta
            for move, change, _ in [self._pairs.popleft() for _ in range(len(self._pairs))]:
                self._remember(move, change + more * move)
            self._begin(new)

    def _remember(self, move: Array, change: Array) -> None:
        if (curvature := dot(move, change)) > 0:
            self._pairs.append(_Pair(move, change, curvature))

    def _direction(self) -> Array:
        """The two-loop recursion."""
        move, shares, length = -self._gradient, [], _FIRST_LENGTH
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

    def step(self, request: Request) -> Step:
        objective = request.objective
        self._turn_to(objective)
        move = self._direction()
        raw = np.append(move[:-1], move[-1] - dot(self.columns.mean, move[:-1]))
        self._point, gradient = self._read(self._theta + raw, request)
        change = gradient - self._gradient
        self._remember(move, change)
        descent, curvature = -dot(move, self._gradient), dot(move, change)
        length = descent / curvature if descent < _LONGEST * curvature else 1.0
        self._theta, self._gradient = self._theta + length * raw, self._gradient + length * change
        slopes = gradient[:-1] * self.usable
        self._gap = dot(slopes, slopes) / objective.penalty.curvature / 2
        estimate = dot(gradient * self._scales, gradient) / 2
        self._estimates.append(max(estimate, _TINY))
        stalled, model = self._too_slow(request.goal), self.model(objective, self._point)
        return Step(objective, self._point, 1, estimate, stalled=stalled, model=model)

    def _too_slow(self, goal: float) -> bool:
        steps = len(self._estimates)
        if steps < _TRIAL_STEPS:
            return False
        rate = np.log(self._estimates[0] / min(self._estimates)) / (steps - 1)
        left = np.log(max(self._gap, _TINY) / max(goal, _TINY))
        return bool(steps >= _MOST_STEPS or not left <= _RIVAL_STEPS * rate)

    def certify(self, step: Step, request: Request) -> Step:
        if not step.iterations or self._gap > request.goal:
            return step
        return step._replace(bound=self.gaps(step.objective, step.point, None)[0])
