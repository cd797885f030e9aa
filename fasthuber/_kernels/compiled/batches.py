"""SGD on large batches, which any number of threads run together.

A step is one round of `turns`. First each share of the batch's rows sums its gradient into a vector
of its own. Then each range of columns moves by those, in order. So no bit depends on which
thread took which turn.
"""

from typing import NamedTuple

from ..arrays import Array
from ..layouts import Rows
from .intrinsics import prefetch
from .jit import at, helper, kernel
from .loss import derivative
from .rows import centred_dot, look_ahead, row_axpy
from .sgd import Rule
from .turns import claim, finish

_LINE_VALUES = 8  # A cache line holds this many numbers.
# With this padding a gradient can be cleared by whole cache lines, and shares none with another.
PADDING = 2 * _LINE_VALUES


class Shared(NamedTuple):
    theta: Array  # the coefficients, and then the intercept
    total: Array  # of the iterates so far, if they are averaged
    sums: Array  # a gradient for each of an even number of shares, with `PADDING` to spare
    ranges: int  # of columns


@helper
def _sum_share(X: Rows, targets: Array, rows: Array, rule: Rule, theta: Array, out: Array) -> None:
    d = len(theta) - 1
    for j in range(0, d, _LINE_VALUES):
        prefetch(theta, j)  # Other cores wrote it, and it comes far faster in order than at random.
        for k in range(_LINE_VALUES):
            out[at(j + k)] = 0.0
    b, total = theta[d], 0.0
    for p in range(len(rows)):
        ahead = look_ahead(X, rows, p, targets, theta)
        i = rows[p]
        residual = centred_dot(X, i, theta, None, ahead) + (b - targets[at(i), 0])
        slope = derivative(rule.loss, residual) * targets[at(i), 1]
        row_axpy(X, i, slope, out)
        total += slope
    out[d] = total * rule.intercept


@helper
def _move(now: Shared, start: int, stop: int, rate: float, shrink: float, average: bool) -> None:
    """It only reads the sums: a write would take their lines from the cores that fill them."""
    theta, d = now.theta, len(now.theta) - 1
    for share in range(0, len(now.sums), 2):
        one, other = now.sums[share], now.sums[share + 1]
        for j in range(start, stop):
            kept = theta[at(j)] * (shrink if j < d else 1.0)
            theta[at(j)] = kept + rate * (one[at(j)] + other[at(j)])
        shrink = 1.0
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
