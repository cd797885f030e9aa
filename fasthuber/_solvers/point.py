"""Hold a point of the fit: its coefficients, its residuals, and weighted means over them.

`theta` is the coefficients followed by the intercept, `r` the residuals and ψ the derivative of the
loss. Each block of rows stores its residuals as a `Line`, `r + t · q`, where `q` is their change
along a step and `t` is the step's length. So any point on a step is known without reading X again.
"""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np

from .._data.blocks import Block, RowState
from .._kernels.arrays import Array
from .._kernels.loss import Loss
from .._kernels.operands import Distribution, Line
from .._linalg.gap import rows_gap
from .problem import Problem

Sizes = tuple[Array, Array]  # absolute residuals and their weights

# The median absolute residual is first sought within this factor of its expected value, because one
# step seldom moves it further. A median outside that window costs another pass over the residuals.
_MEDIAN_WINDOW_FACTOR = 1.35
_FLOAT32_ROUNDING = 1e-6  # This is float32's precision, with room for a sum of several terms.
_MOST_ROUNDINGS = 16  # One residual's rounding error may be this many times the typical one.


def block_totals(
    block: Block, r: Array, duals: Array | None, loss: Loss, expected_median: float | None
) -> tuple[Array, Distribution | None]:
    """Return a block's six weighted sums, and the distribution of `|r|` if a median is expected.

    The sums are of (0) the loss, (1) ψ², (2) ψ · r, (3) the rows where the loss has no curvature,
    (4) the rows' part of the duality gap at `duals` and (5) how far `duals` overstep their bounds.
    The last two are 0 without `duals`.
    """
    sums, abs_residuals = block.kernels.evaluate(loss, block.weights, r, duals)
    if not expected_median:
        return sums, None
    window = expected_median / _MEDIAN_WINDOW_FACTOR, expected_median * _MEDIAN_WINDOW_FACTOR
    return sums, block.kernels.distribution(abs_residuals, block.weights, *window)


def stationary_line(r: Array) -> Line:
    """Wrap residuals in a `Line` that has no step, so that they are `r` at every length."""
    zeros = np.broadcast_to(0.0, len(r))
    return Line(r, zeros, zeros)


def _residual_line(block: Block, _state: Any, theta: Array) -> tuple[None, Line]:
    return None, stationary_line(block.residuals(theta))


def _evaluate(
    block: Block,
    _state: Any,
    theta: Array,
    loss: Any,
    expected_median: float | None,
    duals: Array | None,
) -> Any:
    r = block.residuals(theta)
    duals = None if duals is None else np.clip(duals[block.part], loss.low, loss.high)
    return block_totals(block, r, duals, loss, expected_median), stationary_line(r)


def _with_residuals(block: Block, line: Line, t: float, function: Any, *args: Any) -> Any:
    return function(block, line.r + t * line.q if t else line.r, *args)


def _abs_distribution(block: Block, r: Array, *window: float) -> Distribution:
    return block.kernels.distribution(np.abs(r), block.weights, *window)


def _count_misses(block: Block, r: Array, median_target: float, margin: float) -> int:
    missed = np.abs(r) > margin + _FLOAT32_ROUNDING * np.abs(block.y - median_target)
    return int(np.count_nonzero(missed & (block.weights > 0)))


class Point:
    """A point holds coefficients and their residuals. Its sums are weighted means over the rows."""

    def __init__(
        self,
        problem: Problem,
        theta: Array,
        sums: Array,
        sizes: Distribution | None = None,
        lines: RowState | None = None,
        t: float = 0.0,
    ) -> None:
        """`sums` and `sizes`, the distribution of `|r|`, are the results of `block_totals`.

        `lines` holds a `Line` for each block, and this point's residuals are `r + t · q` on them.
        Without `lines`, the residuals are computed from `theta` when they are first needed.
        """
        self.theta = theta  # the coefficients and then the intercept; never changed in place
        self.loss = float(sums[0])
        self.squares = float(sums[1])  # ψ²
        self.products = float(sums[2])  # ψ · r
        self.outlying = float(sums[3])  # the share of rows where the loss has no curvature
        self.t = t
        self._problem, self._sums, self._sizes, self._lines = problem, sums, sizes, lines

    @property
    def rows_gap(self) -> float:
        """The rows' share of the duality gap, for the dual values that it was evaluated with."""
        return rows_gap(float(self._sums[4]), float(self._sums[5]), self.outlying)

    @cached_property
    def lines(self) -> RowState:
        """Each block's `Line`, on which this point lies at the length `self.t`."""
        return self._lines or self._problem.scan_map(_residual_line, self.theta)[1]

    def sum(self, function: Callable[..., Any], *args: Any) -> Any:
        """Add up `function(block, its residuals, *args)`."""
        return self._problem.sum(_with_residuals, self.t, function, *args, state=self.lines)

    def median(self, rtol: float, earlier: Sizes | None = None) -> float:
        """Find the median absolute residual to within `rtol`, counting any `earlier` ones too."""

        def with_earlier(current: Distribution) -> Distribution:
            if not earlier:
                return current
            return current + self._problem.kernels.distribution(*earlier, *current.window)

        def zoom(*window: float) -> Distribution:
            return with_earlier(self.sum(_abs_distribution, *window))

        first = zoom(0.0, np.inf) if self._sizes is None else with_earlier(self._sizes)
        return first.median(zoom, rtol)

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
    expected_median: float | None,
    duals: Array | None = None,
) -> Point:
    """Compute the residuals of `theta` afresh, and return its point."""
    # With all coefficients at 0 the residuals need no X, so this isn't counted as a pass.
    scan = problem.scan_map if theta[:-1].any() else problem.map
    totals, lines = scan(_evaluate, theta, loss, expected_median, duals)
    return Point(problem, theta, totals[0], totals[1], lines)
