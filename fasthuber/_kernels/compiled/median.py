"""Find weighted medians: by histograms over many blocks, or by selection within one."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ..arrays import TIE, Array, frozen
from .intrinsics import float_bits
from .jit import helper, kernel, routine, uint

# Histograms
# ----------
# Bins are equally spaced in a float's bit pattern, so their scale is roughly logarithmic. Each row
# of `bins` holds a bin's total weight, minimum and maximum. The first row holds only the weight
# below the window, and the last row only the weight above it.

# This many values are binned at a time, so that the scratch space stays in the cache.
STRETCH = 2048


@helper
def _sort_key(value: float) -> np.uint64:
    """Return an integer that rises with the value."""
    bits = float_bits(value + 0.0)  # turns -0.0 into 0.0
    # Flip all the bits of a negative float, and only the sign bit of any other.
    return uint(bits) ^ (uint(bits >> 63) | (uint(1) << uint(63)))


@routine
def add_to_bins(
    values: Array, weights: Array, low: float, high: float, chosen: Array, bins: Array
) -> None:
    """Add the values to `bins`. `chosen` is scratch space for the indices inside the window."""
    below = above = 0.0
    for i in range(len(values)):
        below += weights[i] if values[i] < low else 0.0
        above += weights[i] if values[i] > high else 0.0
    bins[0, 0] += below
    bins[-1, 0] += above
    first_key = _sort_key(low)
    key_range = _sort_key(high) - first_key
    count = 0
    for i in range(len(values)):  # This collects the indices inside the window without a branch.
        chosen[uint(count)] = i
        count += (low <= values[i]) & (values[i] <= high)
    # A bin spans `2**shift` keys, the fewest with which the bins cover the window.
    shift = uint(0)
    while key_range >> shift >= uint(len(bins) - 2):
        shift += uint(1)
    for k in range(count):
        value, weight = values[uint(chosen[k])], weights[uint(chosen[k])]
        if weight > 0.0:
            place = ((_sort_key(value) - first_key) >> shift) + uint(1)
            bins[place, 0] += weight
            least, greatest = bins[place, 1], bins[place, 2]
            bins[place, 1] = value if value < least else least
            bins[place, 2] = value if value > greatest else greatest


@kernel
def fill_bins(
    values: Array, weights: Array, low: float, high: float, chosen: Array, bins: Array
) -> None:
    for first in range(0, len(values), STRETCH):
        part = slice(first, first + STRETCH)
        add_to_bins(values[part], weights[part], low, high, chosen, bins)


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

    def including(self, values: Array, weights: Array) -> "Histogram":
        return self + distribution(values, weights, self.low, self.high)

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
    fill_bins(
        frozen(values), frozen(weights), histogram.low, histogram.high, scratch, histogram.bins
    )
    return histogram


# Selection
# ---------
# This is Hoare's method, without branches, for values that lie in the cache.

# The quantile usually lies within this relative distance of its guess, and few other values do.
_NEAR_GUESS = 0.06


@routine
def weighted_quantile(
    values: Array, weights: Array, share: float, guess: float, kept: Array
) -> float:
    """Return the value at which the running weight reaches `share`. The weights sum to 1.

    Where it equals `share` to within `TIE`, the result is half-way to the next value. `guess` is
    the first pivot, and `kept` is scratch space: two vectors as long as `values`.
    """
    candidates, candidate_weights, count = values, weights, len(values)
    low, high = guess - _NEAR_GUESS * abs(guess), guess + _NEAR_GUESS * abs(guess)
    # If the quantile is near the guess, only the values near the guess remain candidates.
    # `below` is the weight of the values that have been ruled out as too low.
    pivot, below, reached = guess, 0.0, 0.0
    for i in range(count):
        below += weights[i] if values[i] < low else 0.0
        reached += weights[i] if values[i] <= high else 0.0
    if below < share - TIE <= reached:
        candidates, candidate_weights, count = kept[0], kept[1], 0
        for i in range(len(values)):
            candidates[uint(count)], candidate_weights[uint(count)] = values[i], weights[i]
            count += (low <= values[i]) & (values[i] <= high)
    else:
        below = 0.0
    # Each round keeps the candidates on the quantile's side of the pivot. Every value is written,
    # but the count rises only for those that stay, which avoids a branch.
    while count:
        less = equal = 0.0
        for i in range(count):
            less += candidate_weights[i] if candidates[i] < pivot else 0.0
            equal += candidate_weights[i] if candidates[i] == pivot else 0.0
        side = -1.0  # -1 keeps the values below the pivot, and 1 those above it
        if below + less < share - TIE:
            side, below = 1.0, below + less + equal
            if below >= share - TIE:
                break
        remaining = 0
        for i in range(count):
            value = candidates[i]
            kept[0, uint(remaining)], kept[1, uint(remaining)] = value, candidate_weights[i]
            remaining += side * value > side * pivot
        candidates, candidate_weights, count = kept[0], kept[1], remaining
        pivot = candidates[uint(remaining // 2)] if remaining else pivot
    if below > share + TIE:
        return pivot
    # This is a tie, so find the next value that has weight. 1e308 stands for none.
    following = 1e308
    for i in range(len(values)):
        following = min(following, values[i] if (values[i] > pivot) & (weights[i] > 0) else 1e308)
    return 0.5 * (pivot + following)
