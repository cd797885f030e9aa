"""Factorise a Hessian that is too ill-conditioned for an ordinary Cholesky factorisation.

In a Gram matrix, rounding hides any direction whose variance is below about 1e-16 of the columns'
variance. So pivoted Cholesky takes only the well-resolved columns, called pivot columns. The other,
weak columns are regressed on those, and their residuals are computed again from X and factorised in
turn. This is CholeskyQR2 (Fukaya and others, 2014), on the weak directions alone. Exactly collinear
columns cost one pass over X, and well-conditioned ones never come here.
"""

from typing import NamedTuple

import numpy as np
from scipy.linalg import lapack, solve_triangular

from .._kernels.arrays import Array
from .hessian import FullHessian
from .numerics import ROUNDING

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


def _pivoted(matrix: Array, tolerance: float) -> tuple[Array, Array]:
    """Return the Cholesky factor's rows whose pivots exceed `tolerance`, and the columns' order."""
    if not matrix.diagonal().max() > tolerance:
        return np.empty((0, len(matrix))), np.arange(len(matrix))
    factor, order, rank, _ = lapack.dpstrf(matrix, tolerance)
    return np.triu(factor[:rank]), order - 1


def _remainders(factor: Array, order: Array) -> Array:
    """For each weak column, find the `v` for which `X @ v` is its residual on the pivot columns.

    X is taken to be centred and scaled.
    """
    rank, size = factor.shape
    weak = np.empty((size, size - rank))
    weak[order[:rank]] = -solve_triangular(factor[:, :rank], factor[:, rank:], check_finite=False)
    weak[order[rank:]] = np.eye(size - rank)
    return weak


def least_eigenvalue(factor: Array) -> float:
    """Estimate the least eigenvalue of `factor.T @ factor`, where `factor` is upper triangular.

    Told that the matrix has norm 1, LAPACK's reciprocal condition number is one over the 1-norm of
    its inverse. That tends to be somewhat below the eigenvalue.
    """
    return float(lapack.dpocon(factor, 1.0)[0]) if len(factor) else 1.0


def reveal_rank(hessian: FullHessian, scaled: Array) -> Root:
    """Factorise `scaled`, the weighted correlation matrix, and find its numerical null space."""
    units, mean = np.sqrt(hessian.diagonal), hessian.mean
    # Each column's relative rounding error grows with its mean.
    errors = ROUNDING * np.hypot(1.0, hessian.total**0.5 * mean / units)
    if hessian.precision is not None:  # Columns that were computed bring errors of their own.
        errors = errors + hessian.precision / units
    # A pivot gathers rounding errors from all the columns, which grow as the root of their number.
    factor, order = _pivoted(scaled, RESOLVED * len(scaled) ** 0.5)
    for _ in range(_ROUNDS):
        rank = len(factor)
        if rank == len(scaled):
            break
        # Compute the weak columns' residuals again from X, with their products with all the
        # columns and with each other. The last row is the intercept's, and serves to centre both.
        weak = _remainders(factor, order)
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
        more, places = _pivoted(rest, max(least_trusted, 1))
        order[rank:], factor[:, rank:] = order[rank:][places], factor[:, rank:][:, places]
        factor = np.vstack([factor, np.hstack([np.zeros((len(more), rank)), more * noise[places]])])
        if least_trusted <= 1:
            break
    rows = np.empty_like(factor)
    rows[:, order] = factor
    null = np.linalg.qr(_remainders(factor, order))[0]
    return Root(rows, null, least_eigenvalue(factor[:, : len(factor)]))
