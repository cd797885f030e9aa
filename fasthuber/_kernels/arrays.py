"""Define the `Array` type, and the small numerical helpers that every layer uses."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Values = Any  # an array in NumPy, and a single number in a kernel
# The rounding error of a sum of a few terms, as a share of their size.
ROUNDING = 4 * float(np.finfo(np.float64).eps)
_BLAS_THREADS_FROM = 10_000  # OpenBLAS starts threads for vectors longer than this.


def frozen(array: Array) -> Array:
    """Return a read-only view. Numba compiles separately for writable and read-only arrays."""
    view = array.view(np.ndarray)
    view.flags.writeable = False
    return view


def dot(a: Array, b: Array) -> float:
    """Compute an inner product without waking BLAS threads, which would compete with ours."""
    return float(a @ b if len(a) < _BLAS_THREADS_FROM else np.einsum("i,i", a, b))


def symmetric(upper: Array) -> Array:
    """Return the symmetric matrix that has this upper triangle."""
    return np.where(np.tri(len(upper), dtype=bool), upper.T, upper)


# A running sum of weights counts as equal to a quantile's share if they differ by at most this
# fraction of the total weight. It is a generous allowance for rounding in the sum.
TIE = 1e-9


class Weighted(NamedTuple):
    values: Array
    weights: Array

    def scaled(self, factor: float) -> "Weighted":
        return Weighted(self.values, self.weights * factor)


def weighted_quantiles(values: Array, weights: Array, shares: Sequence[float]) -> Array:
    """Return the quantiles at `shares`, which lie from 0 to 1. The weights must be positive.

    A quantile is the first sorted value at which the running weight reaches that share of the
    total. If it meets the share exactly, that value and the next are averaged.
    """
    if (weights == weights[0]).all():  # Sorting is several times quicker than finding the order.
        values, running = np.sort(values), np.arange(1.0, len(values) + 1)
    else:
        order = np.argsort(values)
        values, running = values[order], weights[order].cumsum()
    # Look just below and just above each share. Both find the same value, unless there is a tie.
    marks = np.array(shares)[:, None] + [-TIE, TIE]
    places = np.minimum(running.searchsorted(running[-1] * marks), len(values) - 1)
    return values[places].sum(axis=1) / 2


def weighted_median(values: Array, weights: Array | None) -> float:
    """Return the weighted median of the values of positive weight, or 0 if there are none.

    Equal weights may be given as None.
    """
    if weights is not None:
        if not weights.all():
            counted = weights > 0
            values, weights = values[counted], weights[counted]
        if not len(values):
            return 0.0
    if weights is None or (weights == weights[0]).all():  # Selection is quicker than sorting.
        half = len(values) // 2
        parted = values.copy()
        parted.partition(half)
        return float(parted[half] if len(values) % 2 else (parted[:half].max() + parted[half]) / 2)
    return float(weighted_quantiles(values, weights, [0.5])[0])


# Elementwise functions
# ---------------------
# A formula that uses only these and arithmetic is written once and serves both back ends.
# `compiled/rows.py` gives Numba their scalar forms.


def minimum(a: Values, b: Values) -> Values:
    return np.minimum(a, b)


def maximum(a: Values, b: Values) -> Values:
    return np.maximum(a, b)


def clip(value: Values, low: Values, high: Values) -> Values:
    return np.minimum(np.maximum(value, low), high)


def square(value: Values) -> Values:
    """Use this for `value ** 2`, which Numba compiles to a loop that prevents vectorising."""
    return value * value


def where(condition: Values, if_true: Values, if_false: Values) -> Values:
    return np.where(condition, if_true, if_false)
