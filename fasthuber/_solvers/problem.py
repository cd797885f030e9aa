"""Give solvers their passes over the rows, and the facts about the targets that no fit changes.

Those facts set the first point, the rounding error of a residual and the least threshold. The
targets' "spread" is the median of their nonzero distances from their median. `theta` is the
coefficients followed by the intercept.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from .._data.blocks import Block, LocalBlocks
from .._data.inputs import LARGEST, Data
from .._data.passes import Passes
from .._kernels.arrays import Array, dot
from .._kernels.operands import Distribution
from .._linalg.numerics import ROUNDING

FLOOR = 1e-8  # The least threshold is this share of the targets' spread.
_LEAST_RANGE = 1e-100  # If targets varied by less, squares would underflow in a duality gap.
_LEAST_ROUNDING = 1e-140  # The square of this is still a normal number.
_EXACT_IN_FLOAT32 = 1e-6  # An exact fit to float32 data leaves this share of the targets' spread.
# The spread is first sought down to the targets' range over this, since it is seldom smaller.
_RANGE_PER_SPREAD = 4000
_SPREAD_RTOL = 0.01  # The spread is found to this share: it only sets floors and first guesses.


@dataclass
class _Range:
    """Adding two ranges gives the range that covers both."""

    low: float
    high: float

    def __add__(self, other: "_Range") -> "_Range":
        return _Range(min(self.low, other.low), max(self.high, other.high))


def _target_range(block: Block, _state: Any) -> _Range:
    y = block.y if block.weights is None else block.y[block.weights > 0]
    return _Range(float(y.min(initial=np.inf)), float(y.max(initial=-np.inf)))


def _target_sum(block: Block, _state: Any) -> float:
    return float(block.y.sum()) if block.weights is None else dot(block.weights, block.y)


def _targets(block: Block, _state: Any, *window: float) -> Distribution:
    return block.kernels.distribution(block.y, block.weights, *window)


def _target_deviations(block: Block, _state: Any, middle: float, *window: float) -> Distribution:
    weights = block.weights * (block.y != middle)
    return block.kernels.distribution(np.abs(block.y - middle), weights, *window)


@dataclass(frozen=True, eq=False)
class Problem(Passes):
    """This adds what is known of the targets and of rounding to the passes over X."""

    target_cap: float = np.inf  # In the threshold's floor, targets count as no larger than this.

    def __post_init__(self) -> None:
        if self.count and 0 < self._range.high - self._range.low < _LEAST_RANGE:
            raise ValueError(f"y varies by less than {_LEAST_RANGE:g}: rescale it")

    def on_rows(self, data: Data, large: bool | None = None) -> "Problem":
        """Pose the same model on other rows, such as a sample.

        `large` is passed to `LocalBlocks`, where it bears on the choice of compiled kernels.
        """
        if not data.X.largest() <= LARGEST:
            self.blocks.check()
        return Problem(
            LocalBlocks(data, self.blocks.pool, large=large), self.fit_intercept, self.pinned
        )

    def derive(self, function: Callable[..., Data], *args: Any) -> "Problem":
        """Pose the same model on the blocks that `function(block, *args)` returns."""
        return Problem(self.blocks.derive(function, *args), self.fit_intercept, self.pinned)

    def with_pinned(self, columns: Array) -> "Problem":
        return replace(self, pinned=columns)

    @cached_property
    def _range(self) -> _Range:
        return self.blocks.sum(_target_range)

    @cached_property
    def mean_target(self) -> float:
        return self.blocks.sum(_target_sum) / self.weight

    @cached_property
    def median_target(self) -> float:
        # `zoom(low, high)` reads the values into a distribution that is precise in that window.
        zoom = partial(self.sum, _targets)
        return zoom(self._range.low, self._range.high).median(zoom, 0.0)

    @cached_property
    def target_spread(self) -> float:
        """The median of the nonzero `|y − median_target|`."""
        zoom = partial(self.sum, _target_deviations, self.median_target)
        extent = self._range.high - self._range.low
        return zoom(extent / _RANGE_PER_SPREAD, extent).median(zoom, _SPREAD_RTOL)

    def constant_fit(self) -> Array:
        """Return the theta that predicts the median target, or 0 if there is no intercept."""
        return np.append(np.zeros(self.d), self.median_target if self.fit_intercept else 0.0)

    @property
    def constant_fit_error(self) -> float:
        """The approximate median of the constant fit's absolute residuals."""
        return max(self.target_spread, 0.0 if self.fit_intercept else abs(self.median_target))

    @property
    def least_rounding(self) -> float:
        """The rounding error that the targets' own size gives to any residual."""
        magnitude = min(max(self._range.low, -self._range.high), self.target_cap)
        return max(ROUNDING * magnitude, _LEAST_ROUNDING)

    def rounding(self, theta: Array) -> float:
        """Estimate the rounding error of a typical residual at `theta`."""
        columns = self.dense_columns
        magnitude = abs(float(theta[-1])) + dot(
            np.abs(theta[columns]), np.abs(self.centre[columns])
        )
        return max(ROUNDING * magnitude, self.least_rounding)

    def unavoidable_rounding(self, theta: Array, residual_size: float) -> float:
        """Return the part of `rounding` that comes from the data's size, not from cancellation.

        An error that is negligible beside `residual_size` counts in full.
        """
        rounding = self.rounding(theta)
        if rounding <= max(_EXACT_IN_FLOAT32 * residual_size, self.least_rounding):
            return rounding
        of_constant = self.rounding(np.append(np.zeros(self.d), self.median_target))
        return min(rounding, max(_EXACT_IN_FLOAT32 * self.target_spread, 2 * of_constant))

    def floored(self, delta: float, theta: Array) -> float:
        """Return the threshold `delta`, or the least threshold if that is higher."""
        # The range bounds the spread, so most fits never need to compute that.
        if delta < FLOOR * min(self._range.high - self._range.low, self.target_cap):
            delta = max(delta, FLOOR * min(self.target_spread, self.target_cap))
        return max(delta, self.rounding(theta))
