"""A preconditioner for categorical columns: the largest factor, eliminated exactly.

A row has one level of a factor, so that factor's own block of the Gram matrix is diagonal. Its
Schur complement is small: it spans the border, which is the numbers, the intercept and as many
other factors as can be afforded. Any factor beyond those gets its diagonal. A small level meets
few levels of the other factors, so the products of the levels with the border may be sparse.
"""

from typing import NamedTuple

import numpy as np
from scipy.linalg import lapack

from .._data.blocks import Shape
from .._data.design import BLOCK_VALUES
from .._data.layouts.dense import dense_design
from .._kernels.arrays import Array
from .matrix_free import MatrixFreeHessian

_MOST_BORDER = 1024  # columns, so that their matrix takes 8 MB
_LEAST_ROOM = 1 << 20  # values that the products with the levels may always take
_FLOPS_A_VALUE = 64  # that BLAS does in the time that a product with X spends on one value
_PASS = 4  # the products that the border's pass costs, besides adding up the blocks' sums
_SPARSE = 0.15  # the share of nonzeros below which a sparse Gram matrix costs less
_SHIFT = 1e-10  # factors are collinear; this is above the rounding of the complement
# Rounding along collinear directions is divided by the shift. Over the many steps that a partial
# border needs, it would swamp the residual at about 1e-8.
_PARTIAL_SHIFT = 1e-6
_GROWTH = 100  # of a shift that was too small


class Layout(NamedTuple):
    factor: range
    border: Array
    whole: bool  # whether the border has all other columns, so that the elimination is exact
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
    numbers = shape.d - sum(map(len, shape.factors))
    met = numbers + len(others) * shape.n / len(largest)  # border columns that a level can meet
    dense = len(border) ** 2 / _FLOPS_A_VALUE
    values = len(largest) * min(met**2 / 2, dense) + dense * len(border) / 3
    cost = _PASS + values / shape.stored + len(largest) * len(border) / BLOCK_VALUES
    return Layout(largest, border, len(border) + len(largest) == shape.d, cost)


class Border(NamedTuple):
    """The sums of `Design.border`, for the usable columns of a layout."""

    layout: Layout
    columns: Array
    gram: Array
    cross: Array

    @classmethod
    def of(cls, hessian: MatrixFreeHessian, layout: Layout, usable: Array) -> "Border":
        columns = layout.border[usable[layout.border]]
        return cls(layout, columns, *hessian.rows.border(columns, layout.factor))

    def sums(self, columns: Array) -> Array | None:
        """`FullHessian.sums` of a few columns, if it has them all."""
        places = self.columns.searchsorted(columns)
        if places[-1] == len(self.columns) or (self.columns[places] != columns).any():
            return None
        places = np.append(places, -1)
        return self.gram[places[:, None], places]


class Elimination:
    def __init__(
        self, hessian: MatrixFreeHessian, sums: Border, usable: Array, ridge: float
    ) -> None:
        """It overwrites the `sums`."""
        layout, border, gram, cross = sums
        levels = slice(layout.factor.start, layout.factor.stop)
        self._levels, self._border = levels, border
        counts = np.abs(cross[:, -1] + ridge)
        self._inverse = np.divide(1, counts, out=0 * counts, where=usable[levels])
        self._scales = np.divide(
            1, hessian.diagonal + ridge, out=np.zeros(len(usable)), where=usable
        )
        if not hessian.intercept:  # undo the centring, and drop the intercept
            centre = hessian.rows.problem.centre[border]
            half = np.outer(centre, gram[:-1, -1] + gram[-1, -1] / 2 * centre)
            gram, cross = gram[:-1, :-1] + half + half.T, cross[:, :-1] + cross[:, -1:] * centre
        size = len(gram)
        gram[np.diag_indices(len(border))] += ridge
        self._cross = dense_design(cross)
        self._shifts = (_SHIFT if layout.whole else _PARTIAL_SHIFT) * gram.diagonal()
        gram -= self._cross.sandwich(np.zeros(size), self._inverse)[:-1, :-1]
        diagonal = gram.diagonal().copy()
        while size:
            np.fill_diagonal(gram, diagonal + self._shifts)
            self._factor, failed = lapack.dpotrf(gram, clean=False)
            if not failed:
                break
            self._shifts *= _GROWTH

    def _solve(self, rhs: Array) -> Array:
        """With the complement. The second term takes back what the shifts did, to first order."""
        first = lapack.dpotrs(self._factor, rhs)[0]
        return first + lapack.dpotrs(self._factor, self._shifts * first)[0]

    def __call__(self, rhs: Array) -> Array:
        out, own = rhs * self._scales, rhs[self._levels] * self._inverse
        rest = -self._cross.rmatvec(own)[:-1]
        rest[: len(self._border)] += rhs[self._border]
        if len(rest):
            rest = self._solve(rest)
        out[self._border] = rest[: len(self._border)]
        out[self._levels] = own - self._cross.matvec(rest) * self._inverse
        return out
