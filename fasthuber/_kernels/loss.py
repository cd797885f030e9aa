"""Define the losses: Huber's (1964), whose two bounds may differ, a quantile's, and the bisquare.

A loss is a named tuple of its constants. Its formulas use only arithmetic and the functions of
`arrays.py`, so NumPy applies them to arrays and Numba compiles them for single residuals.

`r` is a residual, and ψ the loss's derivative. Every loss is `r²/2` near 0, and its curvature is at
most 1. `ψ(r)/r` is a row's weight in iteratively reweighted least squares (IRLS). A row's dual
value is an estimate of its ψ at the optimum. Dual values give the duality gap, which bounds how far
the objective is above its minimum; docs/derivations.md derives it.
"""

from typing import NamedTuple, Protocol

from .arrays import Values, clip, maximum, minimum, square, where

# Huber's loss has no curvature beyond its bounds. Newton's model gives such an outlier its IRLS
# weight times a "slack" from 0 to 1, which falls as its dual value nears the bound.
_LEAST_SLACK = 1e-4  # Some curvature must remain, or a step could be infinite.
_SLACK_FALL = 0.1  # A slack falls at most tenfold a step, as a predicted dual value may be wrong.
# An outlier keeps its old curvature unless that would change by at least this factor. An unchanged
# row needs no update of the Gram matrix.
_KEEP_WITHIN = 4.0

_KEPT_SHARE = 0.1  # The bisquare's curvature is kept while it would change by less than this share.
_CONCAVE_SLACK = 0.1  # Where the bisquare is concave, it gets this share of its IRLS weight.
# The bisquare has no curvature beyond its threshold `c`. So that no direction loses all curvature,
# Newton's model gives every row at least this, divided by `1 + (r/c)²`. Without that division, a
# far outlier in X would hold the fit still.
_REJECTED_WEIGHT = 1e-3
_FARTHEST = 1e100  # `|r/c|` is capped at this before it is squared, so that the square is finite.
# The bisquare's gap assumes this mean curvature at a local minimum. It is on the safe side, since
# an S-estimate has about 0.2.
_ASSUMED_CURVATURE = 0.05


class Loss(Protocol):
    """What the solvers ask of a loss."""

    @property
    def low(self) -> float:
        """A lower bound on ψ. Only solvers that keep dual values need the bounds."""

    @property
    def high(self) -> float: ...

    @property
    def convex(self) -> bool: ...

    @property
    def huber_threshold(self) -> float | None:
        """The threshold of a symmetric Huber loss. Others give None; only `Newton` fits them."""

    def scaled(self, factor: float) -> "Loss":
        """Return the same loss with its threshold multiplied by `factor`."""

    def value(self, r: Values) -> Values: ...

    def derivative(self, r: Values) -> Values:
        """The first derivative, which is called ψ."""

    def curvature(self, r: Values) -> Values:
        """The second derivative."""

    def difference(self, r: Values, move: Values) -> Values:
        """`value(r + move) − value(r)`, exact even where a huge `r` would round `move` away."""

    def fenchel_gap(self, r: Values, dual: Values) -> Values:
        """A row's part of the duality gap: `value(r) + conjugate(dual) − dual · r`.

        `conjugate` is the loss's convex conjugate. A loss that is not convex uses that of a local
        quadratic model.
        """

    def infeasibility(self, dual: Values) -> Values:
        """How far a dual value lies outside the conjugate's domain, times the threshold."""

    def newton_weight(
        self, r: Values, old_loss: "Loss", old_r: Values, dual: Values, old_weight: Values
    ) -> Values:
        """The positive curvature that Newton's model gives a row.

        The other arguments come from the last step, which predicted the dual value `dual`.
        """


class Huber(NamedTuple):
    """Huber's loss, whose derivative is `r` clipped to `[low, high]`.

    With unequal bounds, it is a smoothed form of the loss of quantile regression.
    """

    low: float
    high: float

    @property
    def convex(self) -> bool:
        return True

    @property
    def huber_threshold(self) -> float | None:
        return self.high if self.low == -self.high else None

    def scaled(self, factor: float) -> "Huber":
        return Huber(self.low * factor, self.high * factor)

    def value(self, r: Values) -> Values:
        psi = clip(r, self.low, self.high)
        return psi * (r - 0.5 * psi)

    def derivative(self, r: Values) -> Values:
        return clip(r, self.low, self.high)

    def curvature(self, r: Values) -> Values:
        # The product turns the test into a float, for an array and for a single number alike.
        return 1.0 * ((self.low <= r) & (r <= self.high))

    def difference(self, r: Values, move: Values) -> Values:
        # A residual that stays beyond one bound, or stays inside, has a formula with no
        # cancellation. Only one that crosses a bound needs the difference of two values.
        moved = r + move
        old, new = clip(r, self.low, self.high), clip(moved, self.low, self.high)
        stays_inside = (old == r) & (new == moved)
        crossing = new * (moved - 0.5 * new) - old * (r - 0.5 * old)
        return where(old == new, old * move, where(stays_inside, move * (r + 0.5 * move), crossing))

    def fenchel_gap(self, r: Values, dual: Values) -> Values:
        psi = clip(r, self.low, self.high)
        feasible = clip(dual, self.low, self.high)
        gap = (psi - feasible) * (0.5 * (psi - feasible) + (r - psi))
        # A dual value beyond a bound is charged for the overstep, in proportion to the residual.
        return gap + 2.0 * maximum((feasible - dual) * r, 0.0)

    def infeasibility(self, dual: Values) -> Values:
        return abs(dual - clip(dual, self.low, self.high)) * maximum(self.high, -self.low)

    def newton_weight(
        self, r: Values, old_loss: "Loss", old_r: Values, dual: Values, old_weight: Values
    ) -> Values:
        """Give an inlier the curvature 1, and an outlier its IRLS weight times a slack.

        The slack is the relative distance of the row's dual value from the bound on its side
        (Hintermüller and Stadler, 2006).
        """
        psi = clip(r, self.low, self.high)
        low, high = old_loss.low, old_loss.high
        slack = 1.0 - clip(dual, low, high) / where(r > 0.0, high, low)
        # Dividing the old curvature by the old IRLS weight recovers the old slack.
        old_slack = old_weight * maximum(old_r / where(old_r > 0.0, high, low), 1.0)
        slack = maximum(slack, maximum(_SLACK_FALL * old_slack, _LEAST_SLACK))
        weight = minimum(slack * psi / r, 1.0)
        barely_changed = (old_weight * _KEEP_WITHIN > weight) & (old_weight < _KEEP_WITHIN * weight)
        return where(psi == r, 1.0, where(barely_changed, old_weight, weight))


class Pinball(NamedTuple):
    """The loss of quantile regression, whose slope is `low` below 0 and `high` above.

    It has a kink, so Newton's method can't minimise it, and it lacks what only that method needs.
    """

    low: float
    high: float

    @property
    def huber_threshold(self) -> float | None:
        return None

    def value(self, r: Values) -> Values:
        return r * where(r > 0.0, self.high, self.low)

    def derivative(self, r: Values) -> Values:
        return where(r > 0.0, self.high, self.low)

    def curvature(self, r: Values) -> Values:
        """1 marks the rows at the kink."""
        return 1.0 * (r == 0.0)

    def fenchel_gap(self, r: Values, dual: Values) -> Values:
        return r * (where(r > 0.0, self.high, self.low) - dual)

    def infeasibility(self, dual: Values) -> Values:
        return 0.0 * dual  # The one solver of this loss keeps its dual values within the bounds.


def bisquare_root_weight(r: Values, c: Values) -> Values:
    """`1 − (r/c)²` within the threshold `c`, and 0 beyond. Its square is the IRLS weight."""
    u = r * (1.0 / c)
    return maximum(1.0 - u * u, 0.0)


class Bisquare(NamedTuple):
    """Tukey's loss `c²/6 · (1 − (1 − (r/c)²)³)`, which is constant beyond the threshold `c`."""

    c: float

    @property
    def low(self) -> float:
        return -self.c

    @property
    def high(self) -> float:
        return self.c

    @property
    def convex(self) -> bool:
        return False

    @property
    def huber_threshold(self) -> float | None:
        return None

    def scaled(self, factor: float) -> "Bisquare":
        return Bisquare(self.c * factor)

    def value(self, r: Values) -> Values:
        root = bisquare_root_weight(r, self.c)
        return minimum(r * r, self.c * self.c) * (1.0 + root + root * root) * (1 / 6)

    def derivative(self, r: Values) -> Values:
        return r * square(bisquare_root_weight(r, self.c))

    def curvature(self, r: Values) -> Values:
        root = bisquare_root_weight(r, self.c)
        return root * (5.0 * root - 4.0)

    def difference(self, r: Values, move: Values) -> Values:
        # The difference is `c²/6 · (old³ − new³)`, which is factored here. `squares` is
        # `c² · (old − new)`, in a form without cancellation if both residuals are within `c`.
        old = bisquare_root_weight(r, self.c)
        new = bisquare_root_weight(r + move, self.c)
        squares = where(old * new > 0.0, move * (2.0 * r + move), (old - new) * self.c * self.c)
        return squares * (old * old + old * new + new * new) * (1 / 6)

    def fenchel_gap(self, r: Values, dual: Values) -> Values:
        psi = r * square(bisquare_root_weight(r, self.c))
        return square(psi - dual) * (0.5 / _ASSUMED_CURVATURE)

    def infeasibility(self, dual: Values) -> Values:
        return 0.0 * dual  # Every dual value is feasible. The product keeps the shape of `dual`.

    def newton_weight(
        self, r: Values, old_loss: "Loss", old_r: Values, dual: Values, old_weight: Values
    ) -> Values:
        """Use the true curvature, but with a positive floor where that is small or negative."""
        root = bisquare_root_weight(r, self.c)
        rejected = _REJECTED_WEIGHT / (1.0 + square(minimum(abs(r / self.c), _FARTHEST)))
        least = maximum(_CONCAVE_SLACK * root * root, rejected)
        weight = maximum(root * (5.0 * root - 4.0), least)
        return where(abs(weight - old_weight) < _KEPT_SHARE * weight, old_weight, weight)


class ReweightedBisquare(Bisquare):
    """The same loss, on which Newton's method takes the shorter steps of IRLS."""

    def newton_weight(
        self, r: Values, old_loss: "Loss", old_r: Values, dual: Values, old_weight: Values
    ) -> Values:
        rejected = _REJECTED_WEIGHT * square(self.c / maximum(abs(r), self.c))
        return maximum(square(bisquare_root_weight(r, self.c)), rejected)
