"""Weighted histograms whose bins are even in a float's bit pattern, so about logarithmic.

A row of `bins` is a weight, and the least and the greatest value. The first row takes the weight
below the window, and the last that above it; these two keep no values.
"""

import numpy as np

from ..arrays import Array
from .intrinsics import float_bits
from .jit import at, helper, kernel, routine

STRETCH = 2048  # So many values are binned at a time, so that the scratch space stays in the cache.


@helper
def _rank(value: float) -> np.uint64:
    """An integer that rises with the value."""
    bits = float_bits(value + 0.0)  # turns -0.0 into 0.0
    return at(bits) ^ (at(bits >> 63) | (at(1) << at(63)))


@routine
def add_to_bins(
    values: Array, weights: Array, low: float, high: float, chosen: Array, bins: Array
) -> None:
    """Most values lie outside the window, and cost only vector sums. `chosen` is scratch."""
    below = above = 0.0
    for i in range(len(values)):
        below += weights[i] if values[i] < low else 0.0
        above += weights[i] if values[i] > high else 0.0
    bins[0, 0] += below
    bins[-1, 0] += above
    first, width, count = _rank(low), _rank(high) - _rank(low), 0
    for i in range(len(values)):
        chosen[at(count)] = i
        count += (low <= values[i]) & (values[i] <= high)
    shift = at(0)
    while width >> shift >= at(len(bins) - 2):
        shift += at(1)
    for k in range(count):
        value, weight = values[at(chosen[k])], weights[at(chosen[k])]
        if weight > 0.0:
            place = ((_rank(value) - first) >> shift) + at(1)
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
