"""Penalties from the data: from one that leaves no coefficient, to one that hardly acts."""

from typing import Any, NamedTuple

import numpy as np

from .._data.blocks import Block
from .._data.inputs import Data
from .._data.layouts.dense import dense_design
from .._kernels.arrays import Array, dot
from .._kernels.loss import Loss
from .._linalg.hessian import DiagonalHessian
from .._linalg.penalty import Penalty
from .._solvers.history import History
from .._solvers.problem import Problem
from .._solvers.solve import begin, resume
from .._solvers.task import Guess, Options, Task
from .fit import descend

# The constant fit is this exact, so that its gradient is well within `_TOP_MARGIN`.
_NULL_OPTIONS = Options("newton", tol=1e-9)
# The first lasso penalty is this multiple of the least one that leaves no coefficient.
_TOP_MARGIN = 1.001
# Only the size of the noise is wanted.
_ROUGH_SETTINGS = Options(tol=1e-2, max_iter=30, certified=False)
# A ridge of this many times the total variance leaves next to nothing of the coefficients.
_STRONG = 10
# With more rows for each column than this, a grid may end at a nearly unpenalised fit.
_TALL_ROWS_PER_COLUMN = 2
# A sample of a fixed number of rows, plus a number for each column, shows the size of the noise.
_SAMPLE_ROWS, _SAMPLE_ROWS_A_COLUMN = 2000, 20
# A wide lasso's best penalty is 0.6 to 3 times the standard error of an idle column's gradient.
_BELOW_CHANCE = 0.45
# With more active columns than this share of the rows, the threshold collapses.
_MOST_ACTIVE = 1 / 3
_FIRST_FALL = 4  # The walk down to the grid's end starts this factor below the top penalty.
_LAST_FALL = 1.5  # It ends once it is within this factor of its aim.
_MOST_WALKS = 30  # Each halves the distance, so that only an exact fit needs more than 10.
# A grid's end is lowered at most this often. Each time finds coefficients about a thousand times
# smaller.
_LOWERINGS = 6
_WORTH_LOWERING = 3  # A smaller factor is not worth another rough fit.


class _Depth(NamedTuple):
    """How far below the strength that suits typical data a grid goes."""

    ridge: float  # the best is near the total variance over n, at a signal-to-noise ratio of 1
    lasso: float  # below the first


_TALL_DEPTH, _WIDE_DEPTH = _Depth(100, 1000), _Depth(10, 100)
# Where rows are plenty, the grid ends this far below the gradient of a column that doesn't matter.
_BELOW_NOISE = 30


class Grid(NamedTuple):
    alphas: Array
    null: Guess  # the fit with no coefficient


def _without_columns(block: Block) -> Data:
    return Data(dense_design(np.zeros((len(block.y), 1))), block.y, block.weights)


def _null_sums(block: Block, _: Any, level: float, loss: Loss, centre: Array) -> Any:
    gradient = block.X.rmatvec(block.weights * loss.derivative(level - block.y))
    return gradient, block.X.sandwich_diagonal(centre, block.weights)


def grid(task: Task, count: int) -> Grid:
    """The task's penalty is that at `alpha=1`."""
    problem, shape = task.problem, task.penalty
    constant = problem.derive(_without_columns)
    null = descend(Task(constant, task.rule, Penalty(), _NULL_OPTIONS))
    guess = Guess(np.append(np.zeros(problem.d), null.theta[-1]), null.delta)
    gradient, sums = problem.scan(_null_sums, null.theta[-1], null.objective.loss, problem.centre)
    columns = DiagonalHessian.of(sums, problem.centre)
    columns = columns if problem.fit_intercept else columns.without_intercept()
    variances, n = columns.diagonal[columns.varies], max(problem.weight, problem.count)
    if not len(variances):
        return Grid(np.geomspace(1.0, 1 / _TALL_DEPTH.lasso, count), guess)
    tall = n > _TALL_ROWS_PER_COLUMN * len(variances)
    typical = float(np.median(variances))
    depth = _TALL_DEPTH if tall else _WIDE_DEPTH
    gradient = gradient[:-1] - columns.mean * gradient[-1]
    ridge = min(variances.sum(), typical * len(variances)) / n / depth.ridge
    if tall:  # A dense column in small units must get its turn too.
        typical = np.min(columns.diagonal[problem.always_stored & columns.varies], initial=typical)
        ridge = min(ridge, typical / depth.ridge)
    strongest = shape.scaled(0.0).violation(gradient).max()
    lasso = _TOP_MARGIN * (strongest if strongest > 0 else np.abs(gradient).max())
    top, bottom = shape.grid_ends((_STRONG * variances.sum(), ridge), (lasso, lasso / depth.lasso))
    rough = task._replace(problem=_sampled(problem), options=_ROUGH_SETTINGS)
    if shape.l1 and lasso > 0 and not tall:
        return Grid(
            np.geomspace(top, _wide_lasso_end(rough, top, guess, columns.diagonal), count), guess
        )
    for _ in range(_LOWERINGS if tall else 0):
        found = descend(rough._replace(penalty=shape.scaled(bottom)))
        w, squares = found.theta[:-1], found.point.squares
        if found.at_floor or not 0 < _TALL_ROWS_PER_COLUMN * np.count_nonzero(w) <= n:
            break
        noise = (squares * typical / n) ** 0.5
        noise /= _BELOW_NOISE if n > _SAMPLE_ROWS_A_COLUMN * len(variances) else 1
        ridge = squares * np.count_nonzero(w) / dot(w, w) / n / depth.ridge
        lower = shape.grid_ends((top, ridge), (lasso, noise))[1]
        if lower > bottom / _WORTH_LOWERING:
            break
        bottom = lower
    return Grid(np.geomspace(top, bottom, count), guess)


def _wide_lasso_end(task: Task, top: float, null: Guess, variances: Array) -> float:
    """The penalty a little below that at which columns enter by chance.

    Rough fits walk down towards it, each halfway in the logarithm. So none is made at a penalty so
    faint that the fit nears an exact one, which would be slow.
    """
    problem, alpha, descent = task.problem, top / _FIRST_FALL, None
    n = max(problem.weight, problem.count)
    for _ in range(_MOST_WALKS):
        now = task._replace(penalty=task.penalty.scaled(alpha))
        descent = resume(descent, now) if descent else begin(now, null)
        found = descent.run(History(problem))
        active = np.flatnonzero(found.theta[:-1])
        if found.at_floor or not 0 < len(active) < _MOST_ACTIVE * problem.count:
            break
        by_chance = (found.point.squares * float(np.median(variances[active])) / n) ** 0.5
        end = _BELOW_CHANCE * by_chance / task.penalty.l1
        if end > alpha / _LAST_FALL:
            return min(end, alpha)
        alpha = (alpha * end) ** 0.5
    return alpha


def _sampled(problem: Problem) -> Problem:
    rows = max(_SAMPLE_ROWS, _SAMPLE_ROWS_A_COLUMN * problem.d)
    if 2 * rows > problem.count:
        return problem
    return problem.on_rows(problem.blocks.sample(rows))
