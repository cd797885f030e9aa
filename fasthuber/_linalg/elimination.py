"""Solve with the Gram matrix of a table that has factors, without reading its rows again.

A factor is a categorical column, and a row has one level of each. So the largest factor's own block
of the Gram matrix is diagonal, and it is eliminated exactly (Gaure, 2013; Correia, 2016).
`complement.py` solves what is left: the other large factors, whose products are sparse, and a dense
border of the numbers, the small factors and the intercept.
"""

from typing import Any, NamedTuple

import numpy as np

from .._data.blocks import Shape
from .._data.crosstab import large_factors
from .._kernels.arrays import Array, symmetric
from .complement import Complement, DenseComplement
from .matrix_free import MatrixFreeHessian, WeightedRows

_MOST_BORDER = 1024  # With more columns in the border, its products would cost more than they save.


def in_border(shape: Shape) -> Array:
    """A mask of the columns that belong to no large factor."""
    mask = np.ones(shape.d, bool)
    for factor in large_factors(shape):
        mask[factor.start : factor.stop] = False
    return mask


def can_eliminate(shape: Shape) -> bool:
    return bool(shape.factors) and in_border(shape).sum() <= _MOST_BORDER


class FactorSums(NamedTuple):
    """The Gram matrix in pieces, about the problem's centre."""

    columns: Array  # the columns of the border, before the intercept
    levels: Array  # the levels of the large factors, beginning with the largest
    gram: Array  # the upper triangle of the border's own block
    cross: Array  # the products of each level with the border
    crosstab: Any  # the products of each level with those of later factors, or None for one factor

    @classmethod
    def of(cls, rows: WeightedRows, columns: Array) -> "FactorSums":
        factors = large_factors(rows.problem.shape)
        levels = np.concatenate([np.arange(f.start, f.stop) for f in factors])
        crosstab = rows.crosstab() if len(factors) > 1 else None
        return cls(columns, levels, *rows.border(columns, levels), crosstab)

    def of_columns(self, columns: Array) -> Array | None:
        """`FullHessian.sums` of a few columns, if the border has them all."""
        places = np.append(self.columns.searchsorted(columns), -1)
        if not np.array_equal(np.append(self.columns, -1)[places[:-1]], columns):
            return None
        return self.gram[places[:, None], places]


class Elimination:
    def __init__(
        self,
        hessian: MatrixFreeHessian,
        sums: FactorSums,
        usable: Array,
        ridge: float,
        factorise: bool = False,
    ) -> None:
        """The `sums` are overwritten, because a copy could be large. Say `factorise` if iteration
        on a like matrix has proved too slow.
        """
        columns, levels, gram, cross, crosstab = sums
        counts = cross[:, -1] + ridge
        if not hessian.intercept:  # Undo the centring, and drop the intercept.
            centre = hessian.rows.problem.centre[columns]
            half = np.outer(centre, gram[:-1, -1] + gram[-1, -1] / 2 * centre)
            gram = gram[:-1, :-1] + half + half.T
            cross = cross[:, :-1] + cross[:, -1:] * centre
        gram[np.diag_indices(len(columns))] += ridge

        size = len(levels) - (0 if crosstab is None else crosstab.shape[1])
        others = np.flatnonzero(usable[levels[size:]])
        self._largest = slice(levels[0], levels[0] + size)
        self._rest = np.append(levels[size + others], columns)
        # Each of the largest factor's levels is scaled so that its own entry becomes 1.
        inverse = np.divide(1, counts[:size], out=np.zeros(size), where=usable[self._largest])
        self._scales = np.sqrt(inverse)[:, None]
        self._dense = cross[:size]
        self._dense *= self._scales
        border = symmetric(gram - hessian.rows.problem.kernels.table_gram(self._dense))
        self.complement: Complement | DenseComplement
        if not len(others):
            self._sparse: Any = np.empty((size, 0))
            self._sparse_t = self._sparse.T
            self.complement = DenseComplement(border, gram.diagonal())
            return

        crosstab = crosstab if len(others) == crosstab.shape[1] else crosstab[:, others]
        self._sparse, pairs = crosstab[:size], crosstab[size + others]
        self._sparse.data *= np.repeat(self._scales, np.diff(self._sparse.indptr))
        self._sparse_t = self._sparse.T
        starts = [factor.start for factor in hessian.rows.problem.shape.factors]
        self.complement = Complement(
            np.searchsorted(starts, levels[size + others], side="right"),
            counts[size + others],
            pairs + pairs.T,
            self._sparse,
            cross[size + others] - self._sparse_t @ self._dense,
            border,
            gram.diagonal(),
            factorise,
        )

    def solve(self, rhs: Array, limits: Array, rtol: float = 0.0) -> Array:
        """For each column of `rhs`. See `Complement.solve` for the accuracy."""
        sparse_size = self._sparse.shape[1]
        first = rhs[self._largest] * self._scales
        reduced = -np.vstack([self._sparse_t @ first, self._dense.T @ first])
        reduced[: len(self._rest)] += rhs[self._rest]  # The intercept's own entry is 0.
        rest = self.complement.solve(reduced, limits, rtol)
        first -= self._dense @ rest[sparse_size:]
        if sparse_size:
            first -= self._sparse @ rest[:sparse_size]
        out = np.zeros(rhs.shape)
        out[self._rest], out[self._largest] = rest[: len(self._rest)], first * self._scales
        return out
