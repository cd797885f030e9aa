"""A triangular root of a Hessian that its Gram matrix can't resolve, by reorthogonalisation.

A Gram matrix loses a direction whose variance is below about 1e-16 of its columns'. Pivoted
Cholesky takes the well-resolved columns. What those leave of the others is then computed from the
rows, and factorised in turn: CholeskyQR2 (Fukaya and others, 2014), on the weak directions alone.
Exactly collinear columns cost one pass, and well-conditioned ones never come here.
"""

from typing import NamedTuple

import numpy as np
from scipy.linalg import lapack, solve_triangular

from .._kernels.arrays import Array
from .hessian import FullHessian
from .numerics import ROUNDING

# A Gram matrix has about five correct digits of a variance that is this share of its columns'.
RESOLVED = 1e-9
_CANCELLATION = 1e-5  # So in a later round, a variance of this share of the largest is still sound.
_ROUNDS = 8  # Each round resolves five more digits, and float64 has 32 digits of a variance.


class Root(NamedTuple):
    """A root of the scatter, whose columns are scaled to a diagonal of 1."""

    rows: Array  # `rows.T @ rows` is that matrix
    null: Array  # an orthonormal basis of the directions that are constant but for rounding
    least: float  # about the least of its other eigenvalues


def _pivoted(matrix: Array, tolerance: float) -> tuple[Array, Array]:
    """The rows of Cholesky's factor whose pivots exceed `tolerance`, and the columns' order."""
    if not matrix.diagonal().max() > tolerance:
        return np.empty((0, len(matrix))), np.arange(len(matrix))
    factor, order, rank, _ = lapack.dpstrf(matrix, tolerance)
    return np.triu(factor[:rank]), order - 1


def _remainders(factor: Array, order: Array) -> Array:
    """For each column past the factor's rank, the direction that the earlier ones leave of it."""
    rank, size = factor.shape
    weak = np.empty((size, size - rank))
    weak[order[:rank]] = -solve_triangular(factor[:, :rank], factor[:, rank:], check_finite=False)
    weak[order[rank:]] = np.eye(size - rank)
    return weak


def least_eigenvalue(factor: Array) -> float:
    """Estimate the least eigenvalue of `factor.T @ factor` by LAPACK's method, for an upper
    triangle.
    """
    return float(lapack.dpocon(factor, 1.0)[0]) if len(factor) else 1.0


def reveal_rank(hessian: FullHessian, scaled: Array) -> Root:
    """`scaled` is the scatter with a diagonal of 1."""
    units, mean = np.sqrt(hessian.diagonal), hessian.mean
    errors = ROUNDING * np.hypot(1.0, hessian.total**0.5 * mean / units)  # of uncentred values
    errors = errors if hessian.precision is None else errors + hessian.precision / units
    factor, order = _pivoted(scaled, RESOLVED * len(scaled) ** 0.5)
    for _ in range(_ROUNDS):
        rank = len(factor)
        if rank == len(scaled):
            break
        weak = _remainders(factor, order)
        raw = weak / units[:, None]
        product, form = hessian.products(np.vstack([raw, -mean @ raw]))
        form = form - np.outer(product[-1], product[-1]) / hessian.total  # the mean's own rounding
        product = (product[:-1] - mean[:, None] * product[-1]) / units[:, None]
        overlap = solve_triangular(factor[:, :rank], product[order[:rank]], "T", check_finite=False)
        factor[:, rank:] += overlap
        noise = errors @ np.abs(weak)
        unresolved = _CANCELLATION * float((form.diagonal() / noise**2).max())
        more, places = _pivoted(
            (form - overlap.T @ overlap) / noise / noise[:, None], max(unresolved, 1)
        )
        order[rank:], factor[:, rank:] = order[rank:][places], factor[:, rank:][:, places]
        factor = np.vstack([factor, np.hstack([np.zeros((len(more), rank)), more * noise[places]])])
        if unresolved <= 1:
            break
    rows = np.empty_like(factor)
    rows[:, order] = factor
    null = np.linalg.qr(_remainders(factor, order))[0]
    return Root(rows, null, least_eigenvalue(factor[:, : len(factor)]))
