"""Run coordinate descent on a quadratic plus a penalty (Friedman and others, 2010).

The quadratic is `gradient · m + (‖V m‖² − (means · m)²) / 2` for a move `m` of the coefficients.
V is the weighted design, with sparse columns; the term in `means` centres them without filling them
in. A step gives one coefficient its best value for the others as they stand. The array `fitted`
always equals `V m`, followed by `means · m` in one extra place.
"""

from typing import NamedTuple

from ..arrays import Array
from ..operands import Prox
from .jit import kernel, signed, uint
from .rows import prox


class WeightedColumns(NamedTuple):
    """V in CSC form with unsigned indices, and what the steps need of each column."""

    data: Array
    indices: Array
    indptr: Array
    means: Array  # the columns' means, times the root of the total weight
    gradient: Array
    inverse_curvatures: Array  # 0 for a column that may not move


@kernel
def run_epoch(V: WeightedColumns, penalty: Prox, w: Array, fitted: Array) -> float:
    """Update each coefficient of `w` once, and `fitted` with it.

    Return the sum of each change's square times its curvature, which is about twice the decrease.
    """
    data, indices = V.data, V.indices
    mean_move = fitted[-1]  # means · m
    total = 0.0
    for j in range(len(w)):
        start, stop = signed(V.indptr[j]), signed(V.indptr[j + 1])
        even = odd = 0.0  # Two sums hide the latency of an addition.
        for k in range(start, stop - 1, 2):
            even += data[uint(k)] * fitted[indices[uint(k)]]
            odd += data[uint(k + 1)] * fitted[indices[uint(k + 1)]]
        if (stop - start) & 1:
            even += data[uint(stop - 1)] * fitted[indices[uint(stop - 1)]]
        slope = V.gradient[j] + (even + odd) - V.means[j] * mean_move
        step = V.inverse_curvatures[j]
        new = prox(penalty, w[j] - step * slope, step)
        change = new - w[j]
        if change != 0.0:
            for k in range(start, stop):
                fitted[indices[uint(k)]] += change * data[uint(k)]
            w[j] = new
            mean_move += change * V.means[j]
            total += change * change / step
    fitted[-1] = mean_move
    return total
