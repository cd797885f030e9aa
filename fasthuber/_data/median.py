"""The weighted median of values spread over blocks, by zooming in on a histogram."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from .._kernels.bins import STRETCH, fill_bins
from .._kernels.jit import Array
from .._kernels.select import TIE
from .design import frozen

_BINS = 2048  # a window of ±30% then gives the median to 1e-3 at once
_EMPTY = np.tile([0.0, np.inf, -np.inf], (_BINS + 2, 1))


class Histogram(NamedTuple):
    """The weight and the range of the values in each bin from `low` to `high`, and outside."""

    bins: Array
    low: float
    high: float

    @classmethod
    def empty(cls, low: float, high: float) -> "Histogram":
        return cls(_EMPTY.copy(), float(low), float(high))

    @classmethod
    def of(cls, values: Array, weights: Array, low: float, high: float) -> "Histogram":
        new, scratch = cls.empty(low, high), np.empty(STRETCH, np.int64)
        fill_bins(frozen(values), frozen(weights), new.low, new.high, scratch, new.bins)
        return new

    def __add__(self, other: "Histogram") -> "Histogram":  # type: ignore[override]
        bins = self.bins + other.bins
        np.minimum(self.bins[:, 1], other.bins[:, 1], out=bins[:, 1])
        np.maximum(self.bins[:, 2], other.bins[:, 2], out=bins[:, 2])
        return self._replace(bins=bins)

    @property
    def inside(self) -> float:
        """The weight within the window."""
        return float(self.bins[1:-1, 0].sum())


def median(first: Histogram, zoom: Callable[[float, float], Histogram], rtol: float) -> float:
    """The median to within `rtol` of its size, or 0 where nothing has weight.

    `zoom(low, high)` bins all the values again.
    """
    bins = first.bins
    while True:
        running = np.cumsum(bins[:, 0])
        total = float(running[-1])
        if total == 0:
            return 0.0
        lower, upper = running.searchsorted([total * (0.5 - TIE), total * (0.5 + TIE)]).tolist()
        if lower == 0 or upper == len(bins) - 1:
            low = -np.inf if lower == 0 else min(bins[lower, 1], first.high)
            high = np.inf if upper == len(bins) - 1 else max(bins[upper, 2], first.low)
        elif lower != upper:
            return float(bins[lower, 2] + bins[upper, 1]) / 2
        else:
            weight, low, high = bins[lower].tolist()
            if high - low <= rtol * abs(low):
                return high - (high - low) * (float(running[lower]) - total / 2) / weight
        first = zoom(low, high)
        bins = first.bins


def median_of(values: Array, weights: Array) -> float:
    def zoom(low: float, high: float) -> Histogram:
        return Histogram.of(values, weights, low, high)

    return median(zoom(values.min(), values.max()), zoom, 0.0)
