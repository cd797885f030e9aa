"""Solve the small systems inside kernels by Cholesky's method. Other code calls LAPACK."""

from ..arrays import Array
from ..reference.small import WEAK_PIVOT
from .jit import at, routine


@routine
def factorise(gram: Array, ridge: float, spare_pivots: Array, out: Array) -> int:
    """Write the lower Cholesky factor of `gram` plus a ridge to `out`, with its diagonal inverted.

    Only the upper triangle of `gram` is read. The last column, the intercept's, gets no `ridge`. A
    pivot is weak if it is at most `WEAK_PIVOT` times its diagonal entry, and `spare_pivots[j]` then
    replaces it. If that is 0 too, the column is constant and is left out. Return the number of weak
    pivots, not counting those of constant columns.
    """
    size, weak = len(spare_pivots), 0
    for j in range(size):
        for i in range(j + 1):
            rest = gram[at(i), at(j)]
            for k in range(i):
                rest -= out[at(i), at(k)] * out[at(j), at(k)]
            if i < j:
                out[at(j), at(i)] = rest * out[at(i), at(i)]
                continue
            rest += ridge * (j < size - 1)  # The test is 0 for the intercept.
            if not rest > WEAK_PIVOT * gram[at(j), at(j)]:
                weak += spare_pivots[j] > 0.0
                rest = spare_pivots[j]
            out[at(j), at(j)] = rest**-0.5 if rest > 0.0 else 0.0
    return weak


@routine
def solve(factor: Array, x: Array) -> float:
    """Replace `x` by `H⁻¹x`, where `factor` is `factorise`'s output for H. Return `xᵀH⁻¹x`."""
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
