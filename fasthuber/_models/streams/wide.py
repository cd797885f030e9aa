"""A stream whose surrogate has only a diagonal.

A diagonal overstates the curvature of correlated columns, and early chunks of wide data overfit.
So the diagonal counts half, which doubles the steps, and later residuals count for more. No rows
are discounted or kept, since a diagonal can tell neither their drift nor their leverage.
"""

from dataclasses import replace

import numpy as np

from ..._data.inputs import Data
from ..._kernels.arrays import Array
from ..._linalg.hessian import DiagonalHessian
from ..._solvers.point import evaluate
from ..._solvers.scale.rule import FixedThreshold
from ..._solvers.state import State
from .stream import Stream, Update

_TOL = 1e-4  # A chunk is fitted to this excess, which is far below the error of a diagonal Hessian.
# Only this share of the diagonal counts, as the module's description explains.
_DIAGONAL_SHARE = 0.5
_RARE = 64  # A column that has been stored fewer times may yet turn out to be as large as most.
# In trials, a lag above this meant an excess above 0.4, and one below 0.2 an excess below 0.3.
_FAR = 0.3
_LAG_ROWS = 500  # The lag is averaged over this many rows, since a few say little.
# Until the earlier rows have this share of the weight, any stream is far from its end.
_GROWN = 0.75


def learn(stream: Stream, chunk: Data) -> Update:
    stream = stream.joined(chunk)
    memory, task, share = stream.memory, stream.task, stream.share
    problem = task.problem
    chunk = chunk.on(problem.blocks.compiled)
    live = np.ones(len(chunk.y)) if chunk.weights is None else np.sign(chunk.weights)
    seen = memory.seen + chunk.X.presence(live)
    sizes = memory.sizes[0], memory.sizes[1] * share**3 / (1 + share + share**2)
    past = stream.past
    diagonal = _DIAGONAL_SHARE * past.hessian.diagonal + _damping(stream, chunk, live, seen)
    past = past._replace(hessian=replace(past.hessian, diagonal=diagonal))
    rule = stream.running_rule(sizes) if share else task.rule
    if not share:
        past = past._replace(theta=np.append(np.zeros(problem.d), problem.median_target))
        stream = stream._replace(delta=0.0)
    objective = rule.objective(rule.first(problem, past.theta, stream.delta), task.penalty)
    before = evaluate(problem, past.theta, objective.loss, rule.expected_median(objective.delta))
    if share:  # Residuals before the update are those of unseen rows, which can't collapse.
        rule = FixedThreshold(rule.apply(problem, State(objective, before), _TOL**0.5).wanted)
    state = stream.solve(rule, past, _TOL)
    gain = 1 - state.point.squares / (before.squares or np.inf)
    counts = share > _GROWN and before.squares > problem.floored(0.0, past.theta) ** 2
    lag = memory.lag + min(problem.count / _LAG_ROWS, 1.0) * (
        (gain if counts else 0.0) - memory.lag
    )
    memory = stream.settled(state, chunk, past.gradient_at(state.theta), sizes)
    return stream.update(state, replace(memory, seen=seen, lag=lag), sizes, lag > _FAR)


def _damping(stream: Stream, chunk: Data, live: Array, seen: Array) -> Array:
    """Add the curvature of one more row to each column. Without it, a new column would fit any
    residual.
    """
    X, known = chunk.X, stream.memory.past.hessian.diagonal > 0
    squares = DiagonalHessian.squares(X.sandwich_diagonal(stream.task.problem.centre, live))[:-1]
    squares = squares / np.maximum(X.presence(live), 1)
    usual = np.median(squares[squares > 0]) if squares.any() else 0.0
    is_rare = (seen < _RARE) & ((squares > 0) | known)
    squares = np.maximum(squares, is_rare * usual * 0.5 ** np.minimum(seen - 1, _RARE))
    return squares * (1 - stream.share) / live.sum()
