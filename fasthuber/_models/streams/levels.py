"""Add to a stream's memory the categorical levels that come late or had only one row.

A factor is a categorical column, given as the range of its levels' dummy columns.
"""

from dataclasses import replace

import numpy as np
import scipy.sparse as sp

from ..._data.blocks import join
from ..._data.inputs import Data
from ..._data.layouts.csr import trusted_csr
from ..._data.layouts.dense import dense_design
from ..._kernels.arrays import Array, frozen
from ..._linalg.hessian import DiagonalHessian, FullHessian, StoredHessian
from ..._solvers.objective import Surrogate
from .memory import Memory, form_for


def with_more_columns(memory: Memory, places: Array, d: int) -> Memory:
    """Widen the memory to `d` columns, among which its present ones are at `places`."""
    if np.array_equal(places, np.arange(d)):
        return memory

    def widened(values: Array, length: int = d) -> Array:
        """Move the values to their new places. One beyond the columns' is the intercept's."""
        out = np.zeros(length)
        out[np.append(places, d)[: len(values)]] = values
        return out

    theta, gradient, old_hessian = memory.past
    hessian: StoredHessian = DiagonalHessian(
        old_hessian.total, widened(old_hessian.mean), widened(old_hessian.diagonal)
    )
    if form_for(d).complete and isinstance(old_hessian, FullHessian):
        scatter = np.zeros((d, d))
        scatter[np.ix_(places, places)] = old_hessian.scatter
        hessian = FullHessian(hessian.total, hessian.mean, hessian.diagonal, scatter)
    seen = memory.seen
    if not form_for(d).complete:
        # A stream that has only now become wide hasn't counted the rows that store each column.
        # The means give that count for dummies, and a column that varies gets one more.
        seen = widened(
            seen
            if len(seen)
            else np.abs(old_hessian.mean) * memory.rows + (old_hessian.diagonal > 0)
        )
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
    """Restore the levels that have `weights`, but of which the memory has no trace.

    `fit` sets aside the rows that are alone in a level, and stores no rows. So each such level gets
    a stand-in: a row of means that lies on the fit, or in a wide stream that row's curvature.
    """
    theta, _, hessian = memory.past
    reserve = memory.reserve

    # A level is lost if neither the Hessian nor the rows kept in reserve have seen it.
    is_lost = (weights > 0) & (hessian.diagonal == 0) & (hessian.mean == 0)
    if reserve:
        is_lost &= reserve.X.count(lambda values: values != 0, 0) == 0
    lost = [
        (j, factor)
        for factor in factors
        for j in factor.start + np.flatnonzero(is_lost[factor.start : factor.stop])
    ]
    if not (lost and memory.weight):
        return memory
    levels = np.array([j for j, _ in lost])

    # A wide stream stores only the Hessian's diagonal.
    if not form_for(len(weights)).complete:
        curvatures = np.bincount(levels, weights[levels] / memory.weight, len(weights))
        return replace(
            memory,
            past=memory.past._replace(
                hessian=hessian + DiagonalHessian(0.0, hessian.mean, curvatures)
            ),
        )

    # A stand-in has the mean of every column, except that within its factor it has the lost level.
    rows = np.tile(hessian.mean, (len(lost), 1))
    for row, (j, factor) in zip(rows, lost, strict=True):
        row[factor.start : factor.stop] = 0.0
        row[j] = 1.0
    stand_ins = Data(
        dense_design(rows), frozen(rows @ theta[:-1] + theta[-1]), frozen(weights[levels])
    )
    return replace(memory, reserve=join([reserve, stand_ins]) if reserve else stand_ins)
