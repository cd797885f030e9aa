"""Reduce a quantile fit to the rows near it, and one mean row for each side of them.

This is the preprocessing of Portnoy and Koenker (1997). Each row has a side: 1 or −1 if its
residual is beyond the band, with that sign, and 0 if it is near the fit. A residual of at most
`tie` in magnitude counts as 0.
"""

from typing import Any

import numpy as np

from ..._data.blocks import Block, RowState, join
from ..._data.inputs import Data
from ..._data.layouts.dense import dense_design
from ..._kernels.arrays import Array, frozen
from ..._linalg.direct import SUM_ROUNDING, DirectSystem
from ..._linalg.penalty import Penalty
from ..._solvers.problem import Problem
from .band import rows_hessian

# The median nonzero residual is only the unit of `tol`, so this relative accuracy is enough.
_MEDIAN_RTOL = 0.02
_MEDIAN_WINDOW = 2.0  # The search for that median starts within this factor of its guess.


def _near_rows_and_sums(block: Block, sides: Array) -> Any:
    """Return the near rows, and a row of weighted sums for each side: of X's columns, 1 and y."""
    near = np.flatnonzero((sides == 0) & (block.weights > 0))
    shares = [block.weights * (sides == side) for side in (-1, 1)]
    sums = np.array([np.append(block.X.rmatvec(s), np.einsum("i,i", s, block.y)) for s in shares])
    return [block.data.take(near)] if len(near) else [], sums


def _restore_collinearity(problem: Problem, near: Data, means: Array) -> Array:
    """Make the mean rows obey the exact linear relations that hold among the near rows' columns.

    Rounding in the means breaks such a relation slightly. The fit would exploit that, and give
    collinear columns huge coefficients.
    """
    # Find the relations: the combinations of columns that are constant over the near rows.
    hessian = rows_hessian(problem, near)
    varies, norms = hessian.varies, np.sqrt(hessian.diagonal + hessian.mean**2)
    null = DirectSystem(hessian, Penalty(), varies).null
    null = np.hstack([null, np.eye(len(norms))[:, ~varies & (norms > 0)]])
    if not null.size:
        return means
    norms[norms == 0] = 1.0
    null = np.linalg.qr(null * norms[:, None])[0]

    # Measure how far each mean row departs from those constants, which any near row shows.
    near_row = near.X[0:1].toarray()
    departures = (means - near_row * problem.fit_intercept) / norms @ null

    # A large departure is real, as when no near row has some level. So the SVD separates the
    # departures by their magnitude, and only those at the level of rounding are removed.
    left, values, right = np.linalg.svd(departures, full_matrices=False)
    rounding = np.where(values <= SUM_ROUNDING, values, 0.0)
    return means - (left * rounding) @ right @ null.T * norms


def reduced_rows(problem: Problem, sides: RowState) -> Data:
    """Build the smaller problem's rows: the near ones, and a weighted mean row for each side."""
    pieces, sums = problem.scan(_near_rows_and_sums, state=sides)
    near = join(pieces)
    del pieces  # The last join below can then reuse their memory.
    x_sums, weights, y_sums = sums[:, :-2], sums[:, -2], sums[:, -1]
    has_rows = weights > 0
    if not has_rows.any():
        return near
    weights = weights[has_rows]
    x_means = _restore_collinearity(problem, near, x_sums[has_rows] / weights[:, None])
    y_means = y_sums[has_rows] / weights
    return join([near, Data(dense_design(x_means), frozen(y_means), frozen(weights))])


def _check_block(block: Block, sides: Array, theta: Array, tie: float, *window: float) -> Any:
    r = block.residuals(theta)
    crossed = (r * sides < 0) & (block.weights > 0)
    histogram = block.kernels.distribution(np.abs(r), block.weights * (np.abs(r) > tie), *window)
    return (int(np.count_nonzero(crossed)), histogram), sides * ~crossed


class SideCheck:
    """Checks a fit of the smaller problem against all rows, in one pass.

    `crossed` counts the rows whose residual's sign differs from their side. The new `sides` have
    those rows as near.
    """

    def __init__(
        self, problem: Problem, sides: RowState, theta: Array, tie: float, median_guess: float
    ) -> None:
        self._problem, self._theta, self._tie = problem, theta, tie
        window = median_guess / _MEDIAN_WINDOW, median_guess * _MEDIAN_WINDOW
        totals, self.sides = problem.scan_map(_check_block, theta, tie, *window, state=sides)
        self.crossed, self._histogram = totals

    def median_residual(self) -> float:
        """Return the median magnitude of the nonzero residuals. This may take further passes."""

        def histogram_within(*window: float) -> Any:
            (_, histogram), _ = self._problem.scan_map(
                _check_block, self._theta, self._tie, *window, state=self.sides
            )
            return histogram

        return self._histogram.median(histogram_within, _MEDIAN_RTOL)
