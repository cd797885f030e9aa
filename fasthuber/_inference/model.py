"""Hold the inputs of a covariance estimate, and compute weighted Gram matrices of whitened rows.

A whitened row is `[x, 1] @ basis.vectors`. In that basis the Hessian is the identity.
"""

from typing import Any, NamedTuple

import numpy as np

from .._data.blocks import Block
from .._data.design import Design
from .._kernels.arrays import Array, symmetric
from .._solvers.problem import Problem
from .basis import Basis


class Model(NamedTuple):
    problem: Problem
    reported: Array  # true for each coefficient that is reported, with the intercept last
    absorbed: Array  # true for the columns of factors that are fitted but not reported
    is_survey: bool  # whether weights are sampling weights, and not counts

    @property
    def size(self) -> float:
        """The sample size."""
        return self.problem.count if self.is_survey else self.problem.weight


def unit_shares(block: Block, size: float, is_survey: bool) -> Any:
    """Return the share of the whole weight that one observation of each row has.

    A row with a count of 3 is three observations, each with the share `1 / size`. A row with a
    sampling weight is one observation, which has the row's whole share.
    """
    return block.weights if is_survey else 1 / size


def gram_part(X: Design, basis: Basis, centre: Array, weights: Array) -> Array:
    """Return one block's part of `Σ weightsᵢ zᵢ zᵢᵀ`, for the whitened rows z.

    Add up the parts, and pass the total to `whiten`. If the basis is well conditioned, a part is
    only centred, which is far quicker, and `whiten` changes the basis.
    """
    if basis.is_well_conditioned:
        return X.sandwich(centre, weights)
    total = np.zeros((basis.vectors.shape[1],) * 2)
    for part in X.chunks(len(total), total.size):
        if weights[part].any():
            rows = X[part].matmat(basis.vectors)
            total += rows.T @ (rows * weights[part, None])
    return total


def whiten(gram: Array, basis: Basis, centre: Array) -> Array:
    """Finish a sum of `gram_part` over the blocks."""
    if not basis.is_well_conditioned:
        return gram
    vectors = about_centre(basis.vectors, centre)
    return vectors.T @ symmetric(gram) @ vectors


def about_centre(thetas: Array, centre: Array) -> Array:
    """Return coefficients that give the same fitted values for the columns less `centre`."""
    return np.vstack([thetas[:-1], thetas[-1] + centre @ thetas[:-1]])
