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
from .bordered import BorderedHessian, border_columns
from .memory import Memory, form_for


def with_columns(
    memory: Memory, old: Array, new: Array, d: int, factors: tuple[range, ...]
) -> Memory:
    """Move the memory's columns `old` to the places `new`, among `d` columns.

    The other old columns must be empty, and so are the other new ones.
    """
    if len(memory.seen) == d == len(old) and np.array_equal(old, new):
        return memory

    def moved(values: Array) -> Array:
        """Move rows to their new places. One beyond the columns' is the intercept's."""
        out = np.zeros((d + len(values) - len(memory.seen), *values.shape[1:]))
        out[new], out[d:] = values[old], values[len(memory.seen) :]
        return out

    theta, gradient, before = memory.past
    fields = before.total, moved(before.mean), moved(before.diagonal)
    hessian: StoredHessian = DiagonalHessian(*fields)
    if form_for(d).complete:
        hessian = FullHessian(*fields, moved(moved(FullHessian.like(before).scatter).T))
    elif len(columns := border_columns(d, factors)):
        table = BorderedHessian.around(before, old[np.isin(new, columns)])
        move = sp.csr_array((np.ones(len(old)), (new, old)), (d, len(memory.seen)))
        pairs = sp.csr_array(move @ table.pairs @ move.T)
        hessian = BorderedHessian(*fields, columns, moved(table.border), pairs, moved(table.loose))
    reserve = memory.reserve
    if reserve:
        X = sp.csr_array(reserve.X.array())[:, old]
        X = sp.csr_array((X.data, new[X.indices], X.indptr), (X.shape[0], d))
        reserve = reserve._replace(X=trusted_csr(X))
    return replace(
        memory,
        past=Surrogate(moved(theta), moved(gradient), hessian),
        drift_gradient=moved(memory.drift_gradient),
        seen=moved(memory.seen),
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
