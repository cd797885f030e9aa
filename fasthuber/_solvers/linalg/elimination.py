"""A preconditioner for categorical columns: the largest factor, eliminated exactly.

A row has one level of a factor, so that factor's own block of the Gram matrix is diagonal. Its
Schur complement is small: it spans the border, which is the numbers, the intercept and as many
other factors as can be afforded. Any factor beyond those gets its diagonal.
"""

from typing import NamedTuple

import numpy as np
from scipy.linalg import lapack

from ..._data.blocks import Shape
from ..._kernels.jit import Array
from .matrix_free import MatrixFreeHessian

_MOST_BORDER = 1024  # columns, so that their matrix takes 8 MB
_LEAST_ROOM = 1 << 20  # values that the products with the levels may always take
_FLOPS_A_VALUE = 64  # that BLAS does in the time that a product with X spends on one value
_PASS = 4  # the products that the border's pass costs, besides a Gram matrix's
_SHIFT = 1e-10  # factors are collinear; this is above the rounding of the complement


class Layout(NamedTuple):
    factor: range
    border: Array
    cost: float  # in products with X


def layout_of(shape: Shape) -> Layout | None:
    """The products with the levels never take more room than X does."""
    if not shape.factors:
        return None
    *others, largest = sorted(shape.factors, key=len)
    room = min(max(shape.stored, _LEAST_ROOM) // len(largest), _MOST_BORDER)
    chosen = np.ones(shape.d, bool)
    chosen[largest.start : largest.stop] = False
    while others and chosen.sum() > room:
        factor = others.pop()
        chosen[factor.start : factor.stop] = False
    border = np.flatnonzero(chosen)
    if len(border) > _MOST_BORDER:
        return None
    flops = len(border) ** 2 * (len(largest) + len(border) / 3)
    return Layout(largest, border, _PASS + shape.gram_cost + flops / _FLOPS_A_VALUE / shape.stored)


class Elimination:
    def __init__(
        self, hessian: MatrixFreeHessian, layout: Layout, usable: Array, ridge: float
    ) -> None:
        self._levels = levels = slice(layout.factor.start, layout.factor.stop)
        self._border = border = layout.border[usable[layout.border]]
        gram, cross = hessian.rows.border(border, layout.factor)
        counts = cross[:, -1] + ridge
        self._roots = np.divide(1, np.sqrt(np.abs(counts)), out=0 * counts, where=usable[levels])
        self._scales = np.divide(
            1, hessian.diagonal + ridge, out=np.zeros(len(usable)), where=usable
        )
        if not hessian.intercept:  # undo the centring, and drop the intercept
            basis = np.vstack([np.eye(len(border)), hessian.rows.problem.centre[border]])
            gram, cross = basis.T @ gram @ basis, cross @ basis
        gram[np.diag_indices(len(border))] += ridge
        cross *= self._roots[:, None]
        self._cross, self._units = cross, np.sqrt(gram.diagonal())
        complement = (gram - cross.T @ cross) / self._units / self._units[:, None]
        shift, failed = _SHIFT, len(gram) > 0
        while failed:
            self._factor, failed = lapack.dpotrf(complement + shift * np.eye(len(gram)))
            shift *= 100

    def __call__(self, rhs: Array) -> Array:
        out, own = rhs * self._scales, rhs[self._levels] * self._roots
        rest = -(own @ self._cross)
        rest[: len(self._border)] += rhs[self._border]
        if len(rest):
            rest = lapack.dpotrs(self._factor, rest / self._units)[0] / self._units
        out[self._border] = rest[: len(self._border)]
        out[self._levels] = (own - self._cross @ rest) * self._roots
        return out
