"""Compute a block's residuals together with the sums that a solver needs from them.

A compiled kernel does each of these functions with one read of X. `s` holds the rows' weights, ψ is
the loss's derivative, and `theta` holds the coefficients with the intercept last.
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
    """Return the gradient of the weighted loss at `theta`, and the residuals."""
    r = matvec(X, theta[:-1], theta[-1]) - y
    return rmatvec(X, s * loss.derivative(r)), r


@np.errstate(all="ignore")  # The first sweep may meet values that have not been checked.
def sweep(
    X: Matrix, y: Array, s: Array, centre: Array, was_core: Array, query: SweepQuery
) -> SweepSums:
    """Compute all the sums for one Newton step in the coefficients and the threshold together.

    The step's Hessian is the Gram matrix of the core rows, which lie well within the threshold.
    Only its change is returned, from the rows that have entered or left the core since `was_core`.
    The window is the range of absolute residuals from `query.low` to `query.high`, around their
    expected median.
    """
    values = centred(X, centre)
    r = values @ query.theta[:-1] + query.theta[-1] - (y - query.offset)
    totals, abs_residuals = evaluate(query.loss, s, r, None)
    weighted_psi = s * query.loss.derivative(r)
    in_window = s * ((query.low <= abs_residuals) & (abs_residuals <= query.high))
    outliers_psi = weighted_psi * (1 - query.loss.curvature(r))
    # Products of X with these give the gradient, how that changes with the threshold, and how the
    # median absolute residual changes with the coefficients.
    vectors = np.column_stack([weighted_psi, outliers_psi, np.where(r > 0, in_window, -in_window)])
    core = (query.core_loss.curvature(r) > 0).astype(np.uint8)
    return SweepSums(
        sandwich(X, centre, s * core - s * was_core),
        np.vstack([values.T @ vectors, vectors.sum(axis=0)]),
        totals[:4],
        float(in_window.sum()),
        distribution(abs_residuals, s, query.low, query.high),
        _largest_magnitudes(values) if query.wants_extents else np.zeros(X.d),
        core,
    )


def _largest_magnitudes(values: Any) -> Array:
    if not sp.issparse(values):
        return np.abs(values).max(axis=0)
    largest = np.zeros(values.shape[1])
    np.maximum.at(largest, values.indices, np.abs(values.data))
    return largest
