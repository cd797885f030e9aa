"""The loss interface: the only kernel file that knows which loss it holds.

A loss is a named tuple of its constants, and Numba picks its code by type, at no cost at run time.
Every loss is `r²/2` near 0, so its curvature is at most 1. docs/derivations.md derives the gaps.
"""

from typing import NamedTuple

from .jit import by_type

_LEAST_SLACK = 1e-4  # of an outlier's reweighting curvature, which keeps steps finite
_SLACK_FALL = 0.1  # a slack falls no faster a step, since a predicted dual value may be wrong
_STALE_RATIO = 4.0  # a weight this near to the one wanted is kept, which spares the Gram matrix
_IRLS_SHARE = 0.1  # where the bisquare is concave, it gets this share of its reweighting curvature
_LEAST_WEIGHT = 1e-9  # of a row that the bisquare ignores: no column loses all of its curvature
_LEAST_CURVATURE = 0.05  # that a local minimum is taken to have; the S-estimate's is about 0.2


class Huber(NamedTuple):
    """Its derivative is `r` clipped to `[low, high]`. Unequal bounds smooth a quantile's loss."""

    low: float
    high: float

    @property
    def convex(self) -> bool:
        return True

    def scaled(self, factor: float) -> "Huber":
        """With its threshold multiplied."""
        return Huber(self.low * factor, self.high * factor)


class Bisquare(NamedTuple):
    """Tukey's `c²/6 · (1 − (1 − (r/c)²)³)`, which is constant beyond `c`."""

    c: float

    @property
    def convex(self) -> bool:
        return False

    def scaled(self, factor: float) -> "Bisquare":
        return Bisquare(self.c * factor)


Loss = Huber | Bisquare


def _huber_derivative(loss: Huber, r: float) -> float:
    return min(max(r, loss.low), loss.high)


def _huber_value(loss: Huber, r: float) -> float:
    psi = derivative(loss, r)
    return psi * (r - 0.5 * psi)


def _huber_curvature(loss: Huber, r: float) -> float:
    return 1.0 if (loss.low <= r) & (r <= loss.high) else 0.0


def _huber_difference(loss: Huber, r: float, move: float) -> float:
    old, new = derivative(loss, r), derivative(loss, r + move)
    if old == new:
        return old * move
    if (old == r) & (new == r + move):
        return move * (r + 0.5 * move)
    return new * (r + move - 0.5 * new) - old * (r - 0.5 * old)


def _huber_gap(loss: Huber, r: float, dual: float) -> float:
    psi, inside = derivative(loss, r), derivative(loss, dual)
    gap = (psi - inside) * (0.5 * (psi - inside) + (r - psi))
    return gap + 2.0 * max((inside - dual) * r, 0.0)


def _huber_infeasibility(loss: Huber, dual: float) -> float:
    return abs(dual - derivative(loss, dual)) * max(loss.high, -loss.low)


def _huber_weight(loss: Huber, r: float, old: Huber, was: float, dual: float, h: float) -> float:
    """Beyond the threshold it is `slack · ψ/r`, where the slack tells how far the row's dual value
    is from its bound (Hintermüller and Stadler, 2006).
    """
    psi = derivative(loss, r)
    slack = 1.0 - derivative(old, dual) / (old.high if r > 0.0 else old.low)
    last_slack = h * max(was / (old.high if was > 0.0 else old.low), 1.0)
    wanted = min(max(slack, max(_SLACK_FALL * last_slack, _LEAST_SLACK)) * psi / r, 1.0)
    stale = (h * _STALE_RATIO > wanted) & (h < _STALE_RATIO * wanted)
    wanted = h if stale else wanted
    return 1.0 if psi == r else wanted


def _bisquare_room(loss: Bisquare, r: float) -> float:
    u = r * (1.0 / loss.c)
    return max(1.0 - u * u, 0.0)


_room = by_type({Bisquare: _bisquare_room})


def _bisquare_value(loss: Bisquare, r: float) -> float:
    room = _room(loss, r)
    return min(r * r, loss.c * loss.c) * (1.0 + room + room * room) * (1 / 6)


def _bisquare_derivative(loss: Bisquare, r: float) -> float:
    return r * _room(loss, r) ** 2


def _bisquare_curvature(loss: Bisquare, r: float) -> float:
    room = _room(loss, r)
    return room * (5.0 * room - 4.0)


def _bisquare_difference(loss: Bisquare, r: float, move: float) -> float:
    old, new = _room(loss, r), _room(loss, r + move)
    squares = move * (2.0 * r + move) if old * new > 0.0 else (old - new) * loss.c * loss.c
    return squares * (old * old + old * new + new * new) * (1 / 6)


def _bisquare_gap(loss: Bisquare, r: float, dual: float) -> float:
    return (derivative(loss, r) - dual) ** 2 * (0.5 / _LEAST_CURVATURE)


def _bisquare_infeasibility(loss: Bisquare, dual: float) -> float:
    return 0.0


def _bisquare_weight(
    loss: Bisquare, r: float, old: Bisquare, was: float, dual: float, h: float
) -> float:
    return max(curvature(loss, r), max(_IRLS_SHARE * _room(loss, r) ** 2, _LEAST_WEIGHT))


value = by_type({Huber: _huber_value, Bisquare: _bisquare_value})
derivative = by_type({Huber: _huber_derivative, Bisquare: _bisquare_derivative})
curvature = by_type({Huber: _huber_curvature, Bisquare: _bisquare_curvature})

# (loss, r, move): value(r + move) − value(r), exact even where r is so large that it swallows move.
difference = by_type({Huber: _huber_difference, Bisquare: _bisquare_difference})

# (loss, r, dual): value(r) + conjugate(dual) − dual · r. For a loss that isn't convex, the same of
# a local model.
fenchel_gap = by_type({Huber: _huber_gap, Bisquare: _bisquare_gap})

# (loss, dual): how far it lies outside the conjugate's domain, times the threshold.
infeasibility = by_type({Huber: _huber_infeasibility, Bisquare: _bisquare_infeasibility})

# (loss, r, and the last step's loss, residual, dual value and weight): the positive curvature that
# Newton's model gives a row.
newton_weight = by_type({Huber: _huber_weight, Bisquare: _bisquare_weight})
