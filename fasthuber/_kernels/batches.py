"""SGD on large batches, which any number of threads run together.

A step is one round of `turns`. First each share of the batch's rows sums its gradient into a vector
of its own. Then each range of columns adds those up in order, and moves. So no bit depends on which
thread took which turn.
"""

from typing import NamedTuple

from .jit import Array, helper, kernel
from .rows import Rows, at, centred_dot, clip, look_ahead, row_axpy
from .sgd import Rule
from .turns import claim, finish


class Shared(NamedTuple):
    theta: Array  # the coefficients, and then the intercept
    total: Array  # of the iterates so far, if they are averaged
    sums: Array  # a line for each share, at least as long as `theta`
    ranges: int  # of columns


@helper
def _sum_share(X: Rows, targets: Array, rows: Array, rule: Rule, theta: Array, out: Array) -> None:
    d = len(theta) - 1
    for j in range(d):
        out[j] = 0.0
    b, total = theta[d], 0.0
    for p in range(len(rows)):
        ahead = look_ahead(X, rows, p, targets, theta)
        i = rows[p]
        residual = centred_dot(X, i, theta, None, ahead) + (b - targets[at(i), 0])
        force = clip(residual, rule.delta) * targets[at(i), 1]
        row_axpy(X, i, force, out)
        total += force
    out[d] = total * rule.intercept


@helper
def _move(now: Shared, start: int, stop: int, rate: float, shrink: float, average: bool) -> None:
    theta, gradient, d = now.theta, now.sums[0], len(now.theta) - 1
    for share in range(1, len(now.sums)):
        more = now.sums[share]
        for j in range(start, stop):
            gradient[at(j)] += more[at(j)]
    for j in range(start, stop):
        theta[at(j)] = theta[at(j)] * (shrink if j < d else 1.0) + rate * gradient[at(j)]
    if average:
        for j in range(start, stop):
            now.total[at(j)] += theta[at(j)]


@kernel
def take_turns(
    X: Rows,
    targets: Array,
    rows: Array,
    steps: Array,
    rule: Rule,
    now: Shared,
    counts: Array,
    stop: int,
) -> int:
    """Help with a step for each batch of `rows`, until `claim` gives no turn. Returns its reply."""
    shares, width = len(now.sums), len(now.theta)
    while True:
        turn = claim(counts, shares, now.ranges, stop)
        if turn < 0:
            return turn
        m, k = divmod(turn, shares + now.ranges)
        first = m * rule.batch
        size = min(rule.batch, len(rows) - first)
        if k < shares:
            share = rows[first + size * k // shares : first + size * (k + 1) // shares]
            _sum_share(X, targets, share, rule, now.theta, now.sums[k])
        else:
            low, high = width * (k - shares) // now.ranges, width * (k - shares + 1) // now.ranges
            _move(now, low, high, -steps[m] / size, 1.0 - steps[m] * rule.alpha, rule.average)
        finish(counts)
