"""The duality gap: a bound on `f − f*` from any dual values. See docs/derivations.md.

It is the sum of three Fenchel gaps (the rows', the penalty's and the surrogates') and of what
rounding hides.
"""

from typing import NamedTuple

import numpy as np

from .._kernels.arrays import Array, dot
from .numerics import ROUNDING
from .penalty import Penalty

# Where the inliers' share is smaller, it counts as this, which keeps the gap finite.
_LEAST_INLIERS = 1e-3


def rows_gap(fenchel: float, infeasibility: float, outlying: float) -> float:
    """A dual value beyond its bound costs as much as its residual may yet grow. That is taken to
    be the threshold where most rows are inliers, and far more where few are.
    """
    return fenchel + infeasibility / max(1 - outlying, _LEAST_INLIERS) ** 2


class DualPoint(NamedTuple):
    """What the gap needs of dual values `ν` that sum to 0, if there is an intercept."""

    gradient: Array  # `Σ sᵢ νᵢ xᵢ`, and that of the surrogates
    convexity: Array  # the least curvature that each column is counted on to have
    diagonal: Array  # the diagonal of the Hessian

    def gap(self, penalty: Penalty, w: Array, rows: float) -> float:
        rounding = (ROUNDING / 4 * term_size(self.diagonal, w)) ** 2 / 2
        return rows + penalty.gap(w, self.gradient, self.convexity) + rounding


def term_size(diagonal: Array, w: Array) -> float:
    """Measure the terms of the centred `X @ w`, before they cancel."""
    return float(np.sqrt(dot(w * diagonal, w)))
