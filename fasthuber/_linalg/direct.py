"""Solve Newton systems by Cholesky's method, or by QR if the Gram matrix has lost too many digits.

The matrix is the scatter, which is the weighted Gram matrix of the centred columns, scaled to a
unit diagonal. A constant (or null) direction is a combination of columns that is the same in every
row. The gap is the duality gap, which bounds the objective's distance from its minimum. It assumes
a least curvature in every direction, called the convexity.
"""

from collections.abc import Callable
from functools import cached_property

import numpy as np
from scipy.linalg import lapack

from .._data.design import Design
from .._kernels.arrays import Array
from .hessian import FullHessian
from .numerics import ROUNDING
from .penalty import Penalty
from .rank import RESOLVED, least_eigenvalue, reveal_rank
from .system import Accuracy, System

# Under a penalty, constant directions are given this curvature, which is just above rounding.
_NULL_CURVATURE = 1e-13
# If there are constant directions, the gap assumes only this share of a column's variance as
# curvature. That is so little that any gradient above rounding error denies convergence.
_NULL_CONVEXITY = 1e-18
# The gap assumes this share of the least eigenvalue. The rows' part of the gap has used the rest.
_EIGENVALUE_SHARE = 1e-4
# A direction is still constant if its product with the scaled matrix is within this, which is that
# matrix's rounding error.
_STILL_NULL = 1e-10
SUM_ROUNDING = 1e-10  # A gradient's rounding error is at most this share of the size of its terms.
# Along a direction that is truly constant, each row's terms cancel to far below this share.
_TYPICAL_CANCELLATION = 1e-3
_MOST_DAMPING = 1e40  # Only NaN makes a factorisation fail beyond this.
# A solve is refined at most this often. Each refinement gains as many digits as the first solve
# had.
_REFINEMENTS = 4


class DirectSystem(System):
    """Solves with a stored Hessian, whose columns may be collinear.

    `least` estimates the scaled matrix's least eigenvalue, apart from the constant directions.
    """

    exact = True

    def __init__(
        self,
        hessian: FullHessian,
        penalty: Penalty,
        usable: Array,
        null: Array | None = None,
        typical_rows: Design | None = None,
    ) -> None:
        """`null` holds the directions that were constant in an earlier system, as columns.
        `typical_rows` is a sample of X, which shows whether the directions found now truly are.
        """
        super().__init__(hessian, penalty, usable)
        self._columns = np.flatnonzero(usable)
        restricted = hessian.restrict(self._columns)
        self._units = np.sqrt(restricted.diagonal)
        self._scaled = restricted.scatter / self._units / self._units[:, None]
        self._null = np.empty((len(self._units), 0))
        # A square root of the scaled matrix is kept only where Cholesky's method would lose digits.
        self._root: Array | None = None
        self._whole_factor = self._cholesky(slice(None), 0.0)
        self.least = self._least_of_whole_factor()
        if self.least < RESOLVED and not self._reuse_null(null):
            self._find_null(restricted)
        if typical_rows is not None and self._null.size:
            self.unresolved = _varies_along(typical_rows, self.null, hessian.diagonal)
        self._assume_convexity(
            min(_EIGENVALUE_SHARE * self.least, _NULL_CONVEXITY if self._null.size else 1.0)
        )
        self.damping_units = hessian.diagonal * min(self.least / RESOLVED, 1.0)

    @cached_property
    def null(self) -> Array:
        raw = np.zeros((len(self.usable), self._null.shape[1]))
        raw[self._columns] = self._null / self._units[:, None]
        return raw

    def _reuse_null(self, null: Array | None) -> bool:
        """Adopt the directions `null` if they are still constant, and all others are well resolved.

        Return whether they were adopted.
        """
        if null is None or not null.any() or null[~self.usable].any():
            return False
        null = null[:, null.any(axis=0)]
        basis = np.linalg.qr(null[self._columns] * self._units[:, None])[0]
        if np.abs(self._scaled @ basis).max() > _STILL_NULL:
            return False
        least = self._least_outside(basis)
        if least >= RESOLVED:
            self._set_null(basis, least)
        return least >= RESOLVED

    def _least_outside(self, null: Array) -> float:
        """Estimate the least eigenvalue among the directions that are orthogonal to `null`."""
        factor, failed = lapack.dpotrf(self._scaled + null @ null.T)
        return 0.0 if failed else least_eigenvalue(factor)

    def _set_null(self, null: Array, least: float) -> None:
        """Record the constant directions, and remove the matrix's rounding error along them."""
        self._null, self.least, self._whole_factor = null, least, None
        self._scaled -= self._scaled @ null @ null.T
        self._scaled -= null @ (null.T @ self._scaled)

    def _find_null(self, restricted: FullHessian) -> None:
        root = reveal_rank(restricted, self._scaled)
        self._set_null(root.null, root.least)
        self._root = root.rows if root.least < RESOLVED else None

    def _ridge(self, free: Array | slice, damping: float) -> Array:
        """Return what the penalty and the damping add to the scaled matrix's diagonal."""
        ridge = self.penalty.curvature / self._units[free] ** 2
        return ridge + damping * min(self.least / RESOLVED, 1.0) if damping else ridge

    @property
    def _null_curvature(self) -> float:
        """The curvature that constant directions are given, so that the matrix can be factorised.

        Without a penalty any will do, since a move along such a direction changes nothing.
        """
        return 1.0 if self.penalty == Penalty() else _NULL_CURVATURE * len(self._units) ** 0.5

    def _least_of_whole_factor(self) -> float:
        """Estimate the least eigenvalue, once the matrix with its ridge has a unit diagonal."""
        if self._whole_factor is None:
            return 0.0
        return least_eigenvalue(self._whole_factor / np.sqrt(1 + self._ridge(slice(None), 0.0)))

    def _cholesky(self, free: Array | slice, damping: float) -> Array | None:
        """Return the Cholesky factor for the `free` columns, or None if the factorisation fails."""
        matrix, null = self._scaled[free][:, free].copy(), self._null[free]
        matrix.flat[:: len(matrix) + 1] += self._ridge(free, damping)
        if null.size:
            matrix += self._null_curvature * null @ null.T
        if not len(matrix):
            return matrix
        factor, failed = lapack.dpotrf(matrix.T, overwrite_a=True)
        return None if failed else factor

    def _factor(self, free: Array, damping: float) -> Array:
        """Return a triangular factor for the `free` columns.

        It comes from QR if a square root was kept, and otherwise from Cholesky's method, with more
        damping after each failure. The factor of all columns without damping is cached.
        """
        whole = not damping and free.all()
        factor = self._whole_factor if whole else None
        while factor is None and self._root is None:
            if not damping < _MOST_DAMPING:
                raise ValueError("The Hessian is not positive definite")
            factor = self._cholesky(free, damping)
            damping = max(100 * damping, _NULL_CURVATURE)
        if factor is None and self._root is not None:
            ridge = np.diag(np.sqrt(self._ridge(free, damping)))
            null = self._null_curvature**0.5 * self._null[free].T
            factor = np.asarray(np.linalg.qr(np.vstack([self._root[:, free], null, ridge]), "r"))
        self._whole_factor = factor if whole else self._whole_factor
        return factor  # type: ignore[return-value]

    def inverse(self, free: Array, damping: float = 0.0) -> Callable[[Array], Array]:
        """Return a function that multiplies a vector or matrix by the `free` columns' inverse."""
        is_free = free[self._columns]
        columns, units = self._columns[is_free], self._units[is_free]
        factor = self._factor(is_free, damping) if len(columns) else None

        def apply(rhs: Array) -> Array:
            out = np.zeros(rhs.shape)
            if factor is not None:
                out[columns] = (lapack.dpotrs(factor, (rhs[columns].T / units).T)[0].T / units).T
            return out

        return apply

    def inverse_root(self) -> Array:
        """Return a matrix whose product with its transpose is the inverse."""
        root = np.zeros((len(self.usable), len(self._columns)))
        if len(self._columns):
            factor = self._factor(np.ones(len(self._columns), bool), 0.0)
            root[self._columns] = lapack.dtrtri(factor)[0] / self._units[:, None]
        return root

    def matvec(self, w: Array) -> Array:
        scaled = w[self._columns] * self._units
        out = np.zeros(len(w))
        if self._root is None:
            out[self._columns] = self._units * np.einsum("ij,j", self._scaled, scaled)
        else:
            out[self._columns] = self._units * (self._root @ scaled @ self._root)
        return out

    def without_null_rounding(self, gradient: Array, size: float) -> Array:
        if not self._null.size:
            return gradient
        hessian = self.hessian
        along = gradient @ self.null
        terms = np.sqrt(hessian.diagonal / hessian.total) + ROUNDING / SUM_ROUNDING * abs(
            hessian.mean
        )
        # Remove the slope along a constant direction only if rounding error can explain it.
        along *= np.abs(along) <= SUM_ROUNDING * size * (terms @ np.abs(self.null))
        return gradient - hessian.diagonal * (self.null @ along)

    def solve(
        self, rhs: Array, free: Array, damping: float, accuracy: Accuracy
    ) -> tuple[Array, Array]:
        inverse = self.inverse(free, damping)
        ridge = self.penalty.curvature
        move = inverse(rhs)
        product = self.matvec(move)
        residual = (rhs - product - ridge * move) * free
        # Iterative refinement recovers the digits that the factorisation lost.
        for _ in range(0 if damping or not self.penalty.smooth else _REFINEMENTS):
            if self.gap(residual) <= accuracy.of_solve:
                break
            more = inverse(residual)
            change = self.matvec(more)
            move, product = move + more, product + change
            residual = (residual - change - ridge * more) * free
        return move, product


def _varies_along(typical_rows: Design, directions: Array, variances: Array) -> bool:
    """Say whether `typical_rows` vary along any of the `directions`, which seemed constant.

    Where some rows are huge, their rounding error can hide the variation of all the others. So
    differences between successive typical rows are tested: along a constant direction they cancel.
    """
    columns = np.flatnonzero(directions.any(axis=1))
    if not len(columns) or typical_rows.n < 2:
        return False
    rows = typical_rows.toarray()[:, columns].astype(np.float64)
    directions = directions[columns]
    steps = np.diff(rows, axis=0)
    magnitudes = np.abs(rows[1:]) + np.abs(rows[:-1])
    least_steps = np.where(steps == 0, np.sqrt(variances[columns]), np.abs(steps)).min(axis=0)
    tolerances = _TYPICAL_CANCELLATION * (np.abs(steps) + least_steps) + 4 * ROUNDING * magnitudes
    return bool((np.abs(steps @ directions) > tolerances @ np.abs(directions)).any())


def whitening(system: DirectSystem, intercept: bool) -> Array:
    """Return combinations of the columns and the intercept that are orthonormal in the Hessian."""
    hessian, root = system.hessian, system.inverse_root()
    basis = np.vstack([root, -hessian.mean @ root])
    level = np.zeros((len(basis), int(intercept)))
    level[-1] = hessian.total**-0.5
    return np.hstack([basis, level])
