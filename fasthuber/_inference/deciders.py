"""Count how many rows or clusters really decide each coefficient.

A coefficient is a weighted sum of the rows' scores, so the design alone splits its variance into
shares γ that add up to 1. With equal shares `1 / Σγ²` would be their number, so it is called the
effective number (Carter, Schnepel and Steigerwald, 2017). Only rows with curvature have a share.

For a quantile, those are the few rows near the fit, and their expected number is counted. Their
actual number also sets the standard error, so a warning based on it would spare just the samples
whose errors came out too small.
"""

from typing import Any, NamedTuple

import numpy as np

from .._data.blocks import Block
from .._data.design import Design
from .._kernels.arrays import Array, symmetric
from .._solvers.problem import Problem
from .basis import Basis
from .influence import Terms
from .model import Model, about_centre

# A variance is estimated with about as many degrees of freedom as it has deciders. With fewer than
# these, 95% intervals cover less than 92%. Rows need fewer, since `missing_variance` helps them.
FEW_ROWS, FEW_CLUSTERS = 10, 13
# With fewer rows than this beyond a quantile, for each parameter, the fit bends to its own tail and
# no error is reliable (Chernozhukov and Fernández-Val, 2011). At 2, intervals cover about 88%.
FEW_TAIL_ROWS = 4
NO_DECIDERS = 1e-3  # With fewer deciders than this, a coefficient rests on outliers alone.
_NEGLIGIBLE_SHARE = 0.01  # Rows below this add less than 1 / 100 to `Σγ²`, all together.
# Up to this share of a block's rows, a copy of them in NumPy is quicker than a kernel on them all.
_WORTH_COPYING = 0.25


def _about_typical_levels(vectors: Array, problem: Problem) -> Array:
    """Centre each factor's level effects on those of typical rows, and adjust the intercept.

    Each column of `vectors` holds coefficients, and keeps its fitted values. Common levels then
    have small effects, which tightens the bound in `_rows_that_matter`. Measured from a rare
    reference level, all effects would be large.
    """
    vectors = vectors.copy()
    for k, factor in enumerate(problem.shape.factors):
        typical = vectors[problem.typical_rows.codes()[:, k]].mean(axis=0)
        vectors[factor.start : factor.stop] -= typical
        vectors[-1] += typical
    return vectors


class Responses(NamedTuple):
    """How the reported coefficients respond to a row's score."""

    vectors: Array  # a column for each; a row times that, squared, is its share for a unit weight
    scales: Array  # the factors of the squared columns, in a bound on a row's largest share
    centre: Array

    @classmethod
    def of(
        cls, model: Model, basis: Basis, hessian: Array | None, survey_gram: Array | None
    ) -> "Responses":
        """Both matrices are of the whitened rows. `hessian` is the expected one, or None if that is
        the identity. `survey_gram` is the same with squared weights, or None if weights are counts.
        """
        reported, centre = basis.vectors[model.reported], model.problem.centre
        solved = reported if hessian is None else reported @ np.linalg.pinv(hessian, hermitian=True)
        if survey_gram is None:
            variances = np.einsum("jk,jk->j", solved, reported) / model.size
        else:
            variances = np.einsum("jk,jk->j", solved @ survey_gram, solved)
        vectors = basis.vectors @ solved.T / np.sqrt(np.where(variances > 0, variances, np.inf))
        vectors = _about_typical_levels(vectors, model.problem)
        scales = np.square(about_centre(vectors, centre)).max(axis=1, initial=0.0)
        return cls(vectors, scales, centre)

    def none(self) -> "Responses":
        """The responses of no coefficient, for sums whose deciders are not wanted."""
        return self._replace(vectors=self.vectors[:, :0])

    def total_shares(self, X: Design, weights: Array) -> Array:
        """For each coefficient, the weighted sum of the rows' squared responses."""
        if not self.vectors.size:
            return np.zeros(0)
        vectors = about_centre(self.vectors, self.centre)
        gram = symmetric(X.sandwich(self.centre, weights))
        return np.einsum("jk,jk->k", vectors, gram @ vectors)

    def row_shares(self, block: Block, terms: Terms, units: Any) -> tuple[Array, Array, Array]:
        """Return the rows whose share in some coefficient is not negligible, the largest share of
        each, and their part in each coefficient's `Σγ²`. A row's share is the one that it would
        have as an inlier.
        """
        potential = terms.inlier_curvatures * np.square(units)
        rows = self._rows_that_matter(block, potential)
        largest, concentration = np.zeros(len(rows)), np.zeros(self.vectors.shape[1])
        if not len(rows):
            return rows, largest, concentration
        chosen, potential = block.X.take(rows), np.broadcast_to(potential, block.X.n)[rows]
        actual = (block.weights * units * terms.expected_h)[rows] * potential
        for part in chosen.chunks(len(concentration)):
            squares = np.square(chosen[part].matmat(self.vectors))
            largest[part] = squares.max(axis=1) * potential[part]
            concentration += actual[part] @ np.square(squares)
        return rows, largest, concentration

    def _rows_that_matter(self, block: Block, potential: Any) -> Array:
        """Leave out the rows whose shares are negligible, by two bounds on the largest of them."""
        X = block.X
        # By Cauchy and Schwarz, a square of a sum is at most its length times the sum of squares.
        bounds = X.squared_norms(self.centre, self.scales)
        bounds += self.scales[-1]
        bounds *= potential
        rows = np.flatnonzero(bounds > _NEGLIGIBLE_SHARE / (X.longest_row + 1))
        rows = rows[block.weights[rows] > 0]
        if not len(rows):
            return rows
        # The sum of a row's shares is a closer bound, and a dearer one.
        if len(rows) > _WORTH_COPYING * X.n:
            totals = X.projected_norms(self.vectors)[rows]
        else:
            totals = X.take(rows).on(compiled=False).projected_norms(self.vectors)
        return rows[totals * np.broadcast_to(potential, X.n)[rows] > _NEGLIGIBLE_SHARE]
