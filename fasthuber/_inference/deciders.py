"""How many rows or clusters really decide each coefficient.

A coefficient is a weighted sum of the rows' scores, so the design alone splits its variance into
shares γ that add up to 1. With equal shares `1 / Σγ²` would be their number, so it is called the
effective number (Carter, Schnepel and Steigerwald, 2017). Only rows with curvature have a share.
"""

from typing import Any, NamedTuple

import numpy as np

from .._data.blocks import Block
from .._kernels.arrays import Array
from .basis import Basis
from .influence import Terms
from .model import Model

# A variance is estimated with about as many degrees of freedom as it has deciders. With fewer than
# these, 95% intervals cover less than 92%. Rows need fewer, since `missing_variance` helps them.
FEW_ROWS, FEW_CLUSTERS = 10, 13
# With fewer rows than this beyond a quantile, for each parameter, the fit bends to its own tail and
# no error is reliable (Chernozhukov and Fernández-Val, 2011). At 2, intervals cover about 88%.
FEW_TAIL_ROWS = 4
NO_DECIDERS = 1e-3  # With fewer deciders than this, a coefficient rests on outliers alone.
_NEGLIGIBLE_SHARE = 0.01  # Rows below this add less than 1 / 100 to `Σγ²`, all together.


class Responses(NamedTuple):
    """How the reported coefficients respond to a row's score."""

    vectors: Array  # a column for each; a row times that, squared, is its share for a unit weight
    scales: Array  # the factors of the squared columns, in a bound on a row's largest share
    centre: Array

    @classmethod
    def of(cls, model: Model, basis: Basis, design_gram: Array | None) -> "Responses":
        """`design_gram` is that of the whitened rows under the weights that shares have. With
        counts as weights it is the identity, and None stands for that.
        """
        own, centre = basis.vectors[model.reported], model.problem.centre
        if design_gram is None:
            variances = np.einsum("jk,jk->j", own, own) / model.size
        else:
            variances = np.einsum("jk,jk->j", own @ design_gram, own)
        vectors = basis.vectors @ own.T / np.sqrt(np.where(variances > 0, variances, np.inf))
        centred = np.vstack([vectors[:-1], vectors[-1] + centre @ vectors[:-1]])
        return cls(vectors, np.square(centred).max(axis=1, initial=0.0), centre)

    def row_shares(self, block: Block, terms: Terms, units: Any) -> tuple[Array, Array, Array]:
        """The rows that have a fair share in some coefficient, the largest share of each, and their
        part in each coefficient's `Σγ²`. A row's share is the one that it would have as an inlier.
        """
        X = block.X
        potential = np.broadcast_to(terms.inlier_curvatures * np.square(units), X.n)
        # By Cauchy and Schwarz, a square of a sum is at most its length times the sum of squares.
        bounds = X.squared_norms(self.centre, self.scales) + self.scales[-1]
        rows = np.flatnonzero(bounds * potential > _NEGLIGIBLE_SHARE / (X.longest_row + 1))
        rows = rows[block.weights[rows] > 0]
        largest = np.zeros(len(rows))
        concentration = np.zeros(self.vectors.shape[1])
        if len(rows) and len(concentration):
            chosen = X if len(rows) == X.n else X.take(rows)
            actual = (block.weights * units * terms.h * potential)[rows]
            for part in chosen.chunks(len(concentration)):
                squares = chosen[part].matmat(self.vectors)
                squares *= squares
                # A row's largest share is at most the sum of its shares, which is far quicker to
                # compute. Rows whose sum is negligible are left out.
                totals = squares @ np.ones(len(concentration)) * potential[rows[part]]
                kept = np.flatnonzero(totals > _NEGLIGIBLE_SHARE)
                squares, kept = squares[kept], part.start + kept
                largest[kept] = squares.max(axis=1) * potential[rows[kept]]
                concentration += actual[kept] @ np.square(squares)
        return rows, largest, concentration
