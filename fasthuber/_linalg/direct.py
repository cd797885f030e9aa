"""Define the linear system of a Newton step, `(scatter + ridge) · move = rhs`, and factorise it.

The mask `usable` marks the columns that may ever move, and `free` those that may move in one solve.
A constant (or null) direction is a combination of columns that is the same in every row. The
duality gap assumes a least curvature in every other direction, called the convexity.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.linalg import lapack, solve_triangular

from .._data.design import Design
from .._kernels.arrays import ROUNDING, Array, dot
from .hessian import FullHessian, Hessian
from .penalty import NO_PENALTY, Penalty

_MOST_REFINEMENTS = 30  # This is only a guard: a solve nearly always needs 1 or 2.
# A refinement that leaves more than this share of the gap has reached the level of rounding error.
_STALLED_GAP_SHARE = 0.8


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

    def _refined(
        self, inverse: Callable[[Array], Array], rhs: Array, free: Array, accuracy: Accuracy
    ) -> tuple[Array, Array]:
        """Solve with an approximate `inverse`, and recover the digits that it loses.

        Each correction is taken whole, since rounding error along collinear directions would
        mislead a line search.
        """
        move = product = np.zeros_like(rhs)
        residual, last_gap = rhs, np.inf
        for _ in range(_MOST_REFINEMENTS):
            more = inverse(residual)
            change = self.matvec(more)
            move, product = move + more, product + change
            # Update the residual. Recomputing it from `rhs` would add rounding errors, which the
            # next solve would magnify.
            residual = (residual - change - self.penalty.curvature * more) * free
            gap = self.gap(residual)
            may_be_rough = not self.exact and dot(move, rhs) / 2 > accuracy.exact_below
            if may_be_rough or not accuracy.of_solve < gap <= _STALLED_GAP_SHARE * last_gap:
                break
            last_gap = gap
        return move, product

    @abstractmethod
    def solve(
        self, rhs: Array, free: Array, damping: float, accuracy: Accuracy
    ) -> tuple[Array, Array]:
        """Return the move, and the scatter times the move in the `free` columns.

        `rhs` is 0 in the others. `damping` adds a ridge that shortens the move. Only a penalty with
        kinks asks for that, or frees fewer columns than are usable.
        """


# Ill-conditioned Hessians
# ------------------------
# In a Gram matrix, rounding hides any direction whose variance is below about 1e-16 of the
# columns' variance. So pivoted Cholesky takes only the well-resolved columns, called pivot
# columns. The other, weak columns are regressed on those, and their residuals are computed again
# from X and factorised in turn. This is CholeskyQR2 (Fukaya and others, 2014), on the weak
# directions alone. Exactly collinear columns cost one pass over X, and well-conditioned ones never
# come here.

# A variance this small, relative to the columns' variance, keeps seven of a float's sixteen digits,
# and about five of them are correct after the sum over many rows.
RESOLVED = 1e-9
# After the first round, a residual's variance is trusted down to this share of the largest one.
_CANCELLATION = 1e-5
# Each round resolves five more digits of a variance. That is a square, so float64 data can show
# variances over 32 digits, and this many rounds cover them.
_ROUNDS = 8


class Root(NamedTuple):
    """A square root of the weighted correlation matrix."""

    rows: Array  # `rows.T @ rows` is that matrix
    null: Array  # an orthonormal basis of the directions that are constant but for rounding
    least: float  # about the least of its other eigenvalues


def pivoted_cholesky(matrix: Array, tolerance: float) -> tuple[Array, Array]:
    """Return the Cholesky factor's rows whose pivots exceed `tolerance`, and the columns' order."""
    if not matrix.diagonal().max(initial=0.0) > tolerance:
        return np.empty((0, len(matrix))), np.arange(len(matrix))
    factor, order, rank, _ = lapack.dpstrf(matrix, tolerance)
    return np.triu(factor[:rank]), order - 1


def weak_directions(factor: Array, order: Array) -> Array:
    """For each weak column, find the `v` for which `X @ v` is its residual on the pivot columns.

    X is taken to be centred and scaled.
    """
    rank, size = factor.shape
    weak = np.empty((size, size - rank))
    if 0 < rank < size:  # SciPy 1.13 refuses an empty system.
        pivots, others = factor[:, :rank], factor[:, rank:]
        weak[order[:rank]] = -solve_triangular(pivots, others, check_finite=False)
    weak[order[rank:]] = np.eye(size - rank)
    return weak


def _least_eigenvalue(factor: Array) -> float:
    """Estimate the least eigenvalue of `factor.T @ factor`, where `factor` is upper triangular.

    Told that the matrix has norm 1, LAPACK's reciprocal condition number is one over the 1-norm of
    its inverse. That tends to be somewhat below the eigenvalue.
    """
    return float(lapack.dpocon(factor, 1.0)[0]) if len(factor) else 1.0


def _reveal_rank(hessian: FullHessian, scaled: Array) -> Root:
    """Factorise `scaled`, the weighted correlation matrix, and find its numerical null space."""
    units, mean = np.sqrt(hessian.diagonal), hessian.mean
    # Each column's relative rounding error grows with its mean.
    errors = ROUNDING * np.hypot(1.0, hessian.total**0.5 * mean / units)
    if hessian.precision is not None:  # Columns that were computed bring errors of their own.
        errors = errors + hessian.precision / units
    # A pivot gathers rounding errors from all the columns, which grow as the root of their number.
    factor, order = pivoted_cholesky(scaled, RESOLVED * len(scaled) ** 0.5)
    for _ in range(_ROUNDS):
        rank = len(factor)
        if rank == len(scaled):
            break
        # Compute the weak columns' residuals again from X, with their products with all the
        # columns and with each other. The last row is the intercept's, and serves to centre both.
        weak = weak_directions(factor, order)
        raw = weak / units[:, None]
        product, weak_gram = hessian.products(np.vstack([raw, -mean @ raw]))
        weak_gram = weak_gram - np.outer(product[-1], product[-1]) / hessian.total
        product = (product[:-1] - mean[:, None] * product[-1]) / units[:, None]
        # Correct the factor by what those residuals still share with the pivot columns.
        overlap = solve_triangular(factor[:, :rank], product[order[:rank]], "T", check_finite=False)
        factor[:, rank:] += overlap
        # Factorise the part of the rest that exceeds the rounding noise. Each residual is divided
        # by its own noise, so a pivot of 1 or less is nothing but noise. While the largest variance
        # is far above 1, cancellation hides the small ones, and they are left for another round.
        noise = errors @ np.abs(weak)
        least_trusted = _CANCELLATION * float((weak_gram.diagonal() / noise**2).max())
        rest = (weak_gram - overlap.T @ overlap) / noise / noise[:, None]
        more, places = pivoted_cholesky(rest, max(least_trusted, 1))
        order[rank:], factor[:, rank:] = order[rank:][places], factor[:, rank:][:, places]
        factor = np.vstack([factor, np.hstack([np.zeros((len(more), rank)), more * noise[places]])])
        if least_trusted <= 1:
            break
    rows = np.empty_like(factor)
    rows[:, order] = factor
    null = np.linalg.qr(weak_directions(factor, order))[0]
    return Root(rows, null, _least_eigenvalue(factor[:, : len(factor)]))


# The direct solve
# ----------------
# The scatter is scaled to a unit diagonal, and factorised by Cholesky's method, or by QR if it has
# lost too many digits.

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
        return 0.0 if failed else _least_eigenvalue(factor)

    def _set_null(self, null: Array, least: float) -> None:
        """Record the constant directions, and remove the matrix's rounding error along them."""
        self._null, self.least, self._whole_factor = null, least, None
        self._scaled -= self._scaled @ null @ null.T
        self._scaled -= null @ (null.T @ self._scaled)

    def _find_null(self, restricted: FullHessian) -> None:
        root = _reveal_rank(restricted, self._scaled)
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
        return 1.0 if self.penalty == NO_PENALTY else _NULL_CURVATURE * len(self._units) ** 0.5

    def _least_of_whole_factor(self) -> float:
        """Estimate the least eigenvalue, once the matrix with its ridge has a unit diagonal."""
        if self._whole_factor is None:
            return 0.0
        return _least_eigenvalue(self._whole_factor / np.sqrt(1 + self._ridge(slice(None), 0.0)))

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
        if self.penalty.smooth:
            return self._refined(inverse, rhs, free, accuracy)
        move = inverse(rhs)
        return move, self.matvec(move)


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
