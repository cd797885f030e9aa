"""Take the steps of the primal-dual method that `_stochastic/sdca.py` describes.

Row `i` has the values `xᵢ`, the weight `sᵢ`, the residual `rᵢ`, and a dual value `νᵢ` between the
bounds of the loss's slope. A step changes one dual value, and the coefficients follow:

    νᵢ ← clip(νᵢ + rateᵢ · (rᵢ − curvature · νᵢ)),    w ← w − scales · sᵢ · Δνᵢ · xᵢ

`curvature` is that of the loss's conjugate: 1 for Huber's loss, and 0 for a quantile's.
"""

from typing import NamedTuple

from ..arrays import Array
from ..operands import Rows
from .jit import kernel, uint
from .rows import centred, centred_dot, entry, look_ahead, span

TARGET, WEIGHT, RATE, DUAL = range(4)  # These are the columns of `table`.
FREE_WEIGHT, ERRORS, SQUARES = range(3)  # These are the places in `sums`.


class Rule(NamedTuple):
    low: float
    high: float
    curvature: float
    margin: float  # A row may rest if it presses on its bound by more than this.


@kernel
def take_steps(
    X: Rows,
    centre: Array | None,
    table: Array,
    rows: Array,
    rule: Rule,
    w: Array,
    scales: Array,
    awake: Array,
    sums: Array,
) -> None:
    """Take a step for each of `rows`. The intercept is last in `w` and in `scales`.

    A row's error is `rᵢ − curvature · νᵢ`, which is 0 at the optimum unless `νᵢ` is at a bound.
    `sums` gains the weight of the rows between the bounds, and their weighted errors and squared
    errors. `awake` notes which rows may not rest.
    """
    low, high, curvature, margin = rule
    b, b_scale = w[-1], scales[-1]
    free = errors = squares = 0.0
    for p in range(len(rows)):
        ahead = look_ahead(X, rows, p, table, w)
        i = rows[p]
        old, weight = table[uint(i), DUAL], table[uint(i), WEIGHT]
        error = centred_dot(X, i, w, centre, ahead) + (b - table[uint(i), TARGET] - curvature * old)
        unclipped = old + error * table[uint(i), RATE]
        new = low if unclipped < low else unclipped
        new = high if new > high else new
        if new == old:
            awake[uint(i)] = abs(error) <= margin
            continue
        awake[uint(i)] = True
        table[uint(i), DUAL] = new
        change = (old - new) * weight
        start, count = span(X, i)
        for k in range(count):
            j, x = entry(X, start, k)
            w[j] += change * centred(x, centre, j) * scales[j]
        b += change * b_scale
        free_weight = weight if new == unclipped else 0.0
        free += free_weight
        errors += free_weight * abs(error)
        squares += free_weight * error * error
    w[-1] = b
    sums[FREE_WEIGHT] += free
    sums[ERRORS] += errors
    sums[SQUARES] += squares


@kernel
def move_anchors(
    columns: Array, share: float, proximal: Array, pull: Array, w: Array, scales: Array
) -> None:
    """Move the anchors of some `columns` this `share` of the way to `w`."""
    for k in range(len(columns)):
        j = columns[k]
        change = share * (proximal[j] * w[j] - pull[j])
        pull[j] += change
        w[j] += change * scales[j]
