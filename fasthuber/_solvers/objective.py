"""Define the function that one step minimises, at one threshold `delta`.

It is the rows' mean loss, plus the penalty, plus any surrogates: quadratics that stand for the rows
of a stream that are gone. `theta` is the coefficients `w` followed by the intercept.
"""

from typing import NamedTuple

import numpy as np

from .._kernels.arrays import Array, dot
from .._kernels.loss import Loss
from .._linalg.hessian import Hessian
from .._linalg.penalty import Penalty


class Surrogate(NamedTuple):
    """A quadratic that stands for a loss: its gradient and Hessian at `theta`."""

    theta: Array
    gradient: Array
    hessian: Hessian

    def gradient_at(self, theta: Array) -> Array:
        return self.gradient + self.hessian.matvec(theta - self.theta)


class Ray(NamedTuple):
    """All of the objective but the rows' loss, along `theta + t · move`."""

    penalty: Penalty
    w: Array  # Coefficients that stay as they are may be left out.
    move: Array
    first: float  # the surrogates' first derivative in t, at t = 0
    second: float  # the surrogates' second derivative in t

    def difference(self, t: float) -> float:
        return self.penalty.difference(self.w, t * self.move) + t * (
            self.first + t * self.second / 2
        )

    def slope(self, t: float) -> float:
        return self.penalty.slope(self.w + t * self.move, self.move) + self.first + t * self.second

    def curvature(self) -> float:
        return self.second + self.penalty.curvature * dot(self.move, self.move)

    def gap(self, t: float) -> float:
        """The surrogates' share of the duality gap, for their gradients at `t = 1`."""
        return (1 - t) ** 2 * self.second / 2


class Objective(NamedTuple):
    delta: float
    loss: Loss
    penalty: Penalty
    surrogates: tuple[Surrogate, ...] = ()  # quadratic stand-ins for rows that are gone
    factor: float = 1.0  # this objective divided by the one that is reported to users

    def with_surrogates(
        self, theta: Array, gradient: Array, hessian: Hessian
    ) -> tuple[Array, Hessian]:
        """Add the surrogates to the gradient and the Hessian of the rows' loss."""
        for term in self.surrogates:
            gradient = gradient + term.gradient_at(theta)
            hessian = hessian + term.hessian
        return gradient, hessian

    def along(self, theta: Array, move: Array) -> Ray:
        """Restrict the penalty and the surrogates to the line `theta + t · move`."""
        first = sum(dot(term.gradient_at(theta), move) for term in self.surrogates)
        second = sum(dot(term.hessian.matvec(move), move) for term in self.surrogates)
        moving = slice(-1) if self.penalty.smooth else np.flatnonzero(move[:-1] != 0)
        return Ray(self.penalty, theta[moving], move[moving], first, second)

    def value(self, theta: Array, loss: float) -> float:
        """Return the objective, or infinity if there is a surrogate, whose value is unknown.

        No term is negative, so this also bounds how far the objective is above its minimum.
        """
        return np.inf if self.surrogates else loss + self.penalty.value(theta[:-1])
