"""Build weighted histograms of the values in a window `[low, high]`.

Bins are equally spaced in a float's bit pattern, so their scale is roughly logarithmic. Each row of
`bins` holds a bin's total weight, minimum and maximum. The first row holds only the weight below
the window, and the last row only the weight above it.
"""

import numpy as np

from ..arrays import Array
from .intrinsics import float_bits
from .jit import at, helper, kernel, routine

# This many values are binned at a time, so that the scratch space stays in the cache.
STRETCH = 2048


@helper
def _sort_key(value: float) -> np.uint64:
    """Return an integer that rises with the value."""
    bits = float_bits(value + 0.0)  # turns -0.0 into 0.0
    # Flip all the bits of a negative float, and only the sign bit of any other.
    return at(bits) ^ (at(bits >> 63) | (at(1) << at(63)))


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
        chosen[at(count)] = i
        count += (low <= values[i]) & (values[i] <= high)
    # A bin spans `2**shift` keys, the fewest with which the bins cover the window.
    shift = at(0)
    while key_range >> shift >= at(len(bins) - 2):
        shift += at(1)
    for k in range(count):
        value, weight = values[at(chosen[k])], weights[at(chosen[k])]
        if weight > 0.0:
            place = ((_sort_key(value) - first_key) >> shift) + at(1)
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
