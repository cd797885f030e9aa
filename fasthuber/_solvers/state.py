"""Describe a fit in progress: its point, its objective, and its state after a step."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

import numpy as np

from .._data.blocks import Block, RowState
from .._data.problem import Problem, median
from .._kernels.arrays import Array, Weighted, dot
from .._kernels.loss import Loss
from .._kernels.operands import Distribution, Line, Totals
from .._linalg.hessian import Hessian
from .._linalg.penalty import Penalty

# The median absolute residual is first sought within this factor of its expected value, because one
# step seldom moves it further. A median outside that window costs another pass over the residuals.
_MEDIAN_WINDOW_FACTOR = 1.35
_FLOAT32_ROUNDING = 1e-6  # This is float32's precision, with room for a sum of several terms.
_MOST_ROUNDINGS = 16  # One residual's rounding error may be this many times the typical one.

T = TypeVar("T")

# The point
# ---------
# Each block of rows stores its residuals as a `Line`, so any point on a step is known without
# reading X again.


def block_totals(
    block: Block, r: Array, duals: Array | None, loss: Loss, expected_median: float | None
) -> tuple[Totals, Distribution | None]:
    """Return a block's totals, and the distribution of `|r|` if a median is expected."""
    totals, abs_residuals = block.kernels.evaluate(loss, block.weights, r, duals)
    if not expected_median:
        return totals, None
    window = expected_median / _MEDIAN_WINDOW_FACTOR, expected_median * _MEDIAN_WINDOW_FACTOR
    return totals, block.kernels.distribution(abs_residuals, block.weights, *window)


def stationary_line(r: Array, h: Array | None = None) -> Line:
    """Wrap residuals, and perhaps curvatures, in a `Line` that has no step."""
    zeros = np.broadcast_to(0.0, len(r))
    return Line(r, zeros, zeros if h is None else h)


def _residual_line(block: Block, theta: Array) -> tuple[None, Line]:
    return None, stationary_line(block.residuals(theta))


def _evaluate(
    block: Block, theta: Array, loss: Loss, expected_median: float | None, duals: Array | None
) -> tuple[tuple[Totals, Distribution | None], Line]:
    r = block.residuals(theta)
    duals = None if duals is None else np.clip(duals[block.part], loss.low, loss.high)
    return block_totals(block, r, duals, loss, expected_median), stationary_line(r)


def _with_residuals(
    block: Block, line: Line, t: float, function: Callable[..., T], *args: Any
) -> T:
    return function(block, line.r + t * line.q if t else line.r, *args)


def _abs_residuals(block: Block, r: Array) -> Weighted:
    return Weighted(np.abs(r), block.weights)


def residuals_above(block: Block, r: Array, least: float) -> Weighted:
    """Give `median` the absolute residuals that exceed `least`."""
    abs_residuals = np.abs(r)
    return Weighted(abs_residuals, block.weights * (abs_residuals > least))


def _count_misses(block: Block, r: Array, median_target: float, margin: float) -> int:
    missed = np.abs(r) > margin + _FLOAT32_ROUNDING * np.abs(block.y - median_target)
    return int(np.count_nonzero(missed & (block.weights > 0)))


class Point:
    """Coefficients and their residuals. The `totals` are weighted means over the rows."""

    def __init__(
        self,
        problem: Problem,
        theta: Array,
        totals: Totals,
        abs_residuals: Distribution | None = None,
        lines: RowState | None = None,
        t: float = 0.0,
    ) -> None:
        """The residuals lie at the length `t` on `lines`, or are computed when first needed."""
        self.theta, self.totals, self.t = theta, totals, t  # `theta` is never changed in place.
        self._problem, self._abs_residuals, self._lines = problem, abs_residuals, lines

    @cached_property
    def lines(self) -> RowState:
        return self._lines or self._problem.scan_map(_residual_line, self.theta)[1]

    def sum(self, function: Callable[..., T], *args: Any) -> T:
        """Add up `function(block, its residuals, *args)`."""
        return self._problem.sum(_with_residuals, self.lines, self.t, function, *args)

    def median(self, rtol: float, earlier: Weighted | None = None) -> float:
        """Find the median absolute residual to within `rtol`, counting any `earlier` ones too."""
        return median(
            self.sum, _abs_residuals, rtol=rtol, first=self._abs_residuals, others=earlier
        )

    def is_exact_fit(self) -> bool:
        """Whether every residual could be rounding, even float32's."""
        problem = self._problem
        margin = _FLOAT32_ROUNDING * problem.target_spread
        margin += _MOST_ROUNDINGS * problem.rounding(self.theta)
        return not self.sum(_count_misses, problem.median_target, margin)


def evaluate(
    problem: Problem,
    theta: Array,
    loss: Loss,
    expected_median: float | None = None,
    duals: Array | None = None,
) -> Point:
    """Compute the residuals of `theta` afresh, and return its point."""
    # With all coefficients at 0 the residuals need no X, so this isn't counted as a pass.
    scan = problem.scan_map if theta[:-1].any() else problem.map
    (totals, abs_residuals), lines = scan(_evaluate, theta, loss, expected_median, duals)
    return Point(problem, theta, totals, abs_residuals, lines)


# The objective
# -------------
# One step minimises the rows' mean loss at one threshold, plus the penalty, plus any surrogates.


class Surrogate(NamedTuple):
    """A quadratic that stands for a loss: its gradient and Hessian at `theta`."""

    theta: Array
    gradient: Array
    hessian: Hessian

    def gradient_at(self, theta: Array) -> Array:
        return self.gradient + self.hessian.matvec(theta - self.theta)


class Ray(NamedTuple):
    """All of the objective but the rows' loss, along `theta + t · move`."""

    penalty: Penalty
    w: Array  # Coefficients that stay as they are may be left out.
    move: Array
    first: float  # the surrogates' first derivative in t, at t = 0
    second: float  # the surrogates' second derivative in t

    def difference(self, t: float) -> float:
        return self.penalty.difference(self.w, t * self.move) + t * (
            self.first + t * self.second / 2
        )

    def slope(self, t: float) -> float:
        return self.penalty.slope(self.w + t * self.move, self.move) + self.first + t * self.second

    def curvature(self) -> float:
        return self.second + self.penalty.curvature * dot(self.move, self.move)

    def gap(self, t: float) -> float:
        """The surrogates' share of the duality gap, for their gradients at `t = 1`."""
        return (1 - t) ** 2 * self.second / 2


class Objective(NamedTuple):
    delta: float
    loss: Loss
    penalty: Penalty
    surrogates: tuple[Surrogate, ...] = ()  # quadratic stand-ins for rows that are gone
    factor: float = 1.0  # this objective divided by the one that is reported to users

    def with_surrogates(
        self, theta: Array, gradient: Array, hessian: Hessian
    ) -> tuple[Array, Hessian]:
        """Add the surrogates to the gradient and the Hessian of the rows' loss."""
        for term in self.surrogates:
            gradient = gradient + term.gradient_at(theta)
            hessian = hessian + term.hessian
        return gradient, hessian

    def along(self, theta: Array, move: Array) -> Ray:
        """Restrict the penalty and the surrogates to the line `theta + t · move`."""
        first = sum(dot(term.gradient_at(theta), move) for term in self.surrogates)
        second = sum(dot(term.hessian.matvec(move), move) for term in self.surrogates)
        moving = slice(-1) if self.penalty.smooth else np.flatnonzero(move[:-1] != 0)
        return Ray(self.penalty, theta[moving], move[moving], first, second)

    def value(self, theta: Array, loss: float) -> float:
        """Return the objective, or infinity if there is a surrogate, whose value is unknown.

        No term is negative, so this also bounds how far the objective is above its minimum.
        """
        return np.inf if self.surrogates else loss + self.penalty.value(theta[:-1])


# The state
# ---------


@dataclass(eq=False)
class State:
    """A fit after one step. The solver makes it, and then the scale rule and the loop add to it.

    Neither the gap nor the excess is known exactly, so there is an estimate of each and a bound.
    """

    objective: Objective
    point: Point
    iterations: int = 0  # the iterations of that step
    estimate: float = np.inf  # an estimate of the gap
    bound: float = np.inf  # an upper bound on the gap; only this can end a fit
    decrease: float | None = None  # the decrease of the objective, if a line search made sure of it
    failed: bool = False  # whether this solver's further steps would be in vain
    model: Surrogate | None = None  # a quadratic model of the loss, if one is at hand

    # Set by the scale rule:
    implied_delta: float = 0.0  # the threshold that the residuals imply
    delta_error: float = np.inf  # the threshold's relative error; infinite until that is known
    at_floor: bool = False  # whether they imply less than the floor
    bias: float = 0.0  # the excess that comes from the threshold itself, where a loss is smoothed
    unit: float = 0.0  # the unit of the excess; 0 lets the loop take half the mean of ψ²

    # Set by the loop:
    estimated_excess: float = np.inf
    excess: float = np.inf  # an upper bound on the excess
    settled: bool = False  # whether the threshold is within its tolerance
    converged: bool = False

    @property
    def theta(self) -> Array:
        return self.point.theta

    @property
    def delta(self) -> float:
        return self.objective.delta

    @property
    def value(self) -> float:
        return self.objective.value(self.theta, self.point.totals.loss)

    @property
    def lost_scale(self) -> bool:
        """Whether the threshold has fallen to its floor, though some residuals aren't 0."""
        return self.at_floor and not self.point.is_exact_fit()

    @property
    def distance(self) -> float:
        """How far the fit seems to be from its end, in units of the excess."""
        return max(self.estimated_excess, self.delta_error**2)
