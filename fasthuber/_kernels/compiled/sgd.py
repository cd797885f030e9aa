"""Mini-batch SGD on the Huber loss (Robbins and Monro, 1951).

    w ← (1 − η·alpha) w − η/|B| Σ factorᵢ ψ(rᵢ) xᵢ

A step costs O(stored values of its rows). The penalty acts through `w = scale · v`, so that it
changes one number. For the mean of the iterates, a change made at step `m` is added to `total`
at once for all the iterates of the block that it will be part of: `tails[m]` times. Unlike a
running sum of scales, this subtracts nothing and stays accurate under a strong penalty.
"""

from typing import NamedTuple

from ..arrays import Array
from ..layouts import Rows
from ..loss import Loss
from .jit import at, kernel
from .loss import derivative
from .rows import centred_dot, look_ahead, row_axpy

SCALE, INTERCEPT, INTERCEPT_TOTAL = range(3)
# Outside this range of the scale, `v` could overflow or lose its updates.
_LEAST_SCALE, _MOST_SCALE = 1e-150, 1e10


class Rule(NamedTuple):
    loss: Loss
    alpha: float
    intercept: float  # its column: 1 or 0
    batch: int
    average: bool


class Iterate(NamedTuple):
    v: Array
    total: Array
    scalars: Array
    slopes: Array  # scratch, one for each row of a batch


@kernel
def fill_tails(steps: Array, alpha: float, tails: Array) -> None:
    """`tails[m]`: the sum of what is left of a unit at step `m` and after each later one."""
    tail = 1.0
    for m in range(len(steps) - 1, -1, -1):
        tails[m] = tail
        tail = 1.0 + (1.0 - steps[m] * alpha) * tail


@kernel
def take_steps(
    X: Rows, targets: Array, rows: Array, steps: Array, tails: Array, rule: Rule, now: Iterate
) -> None:
    """One step for each batch of `rows`. A line of `targets` is `(yᵢ, factorᵢ)`."""
    v, slopes = now.v, now.slopes
    scale, b, b_total = now.scalars[SCALE], now.scalars[INTERCEPT], now.scalars[INTERCEPT_TOTAL]
    for m in range(len(steps)):
        first = m * rule.batch
        size = min(rule.batch, len(rows) - first)
        rate, after = -steps[m] / size, scale * (1.0 - steps[m] * rule.alpha)
        inverse = 1.0 / after
        for p in range(size):
            ahead = look_ahead(X, rows, first + p, targets, v)
            i = rows[at(first + p)]
            residual = scale * centred_dot(X, i, v, None, ahead) + (b - targets[at(i), 0])
            slopes[p] = derivative(rule.loss, residual)
        scale = after
        if not _LEAST_SCALE < abs(scale) < _MOST_SCALE:
            for j in range(len(v)):
                v[j] *= scale
            scale = inverse = 1.0
        for p in range(size):
            i = rows[at(first + p)]
            length = targets[at(i), 1] * rate  # None of this waits for the residual.
            row_axpy(X, i, slopes[p] * (length * inverse), v)
            b += slopes[p] * (length * rule.intercept)
            if rule.average:
                row_axpy(X, i, slopes[p] * (length * tails[m]), now.total)
        b_total += b
    now.scalars[SCALE], now.scalars[INTERCEPT], now.scalars[INTERCEPT_TOTAL] = scale, b, b_total
