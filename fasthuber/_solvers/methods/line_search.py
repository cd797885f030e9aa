"""Choose a step's length by Newton's method in one variable, kept within a bracket.

At the length `t` the residuals are `r + t · q`, so the search reads `r` and `q` alone, and never X.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ..._data.blocks import Block
from ..._kernels.loss import Loss
from ..._kernels.operands import Line
from ..objective import Ray
from ..point import block_totals

# This many trials can cross the range of a float in steps of `_MOST_GROWTH`, and then bisect.
_TRIALS = 60
# The search ends when this share of the first slope is left, as in the strong Wolfe condition.
_SLOPE_LEFT = 0.3
# A bracket narrower than this share of its lower end lies about a kink, so the search ends.
_NARROW = 0.05
# A trial that is too short is lengthened by a factor in this range.
_LEAST_GROWTH, _MOST_GROWTH = 1.2, 8.0
_BRACKET_MARGIN = 0.1  # A trial within this share of the bracket's ends would shrink it too slowly.
_RETREAT = 4.0  # A trial that is far too long is divided by this.


class Trial(NamedTuple):
    """Weighted means over the rows, at the residuals `r + t · q`."""

    t: float
    difference: float  # the change of the loss, since t = 0
    slope: float  # the loss's first derivative in t
    curvature: float  # the loss's second derivative in t
    travel: float  # the mean of |q|
    summary: Any  # the sums and the distribution of `block_totals`, which make a `Point`

    @classmethod
    def of(cls, t: float, sums: Any) -> "Trial":
        return cls._make([t, *sums[0].tolist(), sums[1]])


def try_length(
    block: Block, line: Line, t: float, loss: Loss, expected_median: float | None
) -> Any:
    """Return one block's sums for the `Trial` at the length `t`."""
    sums, r, duals = block.kernels.follow(loss, block.weights, line, t)
    return sums, block_totals(block, r, duals, loss, expected_median)


def search(
    trial: Trial, first_slope: float, ray: Ray, attempt: Callable[[float], Trial], convex: bool
) -> Trial:
    """Find a length at which the objective has fallen, and its slope at 0 has mostly gone.

    `trial` is the first length tried, `attempt` tries another, and `ray` is the rest of the
    objective. If no length is accepted, the result is the bracket's lower end, which may be 0.
    """
    low, high, longest = 0.0, np.inf, ray.penalty.longest(ray.w, ray.move)
    for _ in range(_TRIALS):
        t = trial.t
        slope = trial.slope + ray.slope(t)
        # Only the full step puts coefficients exactly at 0, so it may overshoot a little more.
        keeps_zeros = t == 1 and not ray.penalty.smooth and 0 <= slope <= -first_slope
        flat = abs(slope) <= -_SLOPE_LEFT * first_slope or high - low <= _NARROW * low
        fell = trial.difference + ray.difference(t) <= 0
        if fell and (flat or keeps_zeros):
            return trial
        # Narrow the bracket, and propose Newton's step for the length.
        low, high = (t, high) if slope < 0 and (fell or convex) else (low, t)
        curvature = trial.curvature + ray.curvature()
        t = t - slope / curvature if curvature > 0 else np.inf
        if high == np.inf:
            t = min(max(t, _LEAST_GROWTH * low), _MOST_GROWTH * low, longest)
            if t <= low:
                break
        elif not low + _BRACKET_MARGIN * (high - low) < t < high - _BRACKET_MARGIN * (high - low):
            t = (low * high) ** 0.5 if low else high / _RETREAT
        trial = attempt(t)
    return trial if trial.t == low else attempt(low)
