"""The weighted median of values spread over blocks, by zooming in on a histogram."""

from collections.abc import Callable

import numpy as np

from .._kernels.bins import fill_bins
from .._kernels.jit import Array
from .matrix import frozen

_EMPTY = np.tile([0.0, np.inf, -np.inf], (2050, 1))
_TIE = 1e-9  # this near to half of the weight, two neighbours are averaged


class Histogram:
    """The weight and the range of the values in each bin from `low` to `high`, and outside."""

    def __init__(self, values: Array, weights: Array, low: float, high: float) -> None:
        self.bins = _EMPTY.copy()
        fill_bins(frozen(values), frozen(weights), low, high, self.bins)

    def __add__(self, other: "Histogram") -> "Histogram":
        both = Histogram.__new__(Histogram)
        both.bins = self.bins.copy()
        both.bins[:, 0] += other.bins[:, 0]
        np.minimum(both.bins[:, 1], other.bins[:, 1], out=both.bins[:, 1])
        np.maximum(both.bins[:, 2], other.bins[:, 2], out=both.bins[:, 2])
        return both


def median(first: Histogram, zoom: Callable[[float, float], Histogram], rtol: float) -> float:
    """The median to within `rtol` of its size, or 0 where nothing has weight.

    `zoom(low, high)` bins all the values again.
    """
    bins = first.bins
    while True:
        running = np.cumsum(bins[:, 0])
        if running[-1] == 0:
            return 0.0
        lower, upper = np.searchsorted(running, running[-1] * np.array([0.5 - _TIE, 0.5 + _TIE]))
        if lower != upper:
            return float(bins[lower, 2] + bins[upper, 1]) / 2
        weight, low, high = bins[lower].tolist()
        if high - low <= rtol * abs(low):
            return high - (high - low) * float(running[lower] - running[-1] / 2) / weight
        bins = zoom(low, high).bins
