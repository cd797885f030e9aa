"""The Huber loss over vectors of residuals."""

from .jit import Array, helper, summing_kernel
from .rows import clip


@helper
def rise(r: float, move: float, delta: float) -> float:
    """`h(r + move) − h(r)`, exact even where `r` is so large that it swallows `move`."""
    old, new = clip(r, delta), clip(r + move, delta)
    if old == new:
        return old * move
    if abs(r) <= delta and abs(r + move) <= delta:
        return move * (r + 0.5 * move)
    return new * (r + move - 0.5 * new) - old * (r - 0.5 * old)


@summing_kernel
def total_loss(r: Array, weights: Array, delta: float) -> float:
    total = 0.0
    for i in range(len(r)):
        psi = clip(r[i], delta)
        total += weights[i] * psi * (r[i] - 0.5 * psi)
    return total


@summing_kernel
def total_rise(r: Array, move: Array, length: float, weights: Array, delta: float) -> float:
    """The change of the summed loss from `r` to `r + length * move`."""
    total = 0.0
    for i in range(len(r)):
        total += weights[i] * rise(r[i], length * move[i], delta)
    return total
