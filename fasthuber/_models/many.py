"""Run many small fits in a compiled kernel, in batches that are shared among threads."""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np

from .._data.design import ROW_COST, Design
from .._data.layouts.dense import GRAM_COLUMNS_PER_PRODUCT
from .._data.pool import Pool
from .._kernels.arrays import Array
from .._kernels.backend import compiled_kernels
from .._kernels.operands import Groups, Results, SmallOptions

# Fits are batched so that one iteration of a batch reads about this many values. A kernel call then
# takes a few milliseconds.
_CALL_WORK = 1 << 20
# A fit that reads more than this many values in a step is better off with the general solver.
_MOST_WORK = 1 << 23
# With more columns than this, LAPACK beats the kernel's own factorisation.
_MOST_COLUMNS = 64


def step_work(n: Array, d: int) -> Array:
    """Estimate a step's work, in values read, for the columns, residuals and Gram matrix."""
    return n * (d + ROW_COST + (d + 1) ** 2 // GRAM_COLUMNS_PER_PRODUCT)


def fit_groups(
    X: Design,
    groups: Groups,
    chosen: Array,
    rule: SmallOptions,
    intercept: bool,
    is_survey: bool,
    out: Results,
    pool: Pool,
) -> Iterator[int]:
    """Fit the `chosen` groups that are small enough, and write the results to `out`.

    Yield the number of fits that converged in each batch. The other fits keep a median of NaN.
    """
    if X.d > _MOST_COLUMNS:
        return iter([])
    counts = groups.stops - groups.starts
    chosen = chosen[step_work(counts[chosen], X.d) <= _MOST_WORK]
    # A new batch starts wherever the running total of the work passes a multiple of `_CALL_WORK`.
    calls = np.cumsum(step_work(counts[chosen], X.d)) // _CALL_WORK
    # No batch has the number -1, so padding with it makes edges of both ends.
    edges = np.flatnonzero(np.diff(calls, prepend=-1, append=-1))

    def run(batch: Array) -> int:
        batch_groups = groups._replace(
            starts=groups.starts[batch], stops=groups.stops[batch], targets=groups.targets[batch]
        )
        found = Results(*(array[batch] for array in out))
        compiled_kernels().many.fit_groups(X, batch_groups, rule, intercept, is_survey, found)
        for whole, part in zip(out, found, strict=True):
            whole[batch] = part
        return int(np.isfinite(found.medians).sum())

    return pool.map(run, [chosen[a:b] for a, b in pairwise(edges)])
