"""Many small fits on the compiled kernel, across threads."""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np

from .._data.design import Design
from .._data.pool import Pool
from .._kernels import many as kernels
from .._kernels.jit import Array
from .._kernels.many import Groups, Results
from .._kernels.panels import SPARE
from .._kernels.small import Rule
from .._kernels.tiles import Tile, padded
from .methods.small import MOST_COLUMNS, step_work, work_for

_CALL_WORK = 1 << 20  # of one step of all fits in a kernel call: a few milliseconds in all
_MOST_WORK = 1 << 23  # a larger fit is better off with the general solver


def fit_groups(
    X: Design, groups: Groups, chosen: Array, rule: Rule, intercept: bool, out: Results, pool: Pool
) -> Iterator[int]:
    """Fill in `out` for the `chosen` fits that the kernel can prove. Yields counts as it goes."""
    counts = groups.stops - groups.starts
    chosen = chosen[step_work(counts[chosen], X.d) <= _MOST_WORK * (X.d <= MOST_COLUMNS)]
    calls = np.cumsum(step_work(counts[chosen], X.d)) // _CALL_WORK
    edges = np.flatnonzero(np.diff(calls, prepend=-1, append=-1))

    def run(own: Array) -> int:
        size, width = X.d + 1, padded(int(counts[own].max()))
        values, work = np.zeros((size + SPARE, width)), work_for(width, size)
        values[X.d] = intercept
        few = groups._replace(
            starts=groups.starts[own], stops=groups.stops[own], targets=groups.targets[own]
        )
        found = Results(*(array[own] for array in out))
        tile = Tile(np.zeros(X.d), values, work.vectors, np.empty((0, 0)))
        kernels.fit_groups(X.rows, few, rule, tile, np.zeros((size + 2, width)), work, found)
        for whole, part in zip(out, found, strict=True):
            whole[own] = part
        return int(np.isfinite(found.medians).sum())

    return pool.map(run, [chosen[a:b] for a, b in pairwise(edges)])
