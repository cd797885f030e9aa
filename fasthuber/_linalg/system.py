"""The linear systems of one Newton step: `(scatter + ridge) · move = rhs`, on free columns."""

from abc import ABC, abstractmethod
from typing import NamedTuple

import numpy as np

from .._kernels.arrays import Array, dot
from .hessian import Hessian
from .penalty import Penalty


class Accuracy(NamedTuple):
    goal: float  # a duality gap that is small enough
    # A rough solve will do unless the model falls by less than this. Then the fit may be over,
    # and the answer must be exact enough to prove that.
    finish: float = np.inf


class System(ABC):
    exact: bool  # whether solves are direct, so that many of them cost little
    convexity: Array  # the least curvature that the duality gap counts on, for each column
    damping_units: Array  # what a damping of 1 adds to the diagonal
    unresolved = False  # It took a direction for constant that typical rows show is not.

    def __init__(self, hessian: Hessian, penalty: Penalty, usable: Array) -> None:
        self.hessian, self.penalty, self.usable = hessian, penalty, usable

    def _count_on(self, share: float) -> None:
        """Assume that each combination of columns is constant, or has at least this share of their
        variance.
        """
        least = np.maximum(share * self.hessian.diagonal, self.penalty.curvature)
        self.convexity = np.where(self.usable, least, np.inf)

    @property
    def null(self) -> Array:
        """The constant directions that it found, as columns of coefficients."""
        return np.empty((len(self.usable), 0))

    @property
    def needed_factorisation(self) -> bool:
        """Whether iteration proved too slow, so that the next step's system needn't try it."""
        return False

    def gap(self, residual: Array) -> float:
        """What a solve's residual adds to the duality gap."""
        return dot(residual, residual / self.convexity) / 2

    def matvec(self, w: Array) -> Array:
        return self.hessian.scatter_times(w)

    def consistent(self, gradient: Array, size: float) -> Array:
        """Remove the gradient's rounding along constant directions. `size` is that of the rows'
        derivatives.
        """
        return gradient

    def subsystem(self, columns: Array) -> "System | None":
        """A direct one for these columns, where that is better than solving this one."""
        return None

    @abstractmethod
    def solve(
        self, rhs: Array, free: Array, damping: float, accuracy: Accuracy
    ) -> tuple[Array, Array]:
        """The move, and the scatter times it. `rhs` is 0 outside the mask `free`."""
