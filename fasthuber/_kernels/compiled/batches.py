"""Take SGD steps on batches that are large enough to share among threads."""

from typing import NamedTuple

from ..arrays import Array
from ..operands import Rows
from .intrinsics import add_shared, prefetch, read_shared, swap_shared
from .jit import at, helper, kernel
from .rows import centred_dot, derivative, look_ahead, row_axpy
from .sgd import Rule

# Taking turns
# ------------
# Share tasks among threads inside a kernel, by atomic counters, so that none has to be woken.
#
# A task is called a turn. Work comes in rounds of two phases, each phase has a fixed number of
# turns, and all turns are numbered in order. Any thread may take the next turn once all turns of
# earlier phases are done. A waiting thread holds no turn, so it may leave or come late, and one
# thread alone can do everything.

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


# The steps
# ---------
# Take SGD steps on large batches, with any number of threads working together.
#
# Each step has two phases. Both are split into tasks, called turns, that any thread may claim.
# First, each slice of the batch, called a share, sums its gradient into its own vector. Then each
# range of coefficients is updated from those vectors, in a fixed order. The result is therefore
# the same whichever thread runs each task.
#
# `targets` holds a row's y in its first column, and the row's weight in its second.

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
