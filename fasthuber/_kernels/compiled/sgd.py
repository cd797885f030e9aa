"""Take steps of mini-batch SGD on the Huber loss (Robbins and Monro, 1951).

    w ← (1 − η·alpha) w − η/|B| Σ factorᵢ ψ(rᵢ) xᵢ

η is the step size, `alpha` the ridge penalty, and the sum runs over the batch B. ψ is the loss's
derivative, `rᵢ` a row's residual, and `factorᵢ` weights its gradient.

A step costs O(stored values of its rows). The penalty acts through `w = scale · v`, so that it
changes one number. For the mean of the iterates, a change made at step `m` is added to `total`
at once for all the iterates of the block of steps that it will be part of: `tails[m]` times. Unlike
a running sum of scales, this subtracts nothing and stays accurate under a strong penalty.
"""

from collections.abc import Callable
from typing import NamedTuple

import numba
import numpy as np
from numba.extending import is_jitted

from ..arrays import Array
from ..loss import Loss
from ..operands import Rows
from .intrinsics import add_shared, prefetch, read_shared, swap_shared
from .jit import helper, kernel, uint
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
            i = rows[uint(first + p)]
            residual = scale * centred_dot(X, i, v, None, ahead) + (b - targets[uint(i), 0])
            slopes[p] = derivative(rule.loss, residual)
        scale = next_scale
        if not _LEAST_SCALE < abs(scale) < _MOST_SCALE:
            for j in range(len(v)):
                v[j] *= scale
            scale = inverse = 1.0
        for p in range(size):
            i = rows[uint(first + p)]
            length = targets[uint(i), 1] * rate  # None of this waits for the residual.
            row_axpy(X, i, slopes[p] * (length * inverse), v)
            b += slopes[p] * (length * rule.intercept)
            if rule.average:
                row_axpy(X, i, slopes[p] * (length * tails[m]), iterate.total)
        b_total += b
    iterate.scalars[SCALE] = scale
    iterate.scalars[INTERCEPT], iterate.scalars[INTERCEPT_TOTAL] = b, b_total


# Large batches, shared among threads
# -----------------------------------
# A step has two phases. First each slice of the batch, called a share, sums its gradient into a
# vector of its own. Then each range of coefficients is updated from those vectors, in a fixed
# order. So the result is the same whichever thread does what.
#
# A share or a range is one turn, and all turns are numbered in order. Any thread may claim the next
# turn once all turns of earlier phases are done. It does so by atomic counters, so that no thread
# has to be woken. A waiting thread holds no turn, so one thread alone can do everything.

# `counts[NEXT]` is the next turn to claim, and `counts[DONE]` the number that are finished. The
# array has `COUNTERS` places, so that each of the two has a cache line to itself.
NEXT, DONE, COUNTERS = 8, 24, 32
OVER = -1  # `claim` returns this when no turn is left.
# This many tries take about 0.1 ms. Longer waits would hurt where threads outnumber cores.
_MOST_TRIES = 1 << 15


@helper
def claim(counts: Array, first: int, second: int, stop: int) -> int:
    """Claim the next turn below `stop` and return its number, or `OVER` if none is left.

    The two phases have `first` and `second` turns. After a long wait the result is `OVER − k`,
    which asks the caller to come back when `k` turns are done.
    """
    needed = 0
    for _ in range(_MOST_TRIES):
        turn = read_shared(counts, NEXT)
        if turn >= stop:
            return OVER
        place = turn % (first + second)
        # All turns of earlier rounds must be done, and in the second phase those of the first too.
        needed = turn - place + first * (place >= first)
        if read_shared(counts, DONE) >= needed and swap_shared(counts, NEXT, turn, turn + 1):
            return turn
    return OVER - max(needed, 1)


@helper
def finish(counts: Array) -> None:
    """End a turn. All that it wrote is seen by whoever claims one of a later phase."""
    add_shared(counts, DONE, 1)


_LINE_VALUES = 8  # A cache line holds this many numbers.
# With this padding a gradient can be cleared by whole cache lines, and shares none with another.
PADDING = 2 * _LINE_VALUES


class Shared(NamedTuple):
    theta: Array  # the coefficients, and then the intercept
    total: Array  # the running sum of the iterates, which is used only for averaging
    sums: Array  # a gradient for each of an even number of shares, with `PADDING` to spare
    ranges: int  # the number of ranges that the coefficients are split into


@helper
def _sum_share(X: Rows, targets: Array, rows: Array, rule: Rule, theta: Array, out: Array) -> None:
    """Write the summed gradient of `rows` to `out`, with the intercept's after the others."""
    d = len(theta) - 1
    for j in range(0, d, _LINE_VALUES):
        prefetch(theta, j)  # Other cores wrote `theta`, and reading it in order is far faster.
        for k in range(_LINE_VALUES):
            out[uint(j + k)] = 0.0
    b, total = theta[d], 0.0
    for p in range(len(rows)):
        ahead = look_ahead(X, rows, p, targets, theta)
        i = rows[p]
        residual = centred_dot(X, i, theta, None, ahead) + (b - targets[uint(i), 0])
        slope = derivative(rule.loss, residual) * targets[uint(i), 1]
        row_axpy(X, i, slope, out)
        total += slope
    out[d] = total * rule.intercept


@helper
def _move(shared: Shared, start: int, stop: int, rate: float, shrink: float, average: bool) -> None:
    """Set `theta[start:stop]` to `shrink · theta + rate · gradient`; don't shrink the intercept.

    The gradients are not cleared here, since that would invalidate other cores' cache lines.
    """
    theta, d = shared.theta, len(shared.theta) - 1
    for share in range(0, len(shared.sums), 2):
        one, other = shared.sums[share], shared.sums[share + 1]
        for j in range(start, stop):
            kept = theta[uint(j)] * (shrink if j < d else 1.0)
            theta[uint(j)] = kept + rate * (one[uint(j)] + other[uint(j)])
        shrink = 1.0  # Only the first pair of shares applies the penalty.
    if average:
        for j in range(start, stop):
            shared.total[uint(j)] += theta[uint(j)]


@kernel
def take_turns(
    X: Rows,
    targets: Array,
    rows: Array,
    steps: Array,
    rule: Rule,
    shared: Shared,
    counts: Array,
    stop: int,
) -> int:
    """Take turns on the batches of `rows` until `claim` returns a negative code; return that."""
    shares, width = len(shared.sums), len(shared.theta)
    while True:
        turn = claim(counts, shares, shared.ranges, stop)
        if turn < 0:
            return turn
        step, task = divmod(turn, shares + shared.ranges)
        first = step * rule.batch
        size = min(rule.batch, len(rows) - first)
        if task < shares:
            share = rows[first + size * task // shares : first + size * (task + 1) // shares]
            _sum_share(X, targets, share, rule, shared.theta, shared.sums[task])
        else:
            part = task - shares
            rate = steps[step]
            low = width * part // shared.ranges
            high = width * (part + 1) // shared.ranges
            _move(shared, low, high, -rate / size, 1.0 - rate * rule.alpha, rule.average)
        finish(counts)


# Any finite sum
# --------------
# This loop is compiled for the caller's function, so it is never cached on disk.

Gradient = Callable[[Array, int], Array]


def _steps(
    gradient: Gradient, factors: Array, rows: Array, steps: Array, batch: int, w: Array
) -> int:
    """Update `w` once for each batch of `rows`, weighting term `i`'s gradient by `factors[i]`.

    Return the first term whose gradient has a wrong length, or -1 if there is none.
    """
    total = np.empty_like(w)
    for m in range(len(steps)):
        chosen = rows[m * batch : (m + 1) * batch]
        total[:] = 0.0
        for i in chosen:
            part = gradient(w, i)
            if len(part) != len(w):
                return i
            for j in range(len(w)):
                total[j] += factors[i] * part[j]
        for j in range(len(w)):
            w[j] -= steps[m] / len(chosen) * total[j]
    return -1


_compiled_steps = numba.njit(nogil=True)(_steps)


def loop_for(gradient: Gradient) -> Callable[..., int]:
    """Return the compiled `_steps` if `gradient` is compiled by Numba, or else the plain one."""
    return _compiled_steps if is_jitted(gradient) else _steps
