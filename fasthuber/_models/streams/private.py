"""Take out of a stream's memory all that would give a row away, before it is stored.

The rows of the reserve settle into the summary. And a column that few rows share loses its products
with the other columns, since those are the sums of just these rows. The other columns keep the
curvature that it doesn't explain (the Schur complement), so those rows gain no weight.
"""

from dataclasses import replace

import numpy as np
from scipy.linalg import solve_triangular

from ..._data.blocks import LocalBlocks
from ..._data.pool import Pool
from ..._kernels.arrays import Array
from ..._linalg.hessian import FullHessian
from ..._linalg.penalty import Penalty
from ..._solvers.problem import Problem
from ..._solvers.scale.rule import FixedThreshold
from ..._solvers.task import Options, Task
from .bordered import BorderedHessian
from .memory import FEW_ROWS, Memory
from .stream import Stream

_KEPT = 0.01  # This share of what hidden columns explain is kept, so that no curvature falls to 0.


def without_rows(memory: Memory, delta: float, ridge: float, factors: tuple[range, ...]) -> Memory:
    """Return a memory that holds no row. `delta` is the stream's threshold."""
    if reserve := memory.reserve:
        rule, theta = FixedThreshold(delta), memory.past.theta
        reserve = reserve._replace(
            X=replace(reserve.X, factors=factors if reserve.X.is_sparse else ())
        )
        task = Task(Problem(LocalBlocks(reserve, Pool()), True), rule, Penalty(), Options())
        stream = Stream(replace(memory, reserve=None), rule.fixed, False, task).joined(reserve)
        sizes = stream.memory.sizes[0], stream.memory.sizes[1] * stream.share
        memory = stream.settled(theta, rule.loss(rule.fixed), reserve, stream.past.gradient, sizes)

    hessian, hidden = memory.past.hessian, _telling_columns(memory.seen, factors)
    if isinstance(hessian, FullHessian):
        hessian = _whole_without(hessian, hidden, ridge)
    elif isinstance(hessian, BorderedHessian):
        hessian = _bordered_without(hessian.coarsened(), hidden, ridge)
    else:
        return memory
    # The products of a hidden column will hold only later rows, so its count starts again.
    return replace(memory, past=memory.past._replace(hessian=hessian), seen=memory.seen * ~hidden)


def _whole_without(hessian: FullHessian, hidden: Array, ridge: float) -> FullHessian:
    scatter = hessian.scatter * ~hidden * ~hidden[:, None]
    if len(rare := np.flatnonzero(hidden & (hessian.diagonal > 0))):
        own = hessian.scatter[np.ix_(rare, rare)] + np.diag(ridge + _KEPT * hessian.diagonal[rare])
        cross = solve_triangular(
            np.linalg.cholesky(own), hessian.scatter[rare] * ~hidden, lower=True
        )
        scatter -= cross.T @ cross
        scatter[rare, rare] = hessian.diagonal[rare]
    return replace(hessian, diagonal=scatter.diagonal(), scatter=scatter)


def _bordered_without(hessian: BorderedHessian, hidden: Array, ridge: float) -> BorderedHessian:
    columns, diagonal = hessian.columns, hessian.diagonal.copy()
    border = hessian.border * ~hidden[columns]
    rare = np.setdiff1d(np.flatnonzero(hidden & (diagonal > 0)), columns)
    border[columns] -= border[rare].T / (ridge + (1 + _KEPT) * diagonal[rare]) @ border[rare]
    border[hidden] = 0.0
    own = columns, np.arange(len(columns))
    border[own] = diagonal[columns] = np.where(hidden[columns], diagonal[columns], border[own])
    return replace(hessian, diagonal=diagonal, border=border)


def _telling_columns(counts: Array, factors: tuple[range, ...]) -> Array:
    """Mark the columns of few rows.

    A factor's levels add up to all rows, so the sums of its marked levels follow from the others'.
    If those still hold few rows together, its next smallest level is marked too.
    """
    hidden = counts < FEW_ROWS
    for factor in factors:
        own, marked = counts[factor.start : factor.stop], hidden[factor.start : factor.stop]
        if 0 < own[marked].sum() < FEW_ROWS and not marked.all():
            marked[np.argmin(np.where(marked, np.inf, own))] = True
    return hidden
