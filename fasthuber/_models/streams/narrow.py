"""Learn from a chunk that has few enough columns for the stream to keep a whole Hessian.

The surrogate is a quadratic that stands in for the loss of earlier rows. A row settles into it as
an inlier or as an outlier, and stays one. That is sound only once other rows decide the row's
fitted value, so until then the row is kept whole in a reserve and fitted with each chunk.

The surrogate also needs the drift, which is how far the settled rows' residuals have since moved,
to stay below the threshold. Past that, those rows are discounted, as Huber's loss would discount
them.
"""

from dataclasses import replace

import numpy as np
import scipy.sparse as sp

from ..._data.design import Design
from ..._data.inputs import Data
from ..._data.layouts.csr import trusted_csr
from ..._data.layouts.dense import dense_design
from ..._kernels.arrays import Array
from ..._linalg.direct import DirectSystem, whitening
from ..._linalg.hessian import DiagonalHessian, FullHessian
from ..._solvers.scale.rule import FixedThreshold
from ..._solvers.solve import solve
from ..._solvers.state import State
from ..._solvers.task import Options
from .memory import summarise
from .stream import MOST_STEPS, Stream, Update

# The reserve takes at most this many bytes, which bounds the size of a stream.
RESERVE_BYTES = 32_000_000
# The first this many rows are all kept, since fewer may hold far more than their share of outliers.
_FIRST_ROWS = 2000
# Below this leverage, about 50 inliers decide a row's fit, and outliers can't outvote them.
_SETTLED_LEVERAGE = 0.02
_FIRST_TOL = 1e-7  # While every row is at hand, the stream is as exact as `fit`.
# Later fits have this tolerance, relative to the chunk's share of the weight, so that errors don't
# add up.
_TOL = 1e-5
# This share of the Hessian's diagonal is added to it. Otherwise rounding in the gradient would move
# the fit for ever along a direction with no curvature.
_RIDGE = 1e-12
_TRUSTED = 0.9  # Settled rows keep their whole weight if they deserve more than this share of it.
# Settled rows are forgotten if they deserve less than this share of their weight.
_FORGOTTEN = 0.1
# A chunk discounts the settled rows at most this often. Each discount moves the fit, and may call
# for the next.
_DISCOUNTS = 4
# A drift above this share of the threshold may have inflated the threshold. That of the new rows
# alone then counts if it is lower, but never as less than this share of the stream's.
_STALE = 0.25
_STALE_RTOL = 0.1  # The chunk's own median is needed only to this share.
_ROUNDINGS = 1e3  # A drift of fewer rounding errors than this is no drift.
_SPARSE_SHARE = 0.25  # A reserve with a smaller share of nonzeros is kept as CSR.
_BROKEN = 3.0  # A threshold this many times that of a constant fit has been set by outliers.


def learn(stream: Stream, data: Data) -> Update:
    """Fit `data`, which holds the reserve and the new chunk, and settle the rows that are ready."""
    joined = stream.joined(data)
    state = _fit(joined)
    # Discount the settled rows and refit, while the fit has drifted too far from them.
    for _ in range(_DISCOUNTS):
        if (deserved := _deserved_share(joined, state)) >= _TRUSTED:
            break
        memory = stream.memory.faded(deserved if deserved > _FORGOTTEN else 0.0)
        stream = stream._replace(memory=replace(memory, discounted=True))
        joined = stream.joined(data)
        state = _fit(joined)
    # Split the rows into those that wait in the reserve and those that settle.
    data = joined.task.problem.blocks.local or data
    memory, theta = joined.memory, state.theta
    sizes = memory.sizes[0], memory.sizes[1] * joined.share
    waiting = _waiting(joined, state, data)
    live = np.ones(len(data.y), bool) if data.weights is None else data.weights > 0
    settling = np.flatnonzero(live & ~waiting)
    if len(settling):
        state = state if memory.weight else _unbroken(joined, state)
        rows = data if len(settling) == len(data.y) else data.take(settling)
        gradient = joined.past.gradient_at(state.theta)
        memory = joined.settled(state.theta, state.objective.loss, rows, gradient, sizes)
    else:
        # No row settles, so the surrogate is only expanded about the new fit.
        drift, slope = joined.drift(theta)
        past = memory.past._replace(theta=theta, gradient=memory.past.gradient_at(theta))
        growth = 1 / (joined.share or 1.0)
        memory = replace(memory, past=past, drift=drift * growth, drift_gradient=slope * growth)
    kept = _compact(data.take(np.flatnonzero(waiting))) if waiting.any() else None
    return joined.update(state, replace(memory, reserve=kept), sizes)


def _fit(stream: Stream) -> State:
    """Fit the task's rows, together with the surrogate if any rows have settled."""
    memory = stream.memory
    if not memory.weight:
        options = Options("newton", tol=_FIRST_TOL, max_iter=MOST_STEPS)
        return solve(stream.task._replace(options=options))
    past = stream.past
    ridge = DiagonalHessian(0.0, past.hessian.mean, _RIDGE * past.hessian.diagonal)
    rule = stream.running_rule((memory.sizes[0], memory.sizes[1] * stream.share))
    return stream.solve(rule, past._replace(hessian=past.hessian + ridge), _TOL)


def _unbroken(stream: Stream, state: State) -> State:
    """Refit at the threshold of a constant fit, if outliers have inflated that of `state`.

    A full reserve makes rows settle while there are few for each column, and outliers can then take
    over.
    """
    task = stream.task
    constant_delta = task.rule.first(task.problem, state.theta, 0.0)
    if state.delta <= _BROKEN * constant_delta:
        return state
    return _fit(stream._replace(task=task._replace(rule=FixedThreshold(constant_delta))))


def _deserved_share(stream: Stream, state: State) -> float:
    """Return the share of their weight that the settled rows deserve.

    It is below 1 where their residuals have typically moved by more than the threshold. After a
    shift their old residuals hold the threshold up, so that of the new rows counts if it is lower.
    """
    drift = stream.drift(state.theta)[0]
    delta = state.delta
    ratio = stream.task.rule.ratio  # the threshold over the median |r|, unless it is fixed
    if ratio and drift > (_STALE * delta) ** 2 * stream.past.hessian.total:
        new_rows_delta = ratio * state.point.median(_STALE_RTOL)
        delta = min(max(new_rows_delta, _STALE * delta), delta)
    allowed = max(delta, _ROUNDINGS * stream.task.problem.rounding(state.theta)) ** 2
    return allowed * stream.past.hessian.total / drift if drift > 0 else 1.0


def _waiting(stream: Stream, state: State, data: Data) -> Array:
    """Mark the rows to keep in the reserve: those of most leverage, as far as there is room."""
    problem, objective = stream.task.problem, state.objective
    weights = np.ones(len(data.y)) if data.weights is None else data.weights
    if not stream.memory.weight and problem.count <= _FIRST_ROWS:
        return weights > 0  # With at most 1,024 columns, the reserve has room for them all.
    model = state.model
    if not (model and model.hessian.complete):
        new_rows = summarise(problem, state.theta, objective.loss)
        model = new_rows._replace(hessian=new_rows.hessian + stream.past.hessian)
    hessian = FullHessian.like(model.hessian)
    hessian = hessian if problem.fit_intercept else hessian.without_intercept()
    system = DirectSystem(hessian, objective.penalty, hessian.varies)
    leverage = (
        weights / problem.weight * data.X.projected_norms(whitening(system, problem.fit_intercept))
    )
    rows = np.flatnonzero(leverage > _SETTLED_LEVERAGE)
    waiting = np.zeros(len(weights), bool)
    if len(rows):
        rows = rows[np.argsort(-leverage[rows], kind="stable")]
        waiting[rows[: _room(data, rows)]] = True
    return waiting


def _nonzeros(X: Design) -> Array:
    return np.concatenate([X[part].count(lambda x: x != 0, 1) for part in X.chunks(0)])


def _room(data: Data, rows: Array) -> int:
    """Count how many of these rows the reserve can hold, in whichever layout is smaller."""
    counts = _nonzeros(data.X)[rows]
    # A row's target and weight take 16 bytes. CSR takes 12 more for each value and 4 for the row,
    # and a dense row takes 8 for each column.
    as_csr = np.searchsorted(np.cumsum(12 * counts + 20), RESERVE_BYTES)
    return max(int(as_csr), RESERVE_BYTES // (8 * data.X.d + 16))


def _compact(rows: Data) -> Data:
    """Store the rows as a dense array if that has room and enough nonzeros, and else as CSR."""
    X = rows.X
    has_room = X.n * (8 * X.d + 16) <= RESERVE_BYTES
    if has_room and _nonzeros(X).sum() > _SPARSE_SHARE * X.n * X.d:
        return rows._replace(X=dense_design(X.toarray()))
    sparse = sp.csr_array(X.array(), dtype=np.float64, copy=True)
    sparse.eliminate_zeros()
    sparse.indices, sparse.indptr = sparse.indices.astype(np.int32), sparse.indptr.astype(np.int32)
    return rows._replace(X=trusted_csr(sparse))
