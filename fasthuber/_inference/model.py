"""Describe what a covariance is computed for, and sum Gram matrices in its whitened basis."""

from typing import Any, NamedTuple

import numpy as np

from .._data.blocks import Block
from .._data.design import Design
from .._kernels.arrays import Array, symmetric
from .._solvers.problem import Problem
from .basis import Basis


class Model(NamedTuple):
    problem: Problem
    reported: Array  # a mask of the coefficients, with the intercept last
    absorbed: Array  # a mask of the columns
    is_survey: bool  # whether weights are sampling weights, and not counts

    @property
    def size(self) -> float:
        """The sample size."""
        return self.problem.count if self.is_survey else self.problem.weight


def unit_shares(block: Block, size: float, is_survey: bool) -> Any:
    """The share of the whole weight that one sampled unit of each row has.

    A count of 3 stands for three such units, and a sampling weight for one.
    """
    return block.weights if is_survey else 1 / size


def whitened_gram(X: Design, basis: Basis, centre: Array, weights: Array) -> Array:
    """`Σ weightsᵢ zᵢ zᵢᵀ` for the whitened rows z, or for the rows about the `centre` if the basis
    is well conditioned. That is far quicker, and `whiten` then finishes the sum.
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
    """Finish a sum of `whitened_gram` over the blocks."""
    if not basis.is_well_conditioned:
        return gram
    vectors = about_centre(basis.vectors, centre)
    return vectors.T @ symmetric(gram) @ vectors


def about_centre(thetas: Array, centre: Array) -> Array:
    """The coefficients that give the same fitted values for the columns less their `centre`."""
    return np.vstack([thetas[:-1], thetas[-1] + centre @ thetas[:-1]])
