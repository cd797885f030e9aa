"""Cholesky's method for the small systems that kernels solve. LAPACK serves everyone else."""

from ..arrays import Array
from ..reference.small import WEAK_PIVOT
from .jit import at, routine


@routine
def factorise(gram: Array, ridge: float, spare: Array, out: Array) -> int:
    """The lower factor of the upper triangle `gram`, with reciprocals on its diagonal.

    The last column, the intercept's, gets no `ridge`. Column `j` gets the pivot `spare[j]` in
    place of a weak one; if that is 0 too, the column is constant, and is left out. Returns the
    number of weak pivots of columns that aren't.
    """
    size, weak = len(spare), 0
    for j in range(size):
        for i in range(j + 1):
            rest = gram[at(i), at(j)]
            for k in range(i):
                rest -= out[at(i), at(k)] * out[at(j), at(k)]
            if i < j:
                out[at(j), at(i)] = rest * out[at(i), at(i)]
                continue
            rest += ridge * (j < size - 1)
            if not rest > WEAK_PIVOT * gram[at(j), at(j)]:
                weak, rest = weak + (spare[j] > 0.0), spare[j]
            out[at(j), at(j)] = rest**-0.5 if rest > 0.0 else 0.0
    return weak


@routine
def solve(factor: Array, x: Array) -> float:
    """Replace `x` by `H⁻¹x`. Returns `xᵀH⁻¹x`."""
    size, total = len(x), 0.0
    for j in range(size):
        rest = x[j]
        for k in range(j):
            rest -= factor[at(j), at(k)] * x[at(k)]
        x[j] = rest * factor[at(j), at(j)]
        total += x[j] * x[j]
    for j in range(size - 1, -1, -1):
        found = x[at(j)] = x[at(j)] * factor[at(j), at(j)]
        for k in range(j):
            x[at(k)] -= factor[at(j), at(k)] * found
    return total
