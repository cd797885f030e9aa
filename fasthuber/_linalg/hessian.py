"""Hold the Hessian of the loss: in full, as a diagonal, or as the rows themselves.

It is `Aᵀ diag(s · h) A`, kept as the quadratic form `total · (b + mean·w)² + wᵀ scatter w` in the
coefficients `w` and the intercept `b`. With each row weighted by `s · h`, `total` is the weights'
sum and `mean` the columns' mean. In this form the intercept is easy to eliminate, and a column such
as a timestamp keeps its digits. `thetas` has a theta in each column.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from .._data.blocks import Block, RowState, add
from .._data.design import Design
from .._data.problem import Problem
from .._kernels.arrays import ROUNDING, Array, symmetric

Products = Callable[[Array], tuple[Array, Array]]
_FAINTEST = 1e-250  # A variance below this would underflow in the products that follow.
# Centring is trusted to leave at least this share of a column's square. Less would be rounding.
_CANCELLED = 1e-15


@dataclass(frozen=True)
class Hessian(ABC):
    total: float
    mean: Array
    diagonal: Array  # the diagonal of the scatter
    complete: ClassVar[bool] = False  # whether it holds every entry

    @property
    def varies(self) -> Array:
        """Mark the columns whose spread exceeds the rounding error of their values."""
        return np.sqrt(self.diagonal) > ROUNDING * self.total**0.5 * np.abs(self.mean)

    @abstractmethod
    def scatter_times(self, w: Array) -> Array:
        """Multiply a vector, or the columns of a matrix, by the scatter."""

    @abstractmethod
    def restrict(self, columns: Array) -> "FullHessian":
        """Return the full Hessian of a few columns."""

    @abstractmethod
    def __add__(self, other: "Hessian") -> Self:
        """Return the sum of two Hessians, as one of this one's kind."""

    @abstractmethod
    def without_intercept(self) -> Self:
        """Return the quadratic form with the intercept held at 0."""

    def of_model(self, fit_intercept: bool) -> Self:
        return self if fit_intercept else self.without_intercept()

    def matvec(self, theta: Array) -> Array:
        w = theta[:-1]
        level = self.total * (theta[-1] + np.einsum("i,i...", self.mean, w))
        return np.concatenate(
            [self.scatter_times(w) + np.multiply.outer(self.mean, level), [level]]
        )

    def products(self, thetas: Array) -> tuple[Array, Array]:
        """Return `H @ thetas` and `thetas.T @ H @ thetas` for this Hessian H, at best accuracy."""
        product = self.matvec(thetas)
        return product, thetas.T @ product

    def pooled(self, other: "Hessian") -> tuple[float, Array, Array]:
        """Return the total and the mean of both Hessians together, and a vector `between`.

        The pooled scatter is the sum of both scatters and the outer product of `between` with
        itself.
        """
        total = self.total + other.total
        apart = other.mean - self.mean
        share = other.total / total
        return total, self.mean + share * apart, apart * (self.total * share) ** 0.5


@dataclass(frozen=True)
class StoredHessian(Hessian):
    """A Hessian that can be summed over blocks, and kept when its rows are gone."""

    @staticmethod
    @abstractmethod
    def sums(X: Design, centre: Array, weights: Array) -> Array:
        """Compute one block's part of the sums that `of` takes."""

    @staticmethod
    @abstractmethod
    def squares(sums: Array) -> Array:
        """Pick the columns' sums of squares out of `sums`."""

    @classmethod
    @abstractmethod
    def of(cls, sums: Array, centre: Array) -> Self:
        """Build the Hessian from `sums` over all rows, which were taken about `centre`."""

    @classmethod
    @abstractmethod
    def like(cls, other: Hessian) -> Self:
        """Keep as much of another Hessian as this form holds, with no tie to any rows."""

    @property
    @abstractmethod
    def entries(self) -> Array:
        """The scatter as it is stored."""

    @abstractmethod
    def scaled(self, factor: float) -> Self:
        """Multiply every row's weight by `factor`."""


def _centred(total: float, first: Array, squares: Array) -> tuple[Array, Array]:
    """Return the shift from the centre to the mean, and the scatter's diagonal.

    `first` and `squares` are each column's weighted sum and sum of squares about the centre.
    """
    faint = (np.abs(squares) < _FAINTEST * total) & (first != 0)
    if faint.any():
        raise ValueError(f"X's column {faint.argmax()} varies by less than 1e-100: rescale it")
    shift = first / total
    return shift, np.maximum(squares - shift * first, _CANCELLED * np.abs(squares))


@dataclass(frozen=True)
class DiagonalHessian(StoredHessian):
    sums = staticmethod(lambda X, centre, weights: X.gram_diagonal(centre, weights))
    squares = staticmethod(lambda sums: sums[:, 1])

    @classmethod
    def of(cls, sums: Array, centre: Array) -> Self:
        shift, diagonal = _centred(sums[-1, 0], sums[:-1, 0], sums[:-1, 1])
        return cls(float(sums[-1, 0]), centre + shift, diagonal)

    @classmethod
    def like(cls, other: Hessian) -> Self:
        return cls(other.total, other.mean, other.diagonal)

    @property
    def entries(self) -> Array:
        return self.diagonal

    def scatter_times(self, w: Array) -> Array:
        return (w.T * self.diagonal).T

    def restrict(self, columns: Array) -> "FullHessian":
        diagonal = self.diagonal[columns]
        return FullHessian(self.total, self.mean[columns], diagonal, np.diag(diagonal))

    def __add__(self, other: Hessian) -> Self:
        total, mean, between = self.pooled(other)
        return type(self)(total, mean, self.diagonal + other.diagonal + between**2)

    def without_intercept(self) -> Self:
        diagonal = self.diagonal + self.total * self.mean**2
        return type(self)(self.total, np.zeros_like(self.mean), diagonal)

    def scaled(self, factor: float) -> Self:
        return type(self)(self.total * factor, self.mean, self.diagonal * factor)


@dataclass(frozen=True)
class FullHessian(StoredHessian):
    scatter: Array
    # This computes `products` from the rows, which resolve what the Gram matrix can't.
    exact: Products | None = None
    # This is the error of each column's values, if they were computed and not given as input.
    precision: Array | None = None
    complete = True

    sums = staticmethod(lambda X, centre, weights: X.weighted_gram(centre, weights))
    squares = staticmethod(lambda sums: sums.diagonal())

    @classmethod
    def of(cls, sums: Array, centre: Array, exact: Products | None = None) -> Self:
        total = float(sums[-1, -1])
        first = sums[:-1, -1]
        shift, diagonal = _centred(total, first, sums.diagonal()[:-1])
        scatter = symmetric(sums[:-1, :-1])
        scatter -= shift[:, None] * first
        scatter.flat[:: len(centre) + 1] = diagonal
        return cls(total, centre + shift, diagonal, scatter, exact)

    @classmethod
    def like(cls, other: Hessian) -> Self:
        whole = other.restrict(np.arange(len(other.mean)))
        return cls(whole.total, whole.mean, whole.diagonal, whole.scatter)

    @property
    def entries(self) -> Array:
        return self.scatter

    def scatter_times(self, w: Array) -> Array:
        return np.einsum("ij,j", self.scatter, w) if w.ndim == 1 else self.scatter @ w

    def products(self, thetas: Array) -> tuple[Array, Array]:
        return self.exact(thetas) if self.exact else super().products(thetas)

    def restrict(self, columns: Array) -> "FullHessian":
        if len(columns) == len(self.mean):
            return self
        scatter = self.scatter[np.ix_(columns, columns)]
        exact = restricted(self, columns)
        precision = None if self.precision is None else self.precision[columns]
        mean, diagonal = self.mean[columns], self.diagonal[columns]
        return FullHessian(self.total, mean, diagonal, scatter, exact, precision)

    def __add__(self, other: Hessian) -> Self:
        total, mean, between = self.pooled(other)
        scatter = self.scatter + self.like(other).scatter + between[:, None] * between

        def exact(thetas: Array) -> tuple[Array, Array]:
            return add(self.products(thetas), other.products(thetas))

        return type(self)(total, mean, scatter.diagonal(), scatter, exact if self.exact else None)

    def without_intercept(self) -> Self:
        scatter = self.scatter + self.total * self.mean[:, None] * self.mean
        mean = np.zeros_like(self.mean)
        return type(self)(
            self.total, mean, scatter.diagonal(), scatter, through_origin(self.products)
        )

    def scaled(self, factor: float) -> Self:
        scatter = self.scatter * factor
        total, diagonal = self.total * factor, scatter.diagonal()
        return replace(self, total=total, diagonal=diagonal, scatter=scatter, exact=None)


def through_origin(products: Products) -> Products:
    """Adapt `products` to a model with no intercept, by setting the intercept's row to 0."""

    def without(thetas: Array) -> tuple[Array, Array]:
        product, form = products(thetas)
        product[-1] = 0.0
        return product, form

    return without


def restricted(hessian: Hessian, columns: Array) -> Products:
    """Adapt `hessian.products` to coefficients that are 0 outside `columns`."""
    places = np.append(columns, -1)  # The intercept is last.

    def products(of_columns: Array) -> tuple[Array, Array]:
        thetas = np.zeros((len(hessian.mean) + 1, of_columns.shape[1]))
        thetas[places] = of_columns
        product, form = hessian.products(thetas)
        return product[places], form

    return products


# Matrix-free Hessians
# --------------------
# These multiply by passes over the rows, and store only the diagonal.


def _weighted(block: Block, rows: "Curvatures", function: Callable[..., Any], *args: Any) -> Any:
    return function(block.X, block.weights * rows.h, *args)


def _times(X: Design, weights: Array, theta: Array) -> Array:
    return X.normal_matvec(weights, theta)


def row_products(X: Design, weights: Array, thetas: Array) -> tuple[Array, Array]:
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


def _sums(X: Design, weights: Array, form: type[StoredHessian], centre: Array) -> Array:
    return form.sums(X, centre, weights)


def _few_columns(X: Design, weights: Array, columns: Array, centre: Array) -> Array:
    """Sum the weighted Gram matrix of a few columns, copying a chunk of rows at a time."""
    pieces = ((X[part].columns(columns), weights[part]) for part in X.chunks(0, len(columns) ** 2))
    return sum(piece.weighted_gram(centre, shares) for piece, shares in pieces)  # type: ignore[return-value]


def _border(
    X: Design, weights: Array, centre: Array, columns: Array, levels: Array
) -> tuple[Array, Array]:
    return X.border(centre, weights, columns, levels)


class Curvatures(NamedTuple):
    """A block's state, reduced to what `WeightedRows` needs: the curvature `h` of each row."""

    h: Array


def _equal_curvatures(block: Block) -> tuple[None, Curvatures]:
    return None, Curvatures(np.broadcast_to(1.0, block.X.n))


class WeightedRows(NamedTuple):
    """The problem's rows, each with a curvature: the attribute `h` of its block's state."""

    problem: Problem
    curvatures: RowState

    @classmethod
    def equal(cls, problem: Problem) -> "WeightedRows":
        """Give every row a curvature of 1, as least squares does."""
        return cls(problem, problem.map(_equal_curvatures)[1])

    def _scan(self, function: Callable[..., Any], *args: Any) -> Any:
        return self.problem.scan(_weighted, self.curvatures, function, *args)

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

    def hessian(self, form: type[StoredHessian], sums: Array | None = None) -> Hessian:
        """Store what this form holds, and compute the rest from the rows on demand.

        Giving the form's `sums` saves a pass.
        """
        sums = self.sums(form) if sums is None else sums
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
        return part.of_model(self.intercept)

    def __add__(self, other: Hessian) -> Self:
        both = DiagonalHessian.like(self) + other
        return replace(self, **vars(both), others=(*self.others, other))

    def without_intercept(self) -> Self:
        return replace(
            self, **vars(DiagonalHessian.like(self).without_intercept()), intercept=False
        )
