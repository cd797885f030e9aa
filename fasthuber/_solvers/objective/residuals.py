"""A point of the fit: its coefficients, its residuals, and sums over them."""

from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from ..._data.blocks import State
from ..._data.median import Histogram, median
from ..._kernels import residuals as kernels
from ..._kernels.jit import Array
from ..._kernels.loss import Loss
from ..._kernels.residuals import Line
from ..problem import Problem
from .gap import rows_gap

Sizes = tuple[Array, Array]  # absolute residuals and their weights
_WINDOW = 1.35  # the median seldom moves by a larger factor in one step
_EXACT = 1e-6  # float32's rounding, with room for a sum of terms
_ROUNDINGS = 16  # a residual may be this many times the typical rounding error


class Totals(NamedTuple):
    """Weighted means over the rows."""

    loss: float
    squares: float  # ψ²
    products: float  # ψ · r
    outlying: float  # the share of rows where the loss has no curvature


def losses(loss: Loss, r: Array) -> Array:
    out = np.empty(len(r))
    kernels.losses(loss, r, out)
    return out


def derivatives(loss: Loss, r: Array) -> Array:
    out = np.empty(len(r))
    kernels.derivatives(loss, r, out)
    return out


def curvatures(loss: Loss, r: Array) -> Array:
    out = np.empty(len(r))
    kernels.curvatures(loss, r, out)
    return out


def block_residuals(block: Any, theta: Array) -> Array:
    w = theta[:-1]
    r = block.X.matvec(w, theta[-1]) if w.any() else np.full(block.X.n, theta[-1])
    r -= block.y
    return r


def block_totals(block: Any, r: Array, duals: Array | None, loss: Loss, guess: float | None) -> Any:
    """`guess` asks for a histogram of the residuals' sizes, fine around that value."""
    sums, sizes = np.empty(6), np.empty(len(r))
    kernels.evaluate(loss, block.weights, r, duals, sizes, sums)
    window = (guess / _WINDOW, guess * _WINDOW) if guess else None
    return sums, Histogram.of(sizes, block.weights, *window) if window else None


def at_rest(r: Array) -> Line:
    nothing = np.broadcast_to(0.0, len(r))
    return Line(r, nothing, nothing)


def _compute(block: Any, _: Any, theta: Array) -> tuple[None, Line]:
    return None, at_rest(block_residuals(block, theta))


def _evaluate(block: Any, _: Any, theta: Array, loss: Loss, guess: Any, duals: Any) -> Any:
    r = block_residuals(block, theta)
    duals = None if duals is None else derivatives(loss, np.ascontiguousarray(duals[block.part]))
    return block_totals(block, r, duals, loss, guess), at_rest(r)


def _with_values(block: Any, line: Line, t: float, function: Any, *args: Any) -> Any:
    return function(block, line.r + t * line.q if t else line.r, *args)


def _bin_sizes(block: Any, r: Array, *window: float) -> Histogram:
    return Histogram.of(np.abs(r), block.weights, *window)


def _count_misses(block: Any, r: Array, level: float, margin: float) -> int:
    missed = np.abs(r) > margin + _EXACT * np.abs(block.y - level)
    return int(np.count_nonzero(missed & (block.weights > 0)))


class Residuals:
    """Those of `theta`: the point `t` of the blocks' lines, or else computed on first need."""

    def __init__(
        self,
        problem: Problem,
        theta: Array,
        sizes: Histogram | float | None = None,
        lines: State | None = None,
        t: float = 0.0,
    ) -> None:
        """`sizes` is a histogram of them, or their median itself."""
        self._problem, self._theta, self._sizes = problem, theta, sizes
        self._lines, self.t = lines, t

    @cached_property
    def lines(self) -> State:
        return self._lines or self._problem.scan_map(_compute, self._theta)[1]

    def sum(self, function: Callable[..., Any], *args: Any) -> Any:
        """Add up `function(block, its residuals, *args)`."""
        return self._problem.sum(_with_values, self.t, function, *args, state=self.lines)

    def median(self, rtol: float, earlier: Sizes | None = None) -> float:
        """Of their sizes, counted together with any `earlier` ones."""

        def zoom(*window: float) -> Histogram:
            own = self.sum(_bin_sizes, *window)
            return own + Histogram.of(*earlier, *window) if earlier else own

        first = self._sizes
        if isinstance(first, float) and not earlier:
            return first
        if not isinstance(first, Histogram):
            first = zoom(0.0, np.inf)
        elif earlier:
            first += Histogram.of(*earlier, first.low, first.high)
        return median(first, zoom, rtol)

    def all_rounding(self) -> bool:
        """Whether every one could be rounding, even float32's."""
        problem = self._problem
        margin = _EXACT * problem.spread + _ROUNDINGS * problem.rounding(self._theta)
        return not self.sum(_count_misses, problem.level, margin)


class Point(NamedTuple):
    theta: Array  # the coefficients and then the intercept; never changed in place
    totals: Totals
    residuals: Residuals


def as_point(
    problem: Problem, theta: Array, summary: Any, lines: State, t: float = 0.0
) -> tuple[Point, float]:
    """From the sum of `block_totals`. Also returns the rows' share of the duality gap."""
    sums, sizes = summary
    *totals, gap, infeasibility = sums.tolist()
    point = Point(theta, Totals(*totals), Residuals(problem, theta, sizes, lines, t))
    return point, rows_gap(gap, infeasibility, point.totals.outlying)


def evaluate(
    problem: Problem, theta: Array, loss: Loss, guess: float | None, duals: Array | None = None
) -> tuple[Point, float]:
    """Compute the residuals afresh. The dual values are ψ unless they are given."""
    scan = problem.scan_map if theta[:-1].any() else problem.map
    return as_point(problem, theta, *scan(_evaluate, theta, loss, guess, duals))
