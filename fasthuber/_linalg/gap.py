"""Compute the duality gap, which bounds how far the objective is above its minimum.

The gap is the sum of three Fenchel gaps and of what rounding hides. The three are those of the
rows' loss, of the penalty, and of the surrogates (quadratics that stand for rows no longer held).
Any dual values, one for each row, give a bound. docs/derivations.md has the proof.
"""

from typing import NamedTuple

import numpy as np

from .._kernels.arrays import Array, dot
from .numerics import ROUNDING
from .penalty import Penalty

# Where the inliers' share is smaller, it counts as this, which keeps the gap finite.
_LEAST_INLIERS = 1e-3


def rows_gap(fenchel: float, infeasibility: float, outlying: float) -> float:
    """Return the rows' part of the gap: their Fenchel gap, plus a charge for `infeasibility`.

    A dual value beyond its bound costs as much as its residual may yet grow. That growth is taken
    to be the loss's threshold where most rows are inliers, and far more where few are. `outlying`
    is the share of rows that are not inliers.
    """
    return fenchel + infeasibility / max(1 - outlying, _LEAST_INLIERS) ** 2


class DualPoint(NamedTuple):
    """What the gap needs of dual values `ν` that sum to 0, if there is an intercept."""

    gradient: Array  # `Σ sᵢ νᵢ xᵢ` for row weights `s`, plus the surrogates' gradient
    convexity: Array  # the least curvature that each column is counted on to have
    diagonal: Array  # the diagonal of the Hessian

    def gap(self, penalty: Penalty, w: Array, rows: float) -> float:
        """Return the whole gap at the coefficients `w`, of which `rows` is the rows' part."""
        rounding = (ROUNDING / 4 * term_size(self.diagonal, w)) ** 2 / 2
        return rows + penalty.gap(w, self.gradient, self.convexity) + rounding


def term_size(diagonal: Array, w: Array) -> float:
    """Measure the terms of the centred `X @ w`, before they cancel."""
    return float(np.sqrt(dot(w * diagonal, w)))
