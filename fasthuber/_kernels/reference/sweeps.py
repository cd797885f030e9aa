"""Passes that find the residuals and their products with X together.

A compiled kernel does each of them with one read of X.
"""

from typing import Any

import numpy as np
import scipy.sparse as sp

from ..arrays import Array
from ..layouts import Matrix
from ..loss import Loss
from ..operands import SweepQuery, SweepSums
from .median import distribution
from .products import centred, matvec, rmatvec, sandwich
from .residuals import evaluate


def gradient_pass(X: Matrix, y: Array, s: Array, theta: Array, loss: Loss) -> tuple[Array, Array]:
    """The gradient of the weighted loss at `theta`, and the residuals."""
    r = matvec(X, theta[:-1], theta[-1]) - y
    return rmatvec(X, s * loss.derivative(r)), r


@np.errstate(all="ignore")  # The first sweep may meet values that have not been checked.
def sweep(
    X: Matrix, y: Array, s: Array, centre: Array, was_core: Array, query: SweepQuery
) -> SweepSums:
    """All that a step of `JointNewton` needs.

    The Gram matrix is that of the core rows, which lie well within the threshold. Only the rows
    that have entered or left the core since `was_core` change it.
    """
    values = centred(X, centre)
    r = values @ query.theta[:-1] + query.theta[-1] - (y - query.offset)
    totals, sizes = evaluate(query.loss, s, r, None)
    weighted_psi = s * query.loss.derivative(r)
    in_window = s * ((query.low <= sizes) & (sizes <= query.high))
    outliers_psi = weighted_psi * (1 - query.loss.curvature(r))
    vectors = np.column_stack([weighted_psi, outliers_psi, np.where(r > 0, in_window, -in_window)])
    core = (query.core_loss.curvature(r) > 0).astype(np.uint8)
    return SweepSums(
        sandwich(X, centre, s * core - s * was_core),
        np.vstack([values.T @ vectors, vectors.sum(axis=0)]),
        totals[:4],
        float(in_window.sum()),
        distribution(sizes, s, query.low, query.high),
        _largest_magnitudes(values) if query.wants_extents else np.zeros(X.d),
        core,
    )


def _largest_magnitudes(values: Any) -> Array:
    if not sp.issparse(values):
        return np.abs(values).max(axis=0)
    largest = np.zeros(values.shape[1])
    np.maximum.at(largest, values.indices, np.abs(values.data))
    return largest
