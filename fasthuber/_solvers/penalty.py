"""The penalty on the coefficients, and its share of the duality gap."""

from typing import NamedTuple

import numpy as np

from .._kernels.jit import Array


def dot(a: Array, b: Array) -> float:
    """An inner product that wakes no BLAS threads, which would compete with the pool's."""
    return float(a @ b if len(a) < 1000 else np.einsum("i,i", a, b))


class Penalty(NamedTuple):
    """`l2/2 · ‖w‖² + l1 · ‖w‖₁`, and `w ≥ 0` if `positive`."""

    l2: float = 0.0
    l1: float = 0.0
    positive: bool = False

    @classmethod
    def of(cls, alpha: float, l1_ratio: float, positive: bool) -> "Penalty":
        return cls(alpha * (1 - l1_ratio), alpha * l1_ratio, positive)

    @property
    def smooth(self) -> bool:
        return not (self.l1 or self.positive)

    def value(self, w: Array) -> float:
        value = self.l2 / 2 * dot(w, w) if self.l2 else 0.0
        return value + self.l1 * float(np.abs(w).sum()) if self.l1 else value

    def rise(self, w: Array, move: Array) -> float:
        """`value(w + move) − value(w)`, without cancellation."""
        rise = self.l2 * dot(move, w + move / 2) if self.l2 else 0.0
        if self.l1:
            new = w + move
            sizes = np.where(new * w > 0, np.sign(w) * move, np.abs(new) - np.abs(w))
            rise += self.l1 * float(sizes.sum())
        return rise

    def slope(self, w: Array, move: Array) -> float:
        """The derivative along `move`, on arriving at `w`."""
        slope = self.l2 * dot(w, move) if self.l2 else 0.0
        if self.l1:
            slope += self.l1 * dot(np.sign(np.where(w == 0, -move, w)), move)
        return slope

    def gap(self, w: Array, pull: Array, stiffness: Array) -> float:
        """How far the objective could fall if the loss were linear, with the gradient `−pull`.

        With `stiffness = l2` this is the penalty's Fenchel gap. A higher one counts on the loss to
        bend at least that much. A column of infinite stiffness doesn't count.
        """
        force = pull - self.l2 * w
        if self.smooth:
            return dot(force, force / stiffness) / 2
        up, down = (force - self.l1) / stiffness, (force + self.l1) / stiffness
        move = np.maximum(up, -w if self.positive else np.minimum(down, -w))
        bend = dot(move, np.where(move == 0, 0.0, stiffness) * move) / 2
        return max(dot(force, move) - bend - Penalty(l1=self.l1).rise(w, move), 0.0)
