"""Proximal SAGA (Defazio, Bach and Lacoste-Julien, 2014), with a step for each column.

    w ← prox(w − η · (factorᵢ · (ψᵢ − memoryᵢ) · xᵢ + mean)),    mean = Σ sᵢ · memoryᵢ · xᵢ

A step touches only the columns that its row stores. To make up for that, the mean gradient and the
penalty are multiplied by `rarity`, one over the chance that a draw stores the column (Pedregosa,
Leblond and Lacoste-Julien, 2017). That leaves the step unbiased and the optimum a fixed point.
With the memory off, the same loop is SGD.
"""

from typing import NamedTuple

from ..arrays import Array
from ..layouts import Rows
from ..loss import Loss
from ..operands import Prox
from .jit import at, kernel
from .loss import derivative
from .prox import prox
from .rows import about, centred_dot, entry, look_ahead, span

TARGET, WEIGHT, FACTOR, MEMORY = range(4)  # These are the places in a row's line of `table`.


class Rule(NamedTuple):
    step: float
    loss: Loss
    penalty: Prox
    batch: int
    remember: float  # 1 or 0


class Iterate(NamedTuple):
    """The last places of `w`, `mean` and `scales` belong to the intercept."""

    w: Array
    mean: Array
    scales: Array
    rarity: Array
    psi: Array  # scratch, one for each row of a batch


@kernel
def take_steps(
    X: Rows, centre: Array | None, table: Array, rows: Array, rule: Rule, now: Iterate
) -> None:
    w, mean, scales, rarity, psi = now
    step = rule.step / rule.batch
    for first in range(0, len(rows), rule.batch):
        size = min(rule.batch, len(rows) - first)
        for p in range(size):
            ahead = look_ahead(X, rows, first + p, table, w)
            i = rows[at(first + p)]
            r = centred_dot(X, i, w, centre, ahead) + (w[-1] - table[at(i), TARGET])
            psi[p] = derivative(rule.loss, r)
        for p in range(size):
            i = rows[at(first + p)]
            change = psi[p] - table[at(i), MEMORY]
            table[at(i), MEMORY] = psi[p] * rule.remember
            drawn = change * table[at(i), FACTOR]
            kept = change * table[at(i), WEIGHT] * rule.remember
            start, count = span(X, i)
            for k in range(count):
                j, x = entry(X, start, k)
                x = about(x, centre, j)
                own = step * scales[j]
                shared = own * rarity[j]
                moved = w[j] - own * drawn * x - shared * mean[j]
                w[j] = prox(rule.penalty, moved, shared)
                mean[j] += kept * x
            w[-1] -= step * scales[-1] * (drawn + mean[-1])
            mean[-1] += kept
