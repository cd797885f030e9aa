"""Compute the penalty, and the duality gap that rests on it."""

from typing import NamedTuple

import numpy as np

from .._kernels.arrays import ROUNDING, Array, dot
from .._kernels.operands import Prox, Totals

# A line search that lengthens a step goes at most this share of the way to where a coefficient
# reaches 0. It stops just short, because the slope jumps there.
_SHORT_OF_ZERO = 0.999


class Penalty(NamedTuple):
    """The elastic net `l2/2 · ‖w‖² + l1 · ‖w‖₁`, and `w ≥ 0` if `positive`."""

    l2: float = 0.0
    l1: float = 0.0
    positive: bool = False

    @property
    def smooth(self) -> bool:
        return not (self.l1 or self.positive)

    @property
    def shrinks(self) -> bool:
        """Whether it has any strength, as opposed to a constraint or nothing."""
        return bool(self.l1 or self.l2)

    @property
    def curvature(self) -> float:
        """The diagonal of its Hessian, wherever it has one."""
        return self.l2

    @property
    def prox(self) -> Prox:
        return Prox(self.l2, self.l1, 0.0 if self.positive else -np.inf)

    def scaled(self, factor: float) -> "Penalty":
        return Penalty(self.l2 * factor, self.l1 * factor, self.positive)

    def project(self, w: Array) -> Array:
        return np.maximum(w, 0.0) if self.positive else w

    def value(self, w: Array) -> float:
        value = self.l2 / 2 * dot(w, w) if self.l2 else 0.0
        return value + self.l1 * float(np.abs(w).sum()) if self.l1 else value

    def gradient(self, w: Array, signs: Array | None = None) -> Array:
        """Compute the gradient within the orthant of `signs`, which by default is that of `w`."""
        if not self.l1:
            return self.l2 * w
        return self.l2 * w + self.l1 * (np.sign(w) if signs is None else signs)

    def violation(self, gradient: Array) -> Array:
        """Return by how much the loss's gradient breaks the optimality of a coefficient at 0."""
        return (-gradient if self.positive else np.abs(gradient)) - self.l1

    def difference(self, w: Array, move: Array) -> float:
        """Compute `value(w + move) − value(w)` without cancellation."""
        change = self.l2 * dot(move, w + move / 2) if self.l2 else 0.0
        if self.l1:
            new = w + move
            growths = np.where(new * w > 0, np.sign(w) * move, np.abs(new) - np.abs(w))
            change += self.l1 * float(growths.sum())
        return change

    def slope(self, w: Array, move: Array) -> float:
        """Return the derivative along `move` on arriving at `w`, so from the left at a kink."""
        slope = self.l2 * dot(w, move) if self.l2 else 0.0
        if self.l1:
            slope += self.l1 * dot(np.sign(np.where(w == 0, -move, w)), move)
        return slope

    def longest(self, w: Array, move: Array) -> float:
        """Return the longest multiple of `move` that stops short of every kink at 0."""
        if self.smooth:
            return np.inf
        inward = w * move < 0
        return _SHORT_OF_ZERO * float(np.min(-w[inward] / move[inward], initial=np.inf))

    def gap(self, w: Array, gradient: Array, convexity: Array) -> float:
        """Return how far the objective could fall if the loss were linear, with this gradient.

        `convexity` is the least curvature that the objective is assumed to have in each column. If
        it is the penalty's own `curvature`, the result is the penalty's part of the duality gap. A
        higher value credits the loss with the rest. A column of infinite convexity doesn't count.
        """
        descent = -gradient - self.l2 * w
        if self.smooth:
            return dot(descent, descent / convexity) / 2
        movable = np.flatnonzero((w != 0) | (self.violation(gradient) > 0))  # These are often few.
        w, descent, convexity = w[movable], descent[movable], convexity[movable]
        # Find each coefficient's best move by soft thresholding, and sum what the moves gain.
        # `up` is best if the coefficient ends positive, `down` if negative, and `-w` sets it to 0.
        up, down = (descent - self.l1) / convexity, (descent + self.l1) / convexity
        least_move = -w if self.positive else np.minimum(down, -w)
        move = np.maximum(up, least_move)
        quadratic = dot(move, np.where(move == 0, 0.0, convexity) * move) / 2
        return max(dot(descent, move) - quadratic - Penalty(l1=self.l1).difference(w, move), 0.0)

    def grid_ends(
        self, ridge: tuple[float, float], lasso: tuple[float, float]
    ) -> tuple[float, float]:
        """Return the largest and smallest multiples of this penalty for a regularisation path.

        `ridge` and `lasso` are the wanted ranges of L2 and of L1 strength, each with its largest
        first. With no L1 part, or no positive L1 strength in its range, `ridge` is returned as is.
        """
        if not (self.l1 and lasso[0] > 0):
            return ridge
        bottom = lasso[1] / self.l1
        if self.l2:
            bottom = min(bottom, ridge[1] / self.l2)
        return lasso[0] / self.l1, bottom


NO_PENALTY = Penalty()


# The duality gap
# ---------------
# The gap is the sum of three Fenchel gaps and of what rounding hides. The three are those of the
# rows' loss, of the penalty, and of the surrogates (quadratics that stand for rows no longer
# held). Any dual values, one for each row, give a bound. docs/derivations.md has the proof.

# Where the inliers' share is smaller, it counts as this, which keeps the gap finite.
_LEAST_INLIERS = 1e-3


def rows_gap(totals: Totals) -> float:
    """Return the rows' part of the gap: their Fenchel gap, plus a charge for infeasibility.

    A dual value beyond its bound costs as much as its residual may yet grow. That growth is taken
    to be the loss's threshold where most rows are inliers, and far more where few are.
    """
    return totals.fenchel_gap + totals.infeasibility / max(1 - totals.outlying, _LEAST_INLIERS) ** 2


class DualPoint(NamedTuple):
    """What the gap needs of dual values `ν` that sum to 0, if there is an intercept."""

    gradient: Array  # `Σ sᵢ νᵢ xᵢ` for row weights `s`, plus the surrogates' gradient
    convexity: Array  # the least curvature that each column is counted on to have
    diagonal: Array  # the diagonal of the Hessian

    def gap(self, penalty: Penalty, w: Array, rows: float) -> float:
        """Return the whole gap at the coefficients `w`, of which `rows` is the rows' part."""
        rounding = (ROUNDING / 4 * term_size(self.diagonal, w)) ** 2 / 2
        return rows + penalty.gap(w, self.gradient, self.convexity) + rounding


def term_size(diagonal: Array, w: Array) -> float:
    """Measure the terms of the centred `X @ w`, before they cancel."""
    return float(np.sqrt(dot(w * diagonal, w)))
