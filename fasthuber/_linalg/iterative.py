"""Solve Newton systems by products with X itself, without forming the Gram matrix.

A gain is a decrease of the objective. When progress first slows, a solve looks at its total gain.
If that exceeds `Accuracy.exact_below`, this Newton step won't be the last, and the rough solution
is returned. Otherwise the solve goes on until the duality gap is small enough.
"""

from collections.abc import Callable

import numpy as np

from .._kernels.arrays import Array
from .direct import Accuracy, DirectSystem, System
from .hessian import FullHessian, MatrixFreeHessian
from .penalty import Penalty

Operator = Callable[[Array], Array]
# The duality gap divides by the least curvature, which is assumed and not computed. Every
# combination of sparse columns is taken to be constant, or to have this share of their variance.
_CONVEXITY = 1e-12
# Where the dense columns are nearly collinear, the gap assumes this share of their least eigenvalue
# instead, if that is less than `_CONVEXITY`.
_DENSE_SHARE = 0.01
# The preconditioner inverts a block of this many dense columns, which costs next to nothing.
_BLOCK_COLUMNS = 64
# A column with this many times the median variance is in other units than the rest, and counts as
# dense.
_HEAVY_VARIANCE_RATIO = 1e6
_MOST_GRAM_COLUMNS = 800  # Up to this many active columns, an L1 step forms their Gram matrix.
# A rough solve ends when its latest iteration gains at most this share of the mean iteration's
# gain.
_SLOW_GAIN_SHARE = 0.1
# With collinear columns, conjugate gradients diverge once only rounding error is left. That may be
# so when the gap has fallen to this share of its first value.
ROUNDED_GAP_SHARE = 1e-18
# A solve ends if its gap has fallen to `ROUNDED_GAP_SHARE`, and then grows this many times larger.
_REBOUND = 100


def _dots(a: Array, b: Array) -> Array:
    return np.einsum("i...,i...->...", a, b)


def _ratios(top: Array, bottom: Array, where: Array) -> Array:
    return np.divide(top, bottom, out=np.zeros(top.shape), where=where)


class ConjugateGradients:
    """The method of Hestenes and Stiefel (1952), for a vector `rhs` or each column of a matrix.

    The caller takes the steps, and decides from the `residual` when to stop.
    """

    def __init__(self, times: Operator, precondition: Operator, rhs: Array) -> None:
        self._times, self._precondition = times, precondition
        self.solution, self.residual = np.zeros(rhs.shape), rhs.copy()
        self._search, self._last_descent = np.zeros(rhs.shape), np.zeros(rhs.shape[1:])

    def step(self, unfinished: Array | bool = True, least_curvatures: Array | None = None) -> Array:
        """Improve the `unfinished` columns, and return each column's gain.

        A column stays as it is, with a gain of 0, if the matrix shows less than `least_curvatures`.
        """
        scaled = self._precondition(self.residual)
        descent, search = _dots(self.residual, scaled), self._search
        search *= _ratios(descent, self._last_descent, self._last_descent > 0)
        search += scaled
        product = self._times(search)
        curvature = _dots(search, product)
        least = 0.0 if least_curvatures is None else _dots(search, search * least_curvatures)
        moves = unfinished & (descent > 0) & (curvature > least)
        length = _ratios(descent, curvature, moves)
        self.solution += length * search
        self.residual -= length * product
        self._last_descent = descent * moves
        return length * self._last_descent / 2


class IterativeSystem(System):
    """Solves by conjugate gradients, with a block Jacobi preconditioner.

    The block holds the dense columns of largest variance, and the other columns get a diagonal.
    Dense columns, such as a start and an end time, can be far nearer collinear than sparse ones.
    """

    exact = False
    hessian: MatrixFreeHessian

    def __init__(
        self,
        hessian: MatrixFreeHessian,
        penalty: Penalty,
        usable: Array,
        most_products: int,
        resolve_dense: bool = True,
    ) -> None:
        """Without `resolve_dense` there is no dense block, and the gap can't prove convergence."""
        super().__init__(hessian, penalty, usable)
        self._problem, self._most_products = hessian.rows.problem, most_products

        # The dense columns get a direct system, which shows how nearly collinear they are.
        self._columns = self._dense_columns() if resolve_dense else np.empty(0, int)
        self._block = None
        if len(self._columns):
            self._block = self._direct(self._columns, Penalty(penalty.curvature))
        self._least_eigenvalue = self._block.least if self._block else 1.0
        self._least_share = min(_CONVEXITY, _DENSE_SHARE * self._least_eigenvalue)
        self._assume_convexity(self._least_share)
        self.unresolved = bool(self._block and self._block.unresolved)

        # Damping is in units of each column's variance. In the dense block that would swamp the
        # weakest direction, so there it is in units of that direction's variance.
        self.damping_units = hessian.diagonal.copy()
        self.damping_units[self._columns] *= self._least_eigenvalue

    def _dense_columns(self) -> Array:
        diagonal = self.hessian.diagonal * self.usable
        varying = diagonal[self.usable] if diagonal.any() else np.ones(1)
        middle = len(varying) // 2
        median_variance = np.partition(varying, middle)[middle]
        dense = diagonal > _HEAVY_VARIANCE_RATIO * median_variance
        dense[self._problem.dense_columns] = True
        columns = np.flatnonzero(dense & self.usable)
        if len(columns) < 2:
            return columns[:0]
        return np.sort(columns[np.argsort(diagonal[columns])[-_BLOCK_COLUMNS:]])

    def _restricted(self, columns: Array) -> FullHessian:
        return self.hessian.restrict(columns)

    def _direct(self, columns: Array, penalty: Penalty) -> DirectSystem:
        hessian = self._restricted(columns)
        rows = self._problem.typical_rows.columns(columns)
        return DirectSystem(hessian, penalty, self.usable[columns], typical_rows=rows)

    def subsystem(self, columns: Array) -> System | None:
        if not 0 < len(columns) <= _MOST_GRAM_COLUMNS:
            return None
        system = self._direct(columns, self.penalty)
        # This system checks the result, so the subsystem may assume no more curvature than it does.
        system.convexity = np.minimum(system.convexity, self.convexity[columns])
        return system

    def without_null_rounding(self, gradient: Array, size: float) -> Array:
        if self._block:
            gradient = gradient.copy()
            gradient[self._columns] = self._block.without_null_rounding(
                gradient[self._columns], size
            )
        return gradient

    def _jacobi(self, free: Array, ridge: Array, damping: float) -> Operator:
        """Return the preconditioner, which inverts the dense block and the rest's diagonal."""
        scales = np.divide(1, self.hessian.diagonal + ridge, out=np.zeros(len(free)), where=free)
        if not self._block:
            return lambda rhs: scales * rhs
        inverse = self._block.inverse(free[self._columns], damping * self._block.least)

        def apply(rhs: Array) -> Array:
            out = scales * rhs
            out[self._columns] = inverse(rhs[self._columns])
            return out

        return apply

    def solve(
        self, rhs: Array, free: Array, damping: float, accuracy: Accuracy
    ) -> tuple[Array, Array]:
        ridge = self.penalty.curvature + damping * self.damping_units
        method = ConjugateGradients(
            lambda w: (self.matvec(w) + ridge * w) * free, self._jacobi(free, ridge, damping), rhs
        )
        # A curvature of under half the assumed least is only rounding error.
        least_curvatures = np.where(free, self.convexity / 2, 0.0)
        lowest_gap = self.gap(rhs)
        floor, gained, must_be_exact = ROUNDED_GAP_SHARE * lowest_gap, 0.0, False
        for count in range(1, self._most_products + 1):
            gain = float(method.step(least_curvatures=least_curvatures))
            gap = self.gap(method.residual)
            gained, lowest_gap = gained + gain, min(lowest_gap, gap)
            has_rebounded = lowest_gap <= floor and gap > _REBOUND * lowest_gap
            if not gain > 0 or gap <= accuracy.of_solve or has_rebounded:
                break
            if not must_be_exact and count * gain <= _SLOW_GAIN_SHARE * gained:
                # Progress is slow. Stop, unless this step may have to prove convergence.
                must_be_exact = gained <= accuracy.exact_below
                if not must_be_exact:
                    break
        return method.solution, rhs - method.residual - ridge * method.solution
