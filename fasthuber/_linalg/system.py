"""Define the interface for the linear systems of one Newton step, `(S + ridge) · move = rhs`.

The scatter matrix `S` is the weighted Gram matrix of the centred columns. The mask `usable` marks
the columns that may ever move, and the mask `free` those that may move in one solve. A constant
direction is a null vector of `S`: a combination of columns that is the same in every row. The
duality gap bounds the objective's distance from its minimum. Subclasses solve directly or by
iteration.
"""

from abc import ABC, abstractmethod
from typing import NamedTuple

import numpy as np

from .._kernels.arrays import Array, dot
from .hessian import Hessian
from .penalty import Penalty


class Accuracy(NamedTuple):
    goal: float  # a duality gap that is small enough
    # If the predicted decrease is below this, the step may have to prove convergence, and so is
    # solved accurately. Otherwise a rough solve will do.
    exact_below: float = np.inf

    # Each layer of a step may use half of the gap that the layer above it may use. So the errors of
    # all layers together stay within the goal.
    @property
    def of_subproblem(self) -> float:
        return self.goal / 2

    @property
    def of_solve(self) -> float:
        return self.goal / 4

    @property
    def of_inner_solve(self) -> float:
        return self.goal / 8


class System(ABC):
    exact: bool  # whether solves are direct, so that many of them cost little
    convexity: Array  # the least curvature that the duality gap assumes, for each column
    damping_units: Array  # what a damping of 1 adds to the diagonal
    unresolved = False  # whether typical rows vary along a direction that was taken as constant

    def __init__(self, hessian: Hessian, penalty: Penalty, usable: Array) -> None:
        self.hessian, self.penalty, self.usable = hessian, penalty, usable

    def _assume_convexity(self, share: float) -> None:
        """Assume that each combination of columns is constant, or has at least this share of their
        variance.
        """
        least = np.maximum(share * self.hessian.diagonal, self.penalty.curvature)
        self.convexity = np.where(self.usable, least, np.inf)

    @property
    def null(self) -> Array:
        """The constant directions that were found, as columns of coefficients."""
        return np.empty((len(self.usable), 0))

    @property
    def needed_factorisation(self) -> bool:
        """Whether iteration proved too slow, so that the next step's system needn't try it."""
        return False

    def gap(self, residual: Array) -> float:
        """Return the part of the duality gap that is due to a solve's residual."""
        return dot(residual, residual / self.convexity) / 2

    def matvec(self, w: Array) -> Array:
        return self.hessian.scatter_times(w)

    def without_null_rounding(self, gradient: Array, size: float) -> Array:
        """Remove the gradient's rounding error along constant directions.

        `size` is the typical magnitude of the loss's derivative in a row.
        """
        return gradient

    def subsystem(self, columns: Array) -> "System | None":
        """Return a direct system for these columns, or None if this system is the better one."""
        return None

    @abstractmethod
    def solve(
        self, rhs: Array, free: Array, damping: float, accuracy: Accuracy
    ) -> tuple[Array, Array]:
        """Return the move, and the scatter times the move. `rhs` is 0 outside the mask `free`.

        `damping` adds a ridge that shortens the move.
        """
