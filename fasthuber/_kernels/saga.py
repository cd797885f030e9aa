"""Proximal SAGA (Defazio, Bach and Lacoste-Julien, 2014), with a step for each column.

    w ← prox(w − η · (factorᵢ · (ψᵢ − memoryᵢ) · xᵢ + mean)),    mean = Σ sᵢ · memoryᵢ · xᵢ

A step touches only the columns that its row stores. To make up for that, the mean gradient and the
penalty are multiplied by `rarity`, one over the chance that a draw stores the column (Pedregosa,
Leblond and Lacoste-Julien, 2017). That leaves the step unbiased and the optimum a fixed point.
With the memory off, the same loop is SGD.
"""

from typing import NamedTuple

from .jit import Array, kernel
from .rows import Rows, about, at, centred_dot, clip, entry, look_ahead, span

TARGET, WEIGHT, FACTOR, MEMORY = range(4)  # a row's line of `table`


class Rule(NamedTuple):
    step: float
    delta: float
    l2: float
    l1: float
    lowest: float  # 0, or -inf without a constraint
    batch: int
    remember: float  # 1 or 0


class Iterate(NamedTuple):
    """The last places of `w`, `mean` and `reach` belong to the intercept."""

    w: Array
    mean: Array
    reach: Array
    rarity: Array
    psi: Array  # scratch, one for each row of a batch


@kernel
def take_steps(
    X: Rows, centre: Array | None, table: Array, rows: Array, rule: Rule, now: Iterate
) -> None:
    w, mean, reach, rarity, psi = now
    step = rule.step / rule.batch
    for first in range(0, len(rows), rule.batch):
        size = min(rule.batch, len(rows) - first)
        for p in range(size):
            ahead = look_ahead(X, rows, first + p, table, w)
            i = rows[at(first + p)]
            r = centred_dot(X, i, w, centre, ahead) + (w[-1] - table[at(i), TARGET])
            psi[p] = clip(r, rule.delta)
        for p in range(size):
            i = rows[at(first + p)]
            change = psi[p] - table[at(i), MEMORY]
            table[at(i), MEMORY] = psi[p] * rule.remember
            force = change * table[at(i), FACTOR]
            kept = change * table[at(i), WEIGHT] * rule.remember
            start, count = span(X, i)
            for k in range(count):
                j, x = entry(X, start, k)
                x = about(x, centre, j)
                own = step * reach[j]
                shared = own * rarity[j]
                moved = w[j] - own * force * x - shared * mean[j]
                moved = max(moved - clip(moved, shared * rule.l1), rule.lowest)
                w[j] = moved / (1.0 + shared * rule.l2)
                mean[j] += kept * x
            w[-1] -= step * reach[-1] * (force + mean[-1])
            mean[-1] += kept
