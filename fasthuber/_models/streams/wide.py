"""Learn from a chunk that has too many columns for the stream to keep a whole Hessian.

A quadratic stands in for the loss of the earlier rows. For a table its Hessian is sparse, and
otherwise a diagonal. A diagonal overstates the curvature of correlated columns, so it counts half,
which doubles the steps.

Early chunks of wide data overfit, so later residuals count for more in the scale. No rows are
discounted or kept, since such a Hessian can tell neither their drift nor their leverage.
"""

from dataclasses import replace

import numpy as np

from ..._data.inputs import Data
from ..._kernels.arrays import Array
from ..._linalg.hessian import DiagonalHessian
from ..._solvers.point import evaluate
from ..._solvers.scale.rule import FixedThreshold
from ..._solvers.state import State
from .bordered import BorderedHessian, border_columns
from .stream import Stream, Update

# A chunk is fitted to this tolerance, which is far below the error of a diagonal Hessian.
_TOL = 1e-4
# Only this share of the diagonal counts, since it overstates the curvature of correlated columns.
_DIAGONAL_SHARE = 0.5
# A table's levels get this share of the damping. More would pass their effects on to the slopes,
# and this is still enough to keep a new level from a gross outlier.
_TABLE_DAMPING = 0.03
# A column that fewer rows than this have stored may yet turn out to be as large as most.
_RARE = 64
# The lag is the share of recent chunks' ψ² that their updates removed, where ψ is the loss's
# derivative. Above this lag, the fit counts as far from the optimum. In trials, the objective's
# distance from its minimum, in units of half the mean ψ², was then above 0.4. For a lag below 0.2,
# it was below 0.3.
_FAR = 0.3
_LAG_ROWS = 500  # The lag is averaged over this many rows, since a few say little.
# Until the earlier rows have this share of the weight, any stream is far from its end.
_GROWN = 0.75


def learn(stream: Stream, chunk: Data) -> Update:
    """Fit the chunk together with the earlier rows' quadratic, and then add it to that."""
    stream = stream.joined(chunk)
    memory, task, share = stream.memory, stream.task, stream.share
    problem = task.problem
    chunk = chunk.on(problem.blocks.compiled)
    live = np.ones(len(chunk.y)) if chunk.weights is None else np.sign(chunk.weights)
    seen = memory.seen + chunk.X.presence(live)
    # `share` is the earlier rows' share of the weight. In the histogram of absolute residuals they
    # get `share**3` of the total, since the chunk has `1 − share`.
    sizes = memory.sizes[0], memory.sizes[1] * share**3 / (1 + share + share**2)
    past, hessian = stream.past, stream.past.hessian
    is_table = len(border_columns(problem.d, problem.shape.factors)) > 0
    damping = _damping(stream, chunk, live, seen) * (_TABLE_DAMPING if is_table else 1.0)
    damping -= 0.0 if is_table else (1 - _DIAGONAL_SHARE) * hessian.diagonal
    extra = DiagonalHessian(0.0, hessian.mean, damping)
    past = past._replace(hessian=hessian + extra if share else extra)
    rule = stream.running_rule(sizes) if share else task.rule
    # The first chunk starts from a constant fit.
    if not share:
        past = past._replace(theta=np.append(np.zeros(problem.d), problem.median_target))
        stream = stream._replace(delta=0.0)
    objective = rule.objective(rule.first(problem, past.theta, stream.delta), task.penalty)
    before = evaluate(problem, past.theta, objective.loss, rule.expected_median(objective.delta))
    if share:  # Residuals before the update are those of unseen rows, which can't collapse.
        rule = FixedThreshold(rule.apply(problem, State(objective, before), _TOL**0.5).wanted)
    state = stream.solve(rule, past, _TOL)
    # Update the lag. A chunk that was already fitted exactly divides by infinity, and isn't
    # counted.
    gain = 1 - state.point.squares / (before.squares or np.inf)
    is_informative = share > _GROWN and before.squares > problem.floored(0.0, past.theta) ** 2
    rate = min(problem.count / _LAG_ROWS, 1.0)
    lag = memory.lag + rate * ((gain if is_informative else 0.0) - memory.lag)
    # An exact Hessian lets later chunks undo the damping. With any other, that could diverge.
    is_exact = is_table and not (isinstance(hessian, BorderedHessian) and hessian.loose.any())
    gradient = (stream.past if is_exact else past).gradient_at(state.theta)
    memory = stream.settled(state.theta, state.objective.loss, chunk, gradient, sizes)
    return stream.update(state, replace(memory, lag=lag), sizes, lag > _FAR)


def _damping(stream: Stream, chunk: Data, live: Array, seen: Array) -> Array:
    """Return the curvature that one more row would add to each column.

    Without it, a new column would fit any residual. `live` is 1 for the rows that have weight, and
    `seen` counts the rows that have stored each column.
    """
    X = chunk.X
    known = stream.memory.past.hessian.diagonal > 0
    squares = DiagonalHessian.squares(X.sandwich_diagonal(stream.task.problem.centre, live))[:-1]
    squares = squares / np.maximum(X.presence(live), 1)
    usual = np.median(squares[squares > 0]) if squares.any() else 0.0
    is_rare = (seen < _RARE) & ((squares > 0) | known)
    # A rare column counts as at least of the usual size, halved for each row after its first.
    squares = np.maximum(squares, is_rare * usual * 0.5 ** np.minimum(seen - 1, _RARE))
    return squares * (1 - stream.share) / live.sum()
