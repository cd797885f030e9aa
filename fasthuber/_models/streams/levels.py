"""What categorical columns mean for a stream: levels that come late, and levels with one row."""

from dataclasses import replace

import numpy as np
import scipy.sparse as sp

from ..._data.layouts.csr import trusted_csr
from ..._kernels.arrays import Array
from ..._linalg.hessian import DiagonalHessian, FullHessian, StoredHessian
from ..._solvers.objective import Surrogate
from .memory import Memory, form_for


def with_more_columns(memory: Memory, places: Array, d: int) -> Memory:
    """The same memory among `d` columns, where its own have these `places`."""
    if len(places) == d:
        return memory

    def widened(values: Array, length: int = d) -> Array:
        """Any value after the columns' is the intercept's."""
        out = np.zeros(length)
        out[np.append(places, d)[: len(values)]] = values
        return out

    theta, gradient, old = memory.past
    hessian: StoredHessian = DiagonalHessian(old.total, widened(old.mean), widened(old.diagonal))
    if form_for(d).complete and isinstance(old, FullHessian):
        scatter = np.zeros((d, d))
        scatter[np.ix_(places, places)] = old.scatter
        hessian = FullHessian(hessian.total, hessian.mean, hessian.diagonal, scatter)
    seen = memory.seen
    if not form_for(d).complete:  # A stream that has only now become wide has counted no rows.
        seen = widened(seen if len(seen) else np.abs(old.mean) * memory.rows + (old.diagonal > 0))
    reserve = memory.reserve
    if reserve:
        X = sp.csr_array(reserve.X.array())
        reserve = reserve._replace(
            X=trusted_csr(sp.csr_array((X.data, places[X.indices], X.indptr), (X.shape[0], d)))
        )
    past = Surrogate(widened(theta, d + 1), widened(gradient, d + 1), hessian)
    return replace(
        memory,
        past=past,
        drift_gradient=widened(memory.drift_gradient, d + 1),
        seen=seen,
        reserve=reserve,
    )


def with_lone_levels(memory: Memory, factors: tuple[range, ...], weights: Array) -> Memory:
    """Give a level of which the memory has no trace the curvature of its `weights`.

    `fit` sets aside the rows that are alone in a level. A narrow memory keeps them in its reserve,
    but a wide one has none, and nor has one of format 2. The level's effect would then be lost.
    """
    hessian, reserve = memory.past.hessian, memory.reserve
    is_known = (hessian.diagonal > 0) | (hessian.mean != 0)
    if reserve:
        is_known |= reserve.X.count(lambda values: values != 0, 0) > 0
    added = np.zeros(len(weights))
    for factor in factors if memory.weight else ():
        added[factor.start : factor.stop] = (weights * ~is_known)[
            factor.start : factor.stop
        ] / memory.weight
    if not added.any():
        return memory
    return replace(
        memory,
        past=memory.past._replace(hessian=hessian + DiagonalHessian(0.0, hessian.mean, added)),
    )
