"""Take steps of proximal SAGA (Defazio, Bach and Lacoste-Julien, 2014).

    w ← prox(w − η · (factorᵢ · (ψᵢ − memoryᵢ) · xᵢ + mean)),    mean = Σ sᵢ · memoryᵢ · xᵢ

Row `i` is the one drawn. `ψᵢ` is the loss's derivative at its residual, `memoryᵢ` the ψ of its last
draw, `sᵢ` its weight, and `factorᵢ` that weight over its chance of being drawn. The step size η is
multiplied by `scales[j]` for column `j`.

A step touches only the columns that its row stores. To make up for that, the mean gradient and the
penalty are multiplied by `rarity`, one over the chance that a draw stores the column (Pedregosa,
Leblond and Lacoste-Julien, 2017). That leaves the step unbiased and the optimum a fixed point.
With the memory off, the same loop is SGD.
"""

from typing import NamedTuple

from ..arrays import Array
from ..loss import Loss
from ..operands import Prox, Rows
from .jit import kernel, uint
from .rows import centred, centred_dot, derivative, entry, look_ahead, prox, span

TARGET, WEIGHT, FACTOR, MEMORY = range(4)  # These are the columns of `table`.


class Rule(NamedTuple):
    step: float
    loss: Loss
    penalty: Prox
    batch: int
    remember: float  # 1 for SAGA, or 0 for SGD, which keeps the memory and the mean at 0


class Iterate(NamedTuple):
    """The last places of `w`, `mean` and `scales` belong to the intercept."""

    w: Array
    mean: Array
    scales: Array
    rarity: Array
    psi: Array  # scratch, one for each row of a batch


@kernel
def take_steps(
    X: Rows, centre: Array | None, table: Array, rows: Array, rule: Rule, iterate: Iterate
) -> None:
    """Step through `rows`. All residuals of a batch are computed before any of its updates."""
    w, mean, scales, rarity, psi = iterate
    step = rule.step / rule.batch
    for first in range(0, len(rows), rule.batch):
        size = min(rule.batch, len(rows) - first)
        # Compute ψ for each row of the batch.
        for p in range(size):
            ahead = look_ahead(X, rows, first + p, table, w)
            i = rows[uint(first + p)]
            r = centred_dot(X, i, w, centre, ahead) + (w[-1] - table[uint(i), TARGET])
            psi[p] = derivative(rule.loss, r)
        # Then apply the update rule for each row: to the columns it stores, and to the intercept.
        for p in range(size):
            i = rows[uint(first + p)]
            change = psi[p] - table[uint(i), MEMORY]
            table[uint(i), MEMORY] = psi[p] * rule.remember
            sampled_change = change * table[uint(i), FACTOR]
            mean_change = change * table[uint(i), WEIGHT] * rule.remember
            start, count = span(X, i)
            for k in range(count):
                j, x = entry(X, start, k)
                x = centred(x, centre, j)
                column_step = step * scales[j]
                rare_step = column_step * rarity[j]
                moved = w[j] - column_step * sampled_change * x - rare_step * mean[j]
                w[j] = prox(rule.penalty, moved, rare_step)
                mean[j] += mean_change * x
            w[-1] -= step * scales[-1] * (sampled_change + mean[-1])
            mean[-1] += mean_change
