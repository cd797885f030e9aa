"""The data as solvers see it: passes with weights that sum to 1, and facts that no fit changes."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

import numpy as np

from .._data.blocks import Block, Blocks, State
from .._data.design import frozen
from .._data.inputs import LARGEST
from .._data.median import Histogram, median
from .._kernels.jit import Array
from .numerics import ROUNDING, dot

FLOOR = 1e-8  # the least threshold, as a share of the targets' spread
_FEW = 31  # rows from which a column's typical value is taken
_LEAST_RANGE = 1e-100  # of targets that vary; squares of less would underflow in a duality gap
_LEAST_ROUNDING = 1e-140  # its square is still a normal number
_EXCUSED = 1e-6  # of the targets' spread: rounding up to this is that of an exact fit, in float32
_SPREAD_WINDOW = 4000  # the spread is seldom a smaller share of the targets' range


@dataclass
class _Targets:
    weight: float
    count: int  # of rows with weight
    low: float
    high: float

    def __add__(self, other: "_Targets") -> "_Targets":
        low, high = min(self.low, other.low), max(self.high, other.high)
        return _Targets(self.weight + other.weight, self.count + other.count, low, high)


def _survey(block: Block, _: Any) -> _Targets | None:
    y = block.y if block.weights is None else block.y[block.weights > 0]
    if not len(y):
        return None
    weight = len(y) if block.weights is None else block.weights.sum()
    return _Targets(float(weight), len(y), float(y.min()), float(y.max()))


@lru_cache(maxsize=4)
def _equal_shares(n: int, total: float) -> Array:
    return frozen(np.full(n, 1 / total))


def _with_shares(block: Block, state: Any, total: float, function: Any, *args: Any) -> Any:
    X, y, weights, start = block
    shares = _equal_shares(X.n, total) if weights is None else frozen(weights / total)
    return function(Block(X, y, shares, start), state, *args)


def _count_sparse(block: Any, _: Any, columns: Array) -> Array:
    return 1 - block.X.always_stored(columns, block.weights)


def _bin_targets(block: Any, _: Any, level: float | None, *window: float) -> Histogram:
    if level is None:
        return Histogram.of(block.y, block.weights, *window)
    return Histogram.of(np.abs(block.y - level), block.weights * (block.y != level), *window)


def _level_weights(block: Any, _: Any) -> Array:
    return block.X.presence(block.weights)


class Problem:
    def __init__(
        self, blocks: Blocks, fit_intercept: bool, earlier: float = 0.0, cap: float = np.inf
    ) -> None:
        """`earlier` is the weight of rows that other terms of the objective stand for. The size
        of these targets counts for no more than `cap` in the threshold's floor.
        """
        self.blocks, self.fit_intercept, self._cap = blocks, fit_intercept, cap
        self.shape, self.d = blocks.shape, blocks.shape.d
        self.passes = 0  # over X so far
        self.pinned = np.empty(0, np.intp)  # columns whose coefficients are held at 0
        targets = blocks.sum(_survey)
        if targets is None:
            raise ValueError("sample_weight is zero in every row")
        self.weight, self.count = targets.weight + earlier, targets.count
        self._low, self._high = targets.low, targets.high
        if 0 < self._high - self._low < _LEAST_RANGE:
            raise ValueError(f"y varies by less than {_LEAST_RANGE:g}: rescale it")
        self.few = blocks.sample(_FEW).X
        self.common = self.few.common_columns()
        self._values = np.sort(self.dense_part(self.few), axis=0)
        if not np.abs(self._values).max(initial=0.0) <= LARGEST:
            blocks.check()
        self.typical = self._values[len(self._values) // 2]  # of the `common` columns
        self.full = np.zeros(self.d, bool)  # columns that can be centred row by row
        self.full[self.common] = self._always_stored()
        self.centre = np.zeros(self.d)
        self.centre[self.common] = self.typical * self.full[self.common]
        self._centre_sizes = np.abs(self.centre[self.common])

    def dense_part(self, X: Any) -> Array:
        """The `common` columns of a few rows."""
        if not len(self.common):
            return np.empty((X.n, 0))
        X = X if len(self.common) == self.d else X.columns(self.common)
        return np.asarray(X.toarray(), np.float64)

    def _always_stored(self) -> Array:
        stored = self.few.always_stored(self.common, np.ones(self.few.n))
        if stored.any() and self.shape.stored < self.shape.n * self.d:
            stored[stored] = self.sum(_count_sparse, self.common[stored]) == 0
        return stored

    @cached_property
    def deviations(self) -> Array:
        """A rough median absolute deviation of each of the `common` columns."""
        return np.sort(np.abs(self._values - self.typical), axis=0)[len(self._values) // 2]

    def sum(self, function: Callable[..., Any], *args: Any, state: State | None = None) -> Any:
        """`Blocks.sum`, where a block's weights are shares of the whole."""
        return self.blocks.sum(_with_shares, self.weight, function, *args, state=state)

    def map(self, function: Callable[..., Any], *args: Any, state: State | None = None) -> Any:
        return self.blocks.map(_with_shares, self.weight, function, *args, state=state)

    def scan(self, function: Callable[..., Any], *args: Any, state: State | None = None) -> Any:
        """`sum`, for a function that reads X."""
        self.passes += 1
        return self.sum(function, *args, state=state)

    def scan_map(self, function: Callable[..., Any], *args: Any, state: State | None = None) -> Any:
        self.passes += 1
        return self.map(function, *args, state=state)

    @property
    def collinear(self) -> Array:
        """Constant directions that are known beforehand: each factor's levels add up to 1."""
        sums = np.zeros((self.d, len(self.shape.factors)))
        for k, factor in enumerate(self.shape.factors):
            sums[factor.start : factor.stop, k] = 1.0
        return sums if self.fit_intercept else np.diff(sums)

    @cached_property
    def level_weights(self) -> Array:
        """For each column, the share of the rows that store it."""
        return self.sum(_level_weights)

    def _target_median(self, level: float | None, low: float, high: float, rtol: float) -> float:
        def zoom(*window: float) -> Histogram:
            return self.sum(_bin_targets, level, *window)

        return median(zoom(low, high), zoom, rtol)

    @cached_property
    def level(self) -> float:
        """The median target."""
        return self._target_median(None, self._low, self._high, 0.0)

    def constant_fit(self) -> Array:
        """A theta that uses no column."""
        return np.append(np.zeros(self.d), self.level * self.fit_intercept)

    @property
    def constant_miss(self) -> float:
        """About the median size of that fit's residuals."""
        return max(self.spread, 0.0 if self.fit_intercept else abs(self.level))

    @cached_property
    def spread(self) -> float:
        """The median of the nonzero `|y − level|`, to 1%."""
        extent = self._high - self._low
        return self._target_median(self.level, extent / _SPREAD_WINDOW, extent, 0.01)

    @property
    def least_rounding(self) -> float:
        """What the targets' own size does to any residual."""
        return max(ROUNDING * min(max(self._low, -self._high), self._cap), _LEAST_ROUNDING)

    def rounding(self, theta: Array) -> float:
        """The rounding error of a typical residual."""
        size = abs(float(theta[-1])) + dot(np.abs(theta[self.common]), self._centre_sizes)
        return max(ROUNDING * size, self.least_rounding)

    def excused_rounding(self, theta: Array, size: float) -> float:
        """As much of `rounding` as any fit would have, or is nothing beside residuals of this
        `size`. The rest comes of huge terms that cancel.
        """
        rounding = self.rounding(theta)
        if rounding <= max(_EXCUSED * size, self.least_rounding):
            return rounding
        level = self.rounding(np.append(np.zeros(self.d), self.level))
        return min(rounding, max(_EXCUSED * self.spread, 2 * level))

    def floored(self, delta: float, theta: Array) -> float:
        """`delta`, or the least threshold where that is higher."""
        if delta < FLOOR * min(self._high - self._low, self._cap):  # spares most fits `spread`
            delta = max(delta, FLOOR * min(self.spread, self._cap))
        return max(delta, self.rounding(theta))
