"""The curvature of a weighted sum of squares, as moments of the columns."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from .._data.matrix import Matrix, frozen
from .._kernels import moments as kernels
from .._kernels.intrinsics import PANEL_COLUMNS
from .._kernels.jit import Array
from .penalty import dot

FINEST = 1e-16  # the resolution for dense columns, short of a whole Gram matrix
Moments = tuple[float, Array, Array]  # of order 0, 1 and 2, about a centre


def moments(X: Matrix, centre: Array, weights: Array, full: bool) -> Moments:
    """One block's. The second are the upper triangle of a matrix if `full`, else its diagonal."""
    d, centre, weights = X.d, frozen(centre), frozen(weights)
    total = float(weights.sum())
    if not full:
        out = np.zeros((d, 2))
        kernels.add_squares(X.rows, centre if centre.any() else None, weights, out)
        return total, out[:, 0], out[:, 1]
    width = (d // PANEL_COLUMNS + 1) * PANEL_COLUMNS
    width += PANEL_COLUMNS * (width % 64 == 0)  # or all packed rows would share a few cache sets
    out = np.zeros((width, width))
    if X.sparse:
        kernels.add_gram_by_pairs(X.rows, centre, weights, out)
    else:
        packs, rows = np.zeros((2, kernels.DEPTH, width)), np.flatnonzero(weights != 0)
        kernels.add_gram_by_panels(X.rows, centre, weights, rows, packs, out)
    return total, out[:d, d], out[:d, :d]


def diagonal_of(second: Array) -> Array:
    return second if second.ndim == 1 else np.diagonal(second)


@dataclass(frozen=True)
class Curvature:
    """The form `total · (b + mean·w)² + wᵀ scatter w`. A 1-D scatter is a diagonal.

    A column is constant exactly where its scatter is 0.
    """

    total: float
    mean: Array
    scatter: Array

    @classmethod
    def of(cls, sums: Moments, centre: Array) -> "Curvature":
        total, first, second = sums
        squares = diagonal_of(second)
        faint = np.flatnonzero((squares < 1e-250 * total) & (first != 0))
        if len(faint):
            raise ValueError(f"X's column {faint[0]} varies by less than 1e-100: rescale it")
        shift = first / total
        diagonal = np.maximum(squares - shift * first, 1e-15 * squares)
        if second.ndim == 1:
            return cls(total, centre + shift, diagonal)
        scatter = np.triu(second)
        scatter += scatter.T
        scatter -= np.outer(shift, first)
        np.fill_diagonal(scatter, diagonal)
        return cls(total, centre + shift, scatter)

    def _outer(self, vector: Array) -> Array:
        return vector * vector if self.scatter.ndim == 1 else np.outer(vector, vector)

    def __add__(self, other: "Curvature") -> "Curvature":
        total, apart = self.total + other.total, other.mean - self.mean
        share = other.total / total
        between = self.total * share * self._outer(apart)
        return Curvature(total, self.mean + share * apart, self.scatter + other.scatter + between)

    def __mul__(self, factor: float) -> "Curvature":
        return Curvature(self.total * factor, self.mean, self.scatter * factor)

    def about_origin(self) -> "Curvature":
        """What is left for the coefficients when there is no intercept."""
        scatter = self.scatter + self.total * self._outer(self.mean)
        return Curvature(self.total, np.zeros_like(self.mean), scatter)

    def times(self, theta: Array) -> Array:
        w = theta[:-1]
        level = self.total * (theta[-1] + dot(self.mean, w))
        spread = self.scatter * w if self.scatter.ndim == 1 else np.einsum("ij,j", self.scatter, w)
        return np.append(spread + level * self.mean, level)

    def stiffness(self, l2: float, resolution: float) -> Array:
        """The least curvature that a stopping rule counts on, for each column.

        Where `l2` is too weak to matter, a combination of columns is taken to be constant if its
        variance is below `resolution` of theirs, or its values vary by under 1e-10 of their size.
        """
        diagonal = diagonal_of(self.scatter)
        least = np.maximum(resolution * diagonal, 1e-20 * self.total * self.mean**2)
        return np.where(diagonal > 0, np.maximum(least, l2), np.inf)


class Past(NamedTuple):
    """A quadratic that stands for rows which are gone: its gradient and curvature at `theta`."""

    theta: Array
    gradient: Array
    curvature: Curvature

    def gradient_at(self, theta: Array) -> Array:
        return self.gradient + self.curvature.times(theta - self.theta)
