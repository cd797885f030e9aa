"""The array type of annotations, and helpers that every layer uses."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
_BLAS_THREADS_FROM = 10_000  # OpenBLAS starts threads for vectors longer than this.


def frozen(array: Array) -> Array:
    """A read-only view. Numba would compile a kernel twice if it got writable arrays as well."""
    view = array.view(np.ndarray)
    view.flags.writeable = False
    return view


def dot(a: Array, b: Array) -> float:
    """An inner product that wakes no BLAS threads, which would compete with our own."""
    return float(a @ b if len(a) < _BLAS_THREADS_FROM else np.einsum("i,i", a, b))


def symmetric(upper: Array) -> Array:
    """The symmetric matrix that has this upper triangle."""
    return np.where(np.tri(len(upper), dtype=bool), upper.T, upper)


TIE = 1e-9  # A median averages two neighbours where the running weight is this near to one half.


def weighted_quantiles(values: Array, weights: Array, shares: Sequence[float]) -> Array:
    """Two neighbours are averaged where the running weight meets a share. Weights are positive."""
    if (weights == weights[0]).all():  # Sorting is several times quicker than finding the order.
        values = np.sort(values)
    else:
        order = np.argsort(values)
        values, weights = values[order], weights[order]
    running = np.cumsum(weights)
    marks = np.array(shares)[:, None] + [-TIE, TIE]
    places = np.minimum(running.searchsorted(running[-1] * marks), len(values) - 1)
    return values[places].sum(axis=1) / 2


def weighted_median(values: Array, weights: Array | None) -> float:
    """Values of no weight don't count, and the result is 0 where none has any. Weights that are
    all equal may be given as None.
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
