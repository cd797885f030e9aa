"""Weighted histograms whose bins are even in a float's bit pattern, so about logarithmic."""

import numpy as np

from .intrinsics import float_bits
from .jit import Array, helper, kernel
from .rows import at


@helper
def _rank(value: float) -> np.uint64:
    """An integer that rises with the value."""
    bits = float_bits(value + 0.0)  # turns -0.0 into 0.0
    return at(bits) ^ (at(bits >> 63) | (at(1) << at(63)))


@kernel
def fill_bins(values: Array, weights: Array, low: float, high: float, bins: Array) -> None:
    """Update each bin's weight, least and greatest value. The end bins take what lies outside."""
    first, last, top = _rank(low), _rank(high), at(len(bins) - 1)
    shift = at(0)
    while (last - first) >> shift >= top - at(1):
        shift += at(1)
    for i in range(len(values)):
        if weights[i] > 0.0:
            rank = _rank(values[i])
            k = min((max(rank, first) - first) >> shift, top - at(1)) + at(rank >= first)
            bins[k, 0] += weights[i]
            bins[k, 1] = min(bins[k, 1], values[i])
            bins[k, 2] = max(bins[k, 2], values[i])
