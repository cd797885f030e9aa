"""Apply the penalty's proximal operator: soft-threshold, clip at the lower bound, and shrink."""

from ..operands import Prox
from .jit import helper


@helper
def prox(penalty: Prox, w: float, step: float) -> float:
    """Return the `v` that minimises `(v − w)²/2 + step · penalty(v)`."""
    shrunk = w - min(max(w, -step * penalty.l1), step * penalty.l1)
    return max(shrunk, penalty.lowest) / (1.0 + step * penalty.l2)
