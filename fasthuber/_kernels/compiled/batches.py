"""Take SGD steps on large batches, with any number of threads working together.

Each step has two phases. Both are split into tasks, called turns, that any thread may claim (see
`turns.py`). First, each slice of the batch, called a share, sums its gradient into its own vector.
Then each range of coefficients is updated from those vectors, in a fixed order. The result is
therefore the same whichever thread runs each task.

`targets` holds a row's y in its first column, and the row's weight in its second.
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
def _move(shared: Shared, start: int, stop: int, rate: float, shrink: float, average: bool) -> None:
    """Set `theta[start:stop]` to `shrink · theta + rate · gradient`; don't shrink the intercept.

    The gradients are not cleared here, since that would invalidate other cores' cache lines.
    """
    theta, d = shared.theta, len(shared.theta) - 1
    for share in range(0, len(shared.sums), 2):
        one, other = shared.sums[share], shared.sums[share + 1]
        for j in range(start, stop):
            kept = theta[at(j)] * (shrink if j < d else 1.0)
            theta[at(j)] = kept + rate * (one[at(j)] + other[at(j)])
        shrink = 1.0  # Only the first pair of shares applies the penalty.
    if average:
        for j in range(start, stop):
            shared.total[at(j)] += theta[at(j)]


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
    """Run tasks for the batches of `rows` until `claim` returns a negative code; return that.

    Each step has two kinds of task. First, several tasks each sum the gradient over a share of the
    batch's rows. Then several tasks each update a range of the coefficients.
    """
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
