"""Find a Newton step, by minimising a quadratic model of the loss plus the penalty.

A smooth penalty needs one linear solve, by a Gram matrix or by conjugate gradients, whichever is
estimated to cost less. An L1 penalty or a sign constraint needs coordinate descent or an active-set
method. A vector `theta` holds the coefficients `w`, and then the intercept.
"""

from typing import NamedTuple

import numpy as np

from .._data.blocks import Shape
from .._data.problem import Problem
from .._kernels.arrays import Array, dot
from .direct import Accuracy, DirectSystem, System
from .factors import FactorSystem, can_eliminate
from .hessian import (
    DiagonalHessian,
    FullHessian,
    Hessian,
    MatrixFreeHessian,
    StoredHessian,
    WeightedRows,
)
from .iterative import IterativeSystem
from .l1 import CoordinateDescent, WorkingSet, minimise_with_kinks, suits_coordinates
from .penalty import NO_PENALTY, DualPoint, Penalty

MOST_GRAM_COLUMNS = 6000  # A Gram matrix of this many columns takes 288 MB.
_ALWAYS_GRAM = 128  # Up to this many columns, a Gram matrix costs less than a few Python calls.
# LAPACK does this many operations in the time that a product with X spends on one value.
_FLOPS_PER_VALUE = 8 / 3
_LEAST_PRODUCT = 1e5  # The Python calls of a product with X cost as much as this many values.
_PRODUCTS = 100  # Conjugate gradients need this many products in a typical fit with a penalty.
# An unpenalised fit needs this many products, since proving convergence takes far more digits.
_UNPENALISED_PRODUCTS = 1000
_MOST_PRODUCTS = 5000  # One solve takes at most this many products with X.


def gram_cost(shape: Shape) -> float:
    """Estimate the time to build and factorise the Gram matrix, in products with X."""
    if shape.d > MOST_GRAM_COLUMNS:
        return np.inf
    return shape.gram_cost + shape.d**3 / 3 / _FLOPS_PER_VALUE / max(shape.stored, _LEAST_PRODUCT)


def first_form(shape: Shape, penalty: Penalty) -> type[StoredHessian]:
    """Choose what to store of the Hessian, until a fit shows what conjugate gradients cost.

    Eliminating a categorical column is often quicker than the Gram matrix that is chosen here. But
    it can't resolve a numeric column that the categorical ones all but explain.
    """
    products = _PRODUCTS if penalty.shrinks or shape.factors else _UNPENALISED_PRODUCTS
    cheap = shape.d <= _ALWAYS_GRAM or gram_cost(shape) <= products
    return FullHessian if cheap else DiagonalHessian


class Solution(NamedTuple):
    move: Array  # the change of theta
    slope: float  # the slope of the model along it
    dual: DualPoint  # the dual values that the model predicts


class Hints(NamedTuple):
    """What one step's subproblem found that the next can use. A solver that keeps only this
    frees a step's linear system before it builds the next.
    """

    null: Array = np.empty((0, 0))  # the constant directions, as columns
    needed_factorisation: bool = False
    working_set: WorkingSet | None = None
    descent_failed_at: Penalty | None = None  # a penalty at which coordinate descent was too slow


NO_HINTS = Hints()


class Subproblem:
    """The quadratic model of one Newton step, with the intercept eliminated by centring."""

    def __init__(
        self,
        problem: Problem,
        hessian: Hessian,
        penalty: Penalty = NO_PENALTY,
        hints: Hints = NO_HINTS,
        certified: bool = True,
        allowed: Array | bool = True,
    ) -> None:
        """Choose the linear solver, and use the `hints` of the last step.

        A fit that isn't `certified` needn't prove its convergence, and so needs no exact solve.
        Only the `allowed` columns may move.
        """
        self._intercept = problem.fit_intercept
        self.hessian = hessian.of_model(self._intercept)
        usable = self.hessian.varies & allowed
        usable[problem.pinned] = False
        self._working_set = hints.working_set
        self._descent_failed = hints.descent_failed_at == penalty
        self.system: System
        self._coordinates: MatrixFreeHessian | None = None
        if isinstance(self.hessian, FullHessian):
            null = hints.null if hints.null.size else problem.collinear * usable[:, None]
            self.system = DirectSystem(self.hessian, penalty, usable, null, problem.typical_rows)
            return
        assert isinstance(self.hessian, MatrixFreeHessian)
        most = int(min(max(gram_cost(problem.shape), _PRODUCTS), _MOST_PRODUCTS))
        # The elimination can't include the `others`, the Hessians of a stream's earlier chunks.
        if penalty.smooth and not self.hessian.others and can_eliminate(problem.shape):
            factorise = hints.needed_factorisation
            self.system = FactorSystem(self.hessian, penalty, usable, most, factorise)
            return
        if not penalty.smooth and suits_coordinates(self.hessian):
            self._coordinates = self.hessian
        resolve_dense = certified or not self._coordinates
        self.system = IterativeSystem(self.hessian, penalty, usable, most, resolve_dense)

    @classmethod
    def least_squares(cls, rows: WeightedRows, hints: Hints = NO_HINTS) -> "Subproblem":
        """Set up weighted least squares, whose solution `solve` gives from any gradient."""
        problem = rows.problem
        return cls(problem, rows.hessian(first_form(problem.shape, NO_PENALTY)), NO_PENALTY, hints)

    @property
    def rank(self) -> int:
        """The number of parameters that the rows determine. The Hessian must be full."""
        return int(self.system.usable.sum()) - self.system.null.shape[1] + self._intercept

    def whitening(self) -> Array:
        """Return combinations of the columns and the intercept that are orthonormal in the Hessian.

        That must be full. In this basis, a row's squared length times its weight is its leverage.
        """
        assert isinstance(self.system, DirectSystem)
        root = self.system.inverse_root()
        level = np.zeros((len(root) + 1, int(self._intercept)))
        level[-1] = self.hessian.total**-0.5
        return np.hstack([np.vstack([root, -self.hessian.mean @ root]), level])

    def hints(self) -> Hints:
        """Return what the next step can use. An iterative solve changes this, so ask after it."""
        system = self.system
        failed_at = system.penalty if self._descent_failed else None
        return Hints(system.null, system.needed_factorisation, self._working_set, failed_at)

    def tidy(self, theta: Array) -> Array:
        """Move the constant columns' coefficients into the intercept, which keeps the fitted
        values.
        """
        idle = theta[:-1] * ~self.system.usable
        return theta + np.append(-idle, dot(self.hessian.mean, idle)) if idle.any() else theta

    def reduced(self, gradient: Array) -> Array:
        """Return the coefficients' gradient, when the intercept keeps the mean fit unchanged."""
        return gradient[:-1] - self.hessian.mean * gradient[-1]

    def _with_intercept(self, move: Array, gradient: Array) -> Array:
        level = -gradient[-1] / self.hessian.total if self._intercept else 0.0
        return np.append(move, level - dot(self.hessian.mean, move))

    def solve(self, theta: Array, gradient: Array, size: float, accuracy: Accuracy) -> Solution:
        """Minimise the model about `theta`, where the loss has this `gradient`.

        `size` is the typical magnitude of the loss's derivative in a row, which sets the rounding
        error.
        """
        system, w = self.system, theta[:-1]
        reduced = system.without_null_rounding(self.reduced(gradient), size)
        if system.penalty.smooth:
            rhs = (-reduced - system.penalty.gradient(w)) * system.usable
            move, product = (
                system.solve(rhs, system.usable, 0.0, accuracy) if rhs.any() else (rhs, rhs)
            )
            after = reduced + product
        else:
            move, after = self._minimise_with_kinks(w, reduced, accuracy)
        slope = dot(reduced, move)
        if self._intercept:
            slope -= gradient[-1] ** 2 / self.hessian.total
        dual = DualPoint(after, system.convexity, self.hessian.diagonal)
        return Solution(self._with_intercept(move, gradient), slope, dual)

    def _minimise_with_kinks(
        self, w: Array, gradient: Array, accuracy: Accuracy
    ) -> tuple[Array, Array]:
        """Return the move and the gradient after it, for a penalty with kinks at 0.

        Coordinate descent goes first where it applies, and the active-set method does the rest.
        Once the descent has failed to finish, the columns are too nearly collinear for it, and the
        fit's later steps skip it.
        """
        if not self._coordinates or self._descent_failed:
            return minimise_with_kinks(self.system, w, gradient, accuracy)
        descent = CoordinateDescent(self.system, self._coordinates, self._working_set)
        move, gradient, finished = descent.minimise(w, gradient, accuracy)
        self._working_set = descent.working_set
        if finished:
            return move, gradient
        self._descent_failed = True
        more, gradient = minimise_with_kinks(self.system, w + move, gradient, accuracy)
        return (w + move + more) - w, gradient

    def response(self, w: Array, change: Array) -> Array:
        """Return how the minimum at `w` moves, to first order, if the gradient gains `change`."""
        free = self.system.usable & (self.system.penalty.smooth | (w != 0))
        move = self.system.solve(-self.reduced(change) * free, free, 0.0, Accuracy(np.inf))[0]
        return self._with_intercept(move, change)
