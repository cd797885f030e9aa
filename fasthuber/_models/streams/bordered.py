"""Summarise a table of many levels by a Hessian that stores only what is not 0.

The numeric columns are few, and their columns of the scatter, the border, are stored whole. Two
levels have a product only if some row has both, so the levels' block is sparse until it is centred.

Those products tell which labels occur together. So a pickle leaves them out, as does a stream in
which they grow too many. This coarse form takes the factors to be independent of each other.
"""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import scipy.sparse as sp
from scipy.linalg import eigh

from ..._data.design import Design
from ..._kernels.arrays import Array, symmetric
from ..._linalg.hessian import DiagonalHessian, FullHessian, Hessian

_MOST_BORDER_VALUES = 1 << 24  # A border may take 128 MB.
_MOST_PAIRS = 4_000_000  # The products of different levels may take 48 MB.
_MOST_EXPLAINED = 0.999  # In the coarse form, levels explain at most this share of a number.


def border_columns(d: int, factors: tuple[range, ...]) -> Array:
    """Return the numeric columns of a table, or none if it has no factors or too many numbers."""
    is_numeric = np.full(d, bool(factors))
    for factor in factors:
        is_numeric[factor.start : factor.stop] = False
    columns = np.flatnonzero(is_numeric)
    return columns if d * len(columns) <= _MOST_BORDER_VALUES else columns[:0]


def border_sums(X: Design, centre: Array, weights: Array, columns: Array) -> Array:
    """Sum the products of all centred columns with the numeric `columns`."""
    levels = np.delete(np.arange(X.d), columns)
    gram, cross = X.border(centre, weights, columns, levels)
    sums = np.empty((X.d, len(columns)))
    sums[columns], sums[levels] = symmetric(gram)[:-1, :-1], cross[:, :-1]
    return sums


def level_products(X: Design, weights: Array, columns: Array) -> Any:
    """Sum the products of all levels, as a sparse matrix with zeros for the numeric `columns`."""
    levels = X.array() @ sp.diags_array(_is_level(X.d, columns))
    return sp.csr_array(levels.T @ (sp.diags_array(weights) @ levels))


def _is_level(d: int, columns: Array) -> Array:
    return np.where(np.isin(np.arange(d), columns), 0.0, 1.0)


def _columns_of(hessian: Hessian, columns: Array) -> Array:
    units = np.zeros((len(hessian.mean), len(columns)))
    units[columns, np.arange(len(columns))] = 1.0
    return hessian.scatter_times(units)


@dataclass(frozen=True)
class BorderedHessian(DiagonalHessian):
    """The levels' block of the scatter is `pairs + loose · looseᵀ − total · mean · meanᵀ`."""

    columns: Array  # the numeric columns
    border: Array
    pairs: Any  # sparse
    loose: Array  # the mean of the rows that are in the coarse form, times the root of their weight

    @classmethod
    def coarse(cls, hessian: Hessian, columns: Array, border: Array) -> "BorderedHessian":
        """Keep only a Hessian's diagonal and its `border`."""
        is_level = _is_level(len(border), columns)
        products = sp.diags_array(hessian.diagonal * is_level, format="csr")
        loose = hessian.total**0.5 * hessian.mean * is_level
        return cls(hessian.total, hessian.mean, hessian.diagonal, columns, border, products, loose)

    def coarsened(self) -> "BorderedHessian":
        """Drop the products of different levels, and shrink the border to stay semidefinite.

        Factors that go together explain the same variance, which would now be counted twice.
        """
        columns, border = self.columns, self.border.copy()
        own = border[columns]
        units = np.sqrt(np.where(own.diagonal() > 0, own.diagonal(), 1.0))
        border[columns] = 0.0
        scaled = border / units / np.sqrt(np.where(self.diagonal > 0, self.diagonal, 1.0))[:, None]
        correlations = own / units / units[:, None] + 1e-10 * np.eye(len(own))
        shares, axes = eigh(scaled.T @ scaled, correlations)
        factors = np.sqrt(_MOST_EXPLAINED / np.maximum(shares, _MOST_EXPLAINED))
        border = border / units @ (axes * factors) @ (axes.T @ correlations) * units
        border[columns] = own
        return self.coarse(self, columns, border)

    @classmethod
    def around(cls, hessian: Hessian, columns: Array) -> "BorderedHessian":
        """Turn any stored Hessian into this form."""
        if isinstance(hessian, BorderedHessian):
            return hessian
        coarse = cls.coarse(hessian, columns, _columns_of(hessian, columns))
        if not isinstance(hessian, FullHessian):
            return coarse
        is_level, sums = _is_level(len(hessian.mean), columns), hessian.total * hessian.mean
        products = (hessian.scatter + np.outer(sums, hessian.mean)) * is_level * is_level[:, None]
        # Levels that share no row are left with only the rounding error of their centring.
        products[np.abs(products) <= 1e-9 * np.outer(sums, hessian.mean)] = 0.0
        return replace(coarse, pairs=sp.csr_array(products), loose=0 * coarse.loose)

    def scatter_times(self, w: Array) -> Array:
        levels = w.copy()
        levels[self.columns] = 0.0
        out = self.pairs @ levels + self.border @ w[self.columns]
        out += np.multiply.outer(self.loose, self.loose @ levels)
        out -= np.multiply.outer(self.total * self.mean, self.mean @ levels)
        out[self.columns] = self.border.T @ w
        return out

    def restrict(self, columns: Array) -> FullHessian:
        scatter = _columns_of(self, columns)[columns]
        return FullHessian(self.total, self.mean[columns], scatter.diagonal(), scatter)

    def __add__(self, other: Hessian) -> Any:
        """At most one of the two may have rows in the coarse form."""
        other = self.around(other, self.columns)
        total, mean, between = self.pooled(other)
        both = BorderedHessian(
            total,
            mean,
            self.diagonal + other.diagonal + between**2,
            self.columns,
            self.border + other.border + np.outer(between, between[self.columns]),
            self.pairs + other.pairs,
            self.loose + other.loose,
        )
        return both.coarsened() if both.pairs.nnz > _MOST_PAIRS + len(mean) else both

    def scaled(self, factor: float) -> Self:
        return replace(
            self,
            total=self.total * factor,
            diagonal=self.diagonal * factor,
            border=self.border * factor,
            pairs=self.pairs * factor,
            loose=self.loose * factor**0.5,
        )
