"""Take steps of mini-batch SGD on the Huber loss (Robbins and Monro, 1951).

    w ← (1 − η·alpha) w − η/|B| Σ factorᵢ ψ(rᵢ) xᵢ

η is the step size, `alpha` the ridge penalty, and the sum runs over the batch B. ψ is the loss's
derivative, `rᵢ` a row's residual, and `factorᵢ` weights its gradient.

A step costs O(stored values of its rows). The penalty acts through `w = scale · v`, so that it
changes one number. For the mean of the iterates, a change made at step `m` is added to `total`
at once for all the iterates of the block of steps that it will be part of: `tails[m]` times. Unlike
a running sum of scales, this subtracts nothing and stays accurate under a strong penalty.
"""

from typing import NamedTuple

from ..arrays import Array
from ..loss import Loss
from ..operands import Rows
from .jit import at, kernel
from .rows import centred_dot, derivative, look_ahead, row_axpy

SCALE, INTERCEPT, INTERCEPT_TOTAL = range(3)  # These are the places in `Iterate.scalars`.
# Outside this range of the scale, `v` could overflow or lose its updates.
_LEAST_SCALE, _MOST_SCALE = 1e-150, 1e10


class Rule(NamedTuple):
    loss: Loss
    alpha: float
    intercept: float  # 1 if an intercept is fitted, or else 0
    batch: int
    average: bool


class Iterate(NamedTuple):
    v: Array  # the coefficients, divided by the scale
    total: Array  # the sum of the iterates, if they are averaged
    scalars: Array
    slopes: Array  # scratch, one for each row of a batch


@kernel
def fill_tails(steps: Array, alpha: float, tails: Array) -> None:
    """Set `tails[m]` to the weight that a change at step `m` has in the sum of the iterates.

    That is 1 for its own step, plus what the penalty has left of it after each later one.
    """
    tail = 1.0
    for m in range(len(steps) - 1, -1, -1):
        tails[m] = tail
        tail = 1.0 + (1.0 - steps[m] * alpha) * tail


@kernel
def take_steps(
    X: Rows, targets: Array, rows: Array, steps: Array, tails: Array, rule: Rule, iterate: Iterate
) -> None:
    """Take a step for each batch of `rows`. Row `i` of `targets` is `(yᵢ, factorᵢ)`."""
    v, slopes = iterate.v, iterate.slopes
    scale = iterate.scalars[SCALE]
    b, b_total = iterate.scalars[INTERCEPT], iterate.scalars[INTERCEPT_TOTAL]
    for m in range(len(steps)):
        first = m * rule.batch
        size = min(rule.batch, len(rows) - first)
        rate = -steps[m] / size
        next_scale = scale * (1.0 - steps[m] * rule.alpha)
        inverse = 1.0 / next_scale
        for p in range(size):
            ahead = look_ahead(X, rows, first + p, targets, v)
            i = rows[at(first + p)]
            residual = scale * centred_dot(X, i, v, None, ahead) + (b - targets[at(i), 0])
            slopes[p] = derivative(rule.loss, residual)
        scale = next_scale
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
                row_axpy(X, i, slopes[p] * (length * tails[m]), iterate.total)
        b_total += b
    iterate.scalars[SCALE] = scale
    iterate.scalars[INTERCEPT], iterate.scalars[INTERCEPT_TOTAL] = b, b_total
