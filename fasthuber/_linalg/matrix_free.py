"""Multiply by the Hessian through passes over the rows of X, without storing the matrix.

The Hessian is `Aᵀ diag(weights · h) A`, where A is X with a last column of ones, and `h` is the
loss's curvature in each row. A vector `theta` holds the coefficients and then the intercept. The
scatter is the weighted Gram matrix of the centred columns.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any, NamedTuple, Self

import numpy as np

from .._data.blocks import Block, RowState, add
from .._data.crosstab import sum_of_tables
from .._data.design import Design
from .._data.passes import Passes
from .._kernels.arrays import Array
from .hessian import DiagonalHessian, FullHessian, Hessian, StoredHessian, restricted


def _weighted(block: Block, state: Any, function: Callable[..., Any], *args: Any) -> Any:
    return function(block.X, block.weights * state.h, *args)


def _times(X: Any, weights: Array, theta: Array) -> Array:
    return X.normal_matvec(weights, theta)


def row_products(X: Any, weights: Array, thetas: Array) -> tuple[Array, Array]:
    """Return `H @ thetas` and `thetas.T @ H @ thetas`, for the Hessian H of these weighted rows."""
    product = np.zeros(thetas.shape)
    form = np.zeros((thetas.shape[1],) * 2)
    thetas = np.ascontiguousarray(thetas)
    for part in X.chunks(len(form), thetas.size):
        fitted = X[part].matmat(thetas)
        weighted = fitted * weights[part, None]
        form += fitted.T @ weighted
        X[part].add_rmatmat(weighted, product)
    return product, form


def _sums(X: Any, weights: Array, form: type[StoredHessian], centre: Array) -> Array:
    return form.sums(X, centre, weights)


def _few_columns(X: Any, weights: Array, columns: Array, centre: Array) -> Array:
    """Sum the weighted Gram matrix of a few columns, copying a chunk of rows at a time."""
    pieces = ((X[part].columns(columns), weights[part]) for part in X.chunks(0, len(columns) ** 2))
    return sum(piece.sandwich(centre, shares) for piece, shares in pieces)  # type: ignore[return-value]


def _border(X: Design, weights: Array, centre: Array, columns: Array, levels: Array) -> Any:
    return X.border(centre, weights, columns, levels)


def _crosstab(block: Block, state: Any) -> list[Any]:
    curvatures, cells = state
    return [cells.table(block.weights * curvatures.h)]


class Curvatures(NamedTuple):
    """A block's state, reduced to what `WeightedRows` needs: the curvature `h` of each row."""

    h: Array


def _equal_curvatures(block: Block, _state: Any) -> tuple[None, Curvatures]:
    return None, Curvatures(np.broadcast_to(1.0, block.X.n))


class WeightedRows(NamedTuple):
    """The problem's rows, each with a curvature: the attribute `h` of its block's state."""

    problem: Passes
    curvatures: RowState

    @classmethod
    def equal(cls, problem: Passes) -> "WeightedRows":
        """Give every row a curvature of 1, as least squares does."""
        return cls(problem, problem.map(_equal_curvatures)[1])

    def _scan(self, function: Callable[..., Any], *args: Any) -> Any:
        return self.problem.scan(_weighted, function, *args, state=self.curvatures)

    def matvec(self, theta: Array) -> Array:
        return self._scan(_times, theta)

    def products(self, thetas: Array) -> tuple[Array, Array]:
        return self._scan(row_products, thetas)

    def sums(self, form: type[StoredHessian]) -> Array:
        return self._scan(_sums, form, self.problem.centre)

    def restrict(self, columns: Array, sums: Array | None = None) -> FullHessian:
        centre = self.problem.centre[columns]
        sums = self._scan(_few_columns, columns, centre) if sums is None else sums
        return FullHessian.of(sums, centre)

    def border(self, columns: Array, levels: Array) -> tuple[Array, Array]:
        """Return the Gram matrix of `columns` and the intercept, and their products with `levels`.

        `levels` are the indicator columns of some levels of categorical columns.
        """
        return self._scan(_border, self.problem.centre, columns, levels)

    def crosstab(self) -> Any:
        """Sum the weighted curvature for each pair of levels that occur together, as a sparse
        table.
        """
        both = list(zip(self.curvatures, self.problem.cells, strict=True))
        return sum_of_tables(self.problem.sum(_crosstab, state=both))

    def hessian(self, form: type[StoredHessian], sums: Array) -> Hessian:
        """Build the rows' Hessian from the `sums` of a stored form. What that form lacks is
        computed from the rows on demand.
        """
        if form.complete:
            return FullHessian.of(sums, self.problem.centre, self.products)
        diagonal = DiagonalHessian.of(sums, self.problem.centre)
        return MatrixFreeHessian(diagonal.total, diagonal.mean, diagonal.diagonal, self)


@dataclass(frozen=True)
class MatrixFreeHessian(Hessian):
    """The Hessian of `rows` plus any `others`, of which only the diagonal is stored."""

    rows: WeightedRows
    others: tuple[Hessian, ...] = ()
    intercept: bool = True

    def matvec(self, theta: Array) -> Array:
        return sum((other.matvec(theta) for other in self.others), self.rows.matvec(theta))

    def products(self, thetas: Array) -> tuple[Array, Array]:
        others = (other.products(thetas) for other in self.others)
        return reduce(add, others, self.rows.products(thetas))

    def scatter_times(self, w: Array) -> Array:
        out = self.matvec(np.append(w, -np.einsum("i,i", self.mean, w)))
        return out[:-1] - out[-1] * self.mean

    def restrict(self, columns: Array, sums: Array | None = None) -> FullHessian:
        """Return the full Hessian of a few columns. Giving the rows' `sums` saves a pass."""
        part = self.rows.restrict(columns, sums)
        part = sum((other.restrict(columns) for other in self.others), part)
        part = replace(part, exact=restricted(self, columns))
        return part if self.intercept else part.without_intercept()

    def __add__(self, other: Hessian) -> Self:
        both = DiagonalHessian.like(self) + other
        return replace(self, **vars(both), others=(*self.others, other))

    def without_intercept(self) -> Self:
        return replace(
            self, **vars(DiagonalHessian.like(self).without_intercept()), intercept=False
        )
