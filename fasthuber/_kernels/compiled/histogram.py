"""Find the weighted median of values spread over blocks, by zooming in on a histogram."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ..arrays import TIE, Array, frozen
from .bins import STRETCH, fill_bins

_BINS = 2048  # With this many bins, a window of ±30% gives the median to 0.1% in one pass.
_EMPTY = np.tile([0.0, np.inf, -np.inf], (_BINS + 2, 1))


class Histogram(NamedTuple):
    """Holds the weight, minimum and maximum of the values in each bin of the window `[low, high]`.

    The first and last bins hold only the weight below and above the window. Histograms of several
    blocks add up, as the `Distribution` protocol asks.
    """

    bins: Array
    low: float
    high: float

    @classmethod
    def empty(cls, low: float, high: float) -> "Histogram":
        return cls(_EMPTY.copy(), float(low), float(high))

    def __add__(self, other: "Histogram") -> "Histogram":  # type: ignore[override]
        bins = self.bins + other.bins
        np.minimum(self.bins[:, 1], other.bins[:, 1], out=bins[:, 1])
        np.maximum(self.bins[:, 2], other.bins[:, 2], out=bins[:, 2])
        return self._replace(bins=bins)

    @property
    def inside(self) -> float:
        """The weight within the window."""
        return float(self.bins[1:-1, 0].sum())

    @property
    def window(self) -> tuple[float, float]:
        return self.low, self.high

    def median(self, zoom: Callable[[float, float], Any], rtol: float) -> float:
        """Return the median to within `rtol` of its size, or 0 if nothing has weight.

        `zoom(low, high)` reads all the values again, and returns their histogram in that window.
        """
        histogram = self
        while True:  # Each zoom leaves a thousandth of the floats in the window, so this ends.
            bins = histogram.bins
            running = np.cumsum(bins[:, 0])
            total = float(running[-1])
            if total == 0:
                return 0.0
            lower, upper = running.searchsorted([total * (0.5 - TIE), total * (0.5 + TIE)]).tolist()
            if lower == 0 or upper == len(bins) - 1:  # The median may lie outside the window.
                low = -np.inf if lower == 0 else min(bins[lower, 1], histogram.high)
                high = np.inf if upper == len(bins) - 1 else max(bins[upper, 2], histogram.low)
            elif lower != upper:  # Half of the weight lies on each side of a gap between bins.
                return float(bins[lower, 2] + bins[upper, 1]) / 2
            else:  # One bin holds the median. Interpolate within it if it is narrow enough.
                weight, low, high = bins[lower].tolist()
                if high - low <= rtol * abs(low):
                    return high - (high - low) * (float(running[lower]) - total / 2) / weight
            histogram = zoom(low, high)


def distribution(values: Array, weights: Array, low: float, high: float) -> Histogram:
    """Build the histogram of one block's values in the window `[low, high]`."""
    histogram = Histogram.empty(low, high)
    scratch = np.empty(STRETCH, np.int64)
    fill_bins(frozen(values), frozen(weights), *histogram.window, scratch, histogram.bins)
    return histogram
