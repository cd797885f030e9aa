"""Define the Hessian interface, and the kinds that are stored: in full, or as a diagonal.

A Hessian is the quadratic form `total · (b + mean·w)² + wᵀ scatter w`, for coefficients `w` and an
intercept `b`. With each row weighted by the loss's curvature there, `total` is the weights' sum,
`mean` the columns' mean, and `scatter` the Gram matrix of the centred columns. In this form the
intercept is easy to eliminate, and a column such as a timestamp keeps its digits. A vector `theta`
holds `w` and then `b`, and `thetas` has one such vector in each column.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import numpy as np

from .._data.design import Design
from .._kernels.arrays import Array, symmetric
from .numerics import ROUNDING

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
    sums = staticmethod(lambda X, centre, weights: X.sandwich_diagonal(centre, weights))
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

    sums = staticmethod(lambda X, centre, weights: X.sandwich(centre, weights))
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

        def exact(thetas: Array) -> Any:
            return tuple(map(np.add, self.products(thetas), other.products(thetas)))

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
