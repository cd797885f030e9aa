"""A stream whose surrogate has a whole Hessian.

A row joins the surrogate as an inlier or as an outlier, and stays one. That is sound only once
other rows decide its fitted value, so until then it waits in a reserve and is fitted exactly. It
also needs the fit to move by less than the threshold. Past that, the settled rows are discounted,
as Huber's loss would discount them.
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
from ..._solvers.state import State
from ..._solvers.task import Options
from ..fit import descend
from .memory import summarise
from .stream import MOST_STEPS, Stream, Update

RESERVE_BYTES = 32_000_000
# The first this many rows are all kept, since fewer may hold far more than their share of outliers.
_FIRST_ROWS = 2000
# Below this leverage, about 50 inliers decide a row's fit, and outliers can't outvote them.
_SETTLED_LEVERAGE = 0.02
_FIRST_TOL = 1e-7  # While every row is at hand, the stream is as exact as `fit`.
# Later the tolerance is this share of the chunk's own weight, so that errors don't add up.
_TOL = 1e-5
# Without this ridge, rounding in the gradient would drive a constant direction for ever.
_RIDGE = 1e-12
_TRUSTED = 0.9  # Settled rows keep their whole weight if they deserve more than this share of it.
_FORGOTTEN = 0.1  # They are forgotten if they deserve less than this share.
# A chunk discounts them at most this often. Each discount moves the fit, and may call for the next.
_DISCOUNTS = 4
# A drift of this share of the threshold may have inflated it. The chunk's own threshold then counts
# if it is lower, but down to this share at most.
_STALE = 0.25
_STALE_RTOL = 0.1  # The chunk's own median is needed only to this share.
_ROUNDINGS = 1e3  # A drift of fewer rounding errors than this is no drift.
_SPARSE_SHARE = 0.25  # A reserve with a smaller share of nonzeros is kept as CSR.
_BROKEN = 3.0  # A threshold this many times that of a constant fit has been set by outliers.


def learn(stream: Stream, data: Data) -> Update:
    """`data` holds the reserve and the new chunk."""
    joined = stream.joined(data)
    state = _fit(joined)
    for _ in range(_DISCOUNTS):
        if (deserved := _deserved_share(joined, state)) >= _TRUSTED:
            break
        stream = stream._replace(
            memory=stream.memory.faded(deserved if deserved > _FORGOTTEN else 0.0)
        )
        joined = stream.joined(data)
        state = _fit(joined)
    data = joined.task.problem.blocks.local or data
    memory, theta = joined.memory, state.theta
    sizes = memory.sizes[0], memory.sizes[1] * joined.share
    waiting = _waiting(joined, state, data)
    live = np.ones(len(data.y), bool) if data.weights is None else data.weights > 0
    settling = np.flatnonzero(live & ~waiting)
    if len(settling):
        state = state if memory.weight else _unbroken(joined, state)
        rows = data if len(settling) == len(data.y) else data.take(settling)
        memory = joined.settled(state, rows, joined.past.gradient_at(state.theta), sizes)
    else:
        drift, slope = joined.drift(theta)
        past = memory.past._replace(theta=theta, gradient=memory.past.gradient_at(theta))
        growth = 1 / (joined.share or 1.0)
        memory = replace(memory, past=past, drift=drift * growth, drift_gradient=slope * growth)
    kept = _compact(data.take(np.flatnonzero(waiting))) if waiting.any() else None
    return joined.update(state, replace(memory, reserve=kept), sizes)


def _fit(stream: Stream) -> State:
    memory = stream.memory
    if not memory.weight:
        return descend(
            stream.task._replace(options=Options("newton", tol=_FIRST_TOL, max_iter=MOST_STEPS))
        )
    past = stream.past
    ridge = DiagonalHessian(0.0, past.hessian.mean, _RIDGE * past.hessian.diagonal)
    rule = stream.running_rule((memory.sizes[0], memory.sizes[1] * stream.share))
    return stream.solve(rule, past._replace(hessian=past.hessian + ridge), _TOL)


def _unbroken(stream: Stream, state: State) -> State:
    """A full reserve makes rows settle with few for each column, where outliers can take over."""
    task = stream.task
    constant = task.rule.first(task.problem, state.theta, 0.0)
    if state.delta <= _BROKEN * constant:
        return state
    return _fit(stream._replace(task=task._replace(rule=FixedThreshold(constant))))


def _deserved_share(stream: Stream, state: State) -> float:
    """Below 1 where the settled rows' residuals have typically moved by more than `delta`.

    After a shift their old sizes hold the threshold up, so the new rows' own one counts if lower.
    """
    drift, delta, ratio = stream.drift(state.theta)[0], state.delta, stream.task.rule.ratio
    if ratio and drift > (_STALE * delta) ** 2 * stream.past.hessian.total:
        own = ratio * state.point.median(_STALE_RTOL)
        delta = min(max(own, _STALE * delta), delta)
    allowed = max(delta, _ROUNDINGS * stream.task.problem.rounding(state.theta)) ** 2
    return allowed * stream.past.hessian.total / drift if drift > 0 else 1.0


def _waiting(stream: Stream, state: State, data: Data) -> Array:
    """Which rows to keep in the reserve: those of the most leverage, as far as there is room."""
    problem, objective = stream.task.problem, state.objective
    weights = np.ones(len(data.y)) if data.weights is None else data.weights
    if not stream.memory.weight and problem.count <= _FIRST_ROWS:
        return weights > 0  # with at most 1,024 columns, they always fit
    model = state.model
    if not (model and model.hessian.complete):
        own = summarise(problem, state.theta, objective.loss)
        model = own._replace(hessian=own.hessian + stream.past.hessian)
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
    """How many of these rows the reserve can hold, in whichever layout is smaller."""
    counts = _nonzeros(data.X)[rows]
    as_csr = np.searchsorted(np.cumsum(12 * counts + 20), RESERVE_BYTES)
    return max(int(as_csr), RESERVE_BYTES // (8 * data.X.d + 16))


def _compact(rows: Data) -> Data:
    X = rows.X
    fits = X.n * (8 * X.d + 16) <= RESERVE_BYTES
    if fits and _nonzeros(X).sum() > _SPARSE_SHARE * X.n * X.d:
        return rows._replace(X=dense_design(X.toarray()))
    sparse = sp.csr_array(X.array(), dtype=np.float64, copy=True)
    sparse.eliminate_zeros()
    sparse.indices, sparse.indptr = sparse.indices.astype(np.int32), sparse.indptr.astype(np.int32)
    return rows._replace(X=trusted_csr(sparse))
