"""Choose a geometric grid of penalties from the data.

The grid starts at a penalty that leaves next to nothing of the coefficients, and ends at one that
hardly acts. Its ends come from the columns' variances and from the gradient at the null fit, which
is the best constant. Rough fits, which have a loose tolerance and may use a sample, then adjust the
lower end to the noise.
"""

from typing import Any, NamedTuple

import numpy as np
import scipy.sparse as sp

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

# The null fit is this exact, so that the error of its gradient is well within `_TOP_MARGIN`.
_NULL_OPTIONS = Options("newton", tol=1e-9)
# The first lasso penalty is this multiple of the least one that leaves no coefficient.
_TOP_MARGIN = 1.001
# A rough fit has only to show the size of the noise, so its tolerance is loose.
_ROUGH_SETTINGS = Options(tol=1e-2, max_iter=30, certified=False)
# A ridge of this many times the total variance leaves next to nothing of the coefficients.
_STRONG = 10
_LARGE = 100  # In that total, a column's values count as at most this many typical squares.
# A ridge this many times `first_alpha` fits at most one parameter for so many rows, which is as
# good as none. A ridge so many times below it is as good as no penalty.
_REACH = 1000.0
# With more rows for each column than this, a grid may end at a nearly unpenalised fit.
_TALL_ROWS_PER_COLUMN = 2
# A rough fit samples this many rows, or this many for each column if that is more.
_SAMPLE_ROWS, _SAMPLE_ROWS_A_COLUMN = 2000, 20
# A wide lasso's grid ends at this multiple of the standard error of an irrelevant column's
# gradient. Its best penalty is 0.6 to 3 times that error.
_BELOW_CHANCE = 0.45
# With more active columns than this share of the rows, the threshold collapses.
_MOST_ACTIVE = 1 / 3
_FIRST_FALL = 4  # The walk down to the grid's end starts this factor below the top penalty.
# The walk stops once its penalty is within this factor of the estimated end.
_LAST_FALL = 1.5
# The walk takes at most this many steps. Each halves the logarithmic distance to the end, so only
# an exact fit needs more than 10.
_MOST_WALKS = 30
# A grid's end is lowered at most this often. Each time finds coefficients about a thousand times
# smaller.
_LOWERINGS = 6
# A grid's end is lowered only by at least this factor, since less is not worth another rough fit.
_WORTH_LOWERING = 3


class _Depth(NamedTuple):
    """Says by what factor a grid's end lies below a reference penalty."""

    # The reference is the total variance over n: about the best at a signal-to-noise ratio of 1.
    ridge: float
    # The reference is the grid's first penalty.
    lasso: float


_TALL_DEPTH, _WIDE_DEPTH = _Depth(100, 1000), _Depth(10, 100)
# Where rows are plenty, the grid ends this far below the gradient of a column that doesn't matter.
_BELOW_NOISE = 30


class Grid(NamedTuple):
    alphas: Array
    null: Guess  # the fit with no coefficient


def first_alpha(problem: Problem) -> float:
    """Guess a ridge: a typical row's squared norm, without any raw columns, over the rows' number.

    On clicks and text, cross-validation chooses about that.
    """
    X = problem.typical_rows
    values = sp.csr_array(X.array()).data.astype(np.float64)
    squares = values[values != 0] ** 2
    norm = float(np.median(squares)) * len(squares) / X.n if len(squares) else 1.0
    return norm / max(problem.weight, problem.count)


def grid_near_best(problem: Problem, count: int) -> Array:
    """Return `count` falling ridges about `first_alpha`, one in each equal part of the range."""
    return first_alpha(problem) * _REACH ** (1 - (2 * np.arange(count) + 1) / count)


def _without_columns(block: Block) -> Data:
    return Data(dense_design(np.zeros((len(block.y), 1))), block.y, block.weights)


def _null_sums(block: Block, _state: Any, level: float, loss: Loss, centre: Array) -> Any:
    """Sum the gradient at the constant fit `level`, and the terms of the columns' variances."""
    gradient = block.X.rmatvec(block.weights * loss.derivative(level - block.y))
    return gradient, block.X.sandwich_diagonal(centre, block.weights)


def grid(task: Task, count: int) -> Grid:
    """Return `count` falling multiples of the task's penalty, and the null fit."""
    problem, penalty = task.problem, task.penalty
    # Find the null fit, its gradient and the columns' variances.
    constant = problem.derive(_without_columns)
    null = descend(Task(constant, task.rule, Penalty(), _NULL_OPTIONS))
    guess = Guess(np.append(np.zeros(problem.d), null.theta[-1]), null.delta)
    gradient, sums = problem.scan(_null_sums, null.theta[-1], null.objective.loss, problem.centre)
    columns = DiagonalHessian.of(sums, problem.centre)
    columns = columns if problem.fit_intercept else columns.without_intercept()
    variances = columns.diagonal[columns.varies]
    n = max(problem.weight, problem.count)
    if not len(variances):
        return Grid(np.geomspace(1.0, 1 / _TALL_DEPTH.lasso, count), guess)
    tall = n > _TALL_ROWS_PER_COLUMN * len(variances)
    typical_variance = float(np.median(variances))
    depth = _TALL_DEPTH if tall else _WIDE_DEPTH
    gradient = gradient[:-1] - columns.mean * gradient[-1]
    # Find the weakest ridge, the strongest lasso, and from them the grid's first ends.
    ridge = min(variances.sum(), typical_variance * len(variances)) / n / depth.ridge
    if tall:  # The grid must also go low enough to free a dense column in small units.
        typical_variance = np.min(
            columns.diagonal[problem.always_stored & columns.varies], initial=typical_variance
        )
        ridge = min(ridge, typical_variance / depth.ridge)
    strongest = penalty.scaled(0.0).violation(gradient).max()
    lasso = _TOP_MARGIN * (strongest if strongest > 0 else np.abs(gradient).max())
    # A few columns in large units would waste the grid on penalties that leave nothing else.
    presence = problem.level_weights[columns.varies]
    total_variance = np.minimum(
        variances, _LARGE * np.median(variances / presence) * presence
    ).sum()
    top, bottom = penalty.grid_ends((_STRONG * total_variance, ridge), (lasso, lasso / depth.lasso))
    rough = task._replace(problem=_sampled(problem), options=_ROUGH_SETTINGS)
    if penalty.l1 and lasso > 0 and not tall:
        return Grid(
            np.geomspace(top, _wide_lasso_end(rough, top, guess, columns.diagonal), count), guess
        )
    # On tall data, fit at the lower end, and lower that if the noise calls for a weaker penalty.
    for _ in range(_LOWERINGS if tall else 0):
        found = descend(rough._replace(penalty=penalty.scaled(bottom)))
        w = found.theta[:-1]
        squares = found.point.squares  # the mean of ψ², where ψ is the loss's derivative
        if found.at_floor or not 0 < _TALL_ROWS_PER_COLUMN * np.count_nonzero(w) <= n:
            break
        # This is the standard error of an irrelevant column's gradient.
        noise = (squares * typical_variance / n) ** 0.5
        noise /= _BELOW_NOISE if n > _SAMPLE_ROWS_A_COLUMN * len(variances) else 1
        # The best ridge is near the noise's variance / (n · the mean squared nonzero coefficient).
        ridge = squares * np.count_nonzero(w) / dot(w, w) / n / depth.ridge
        lower = penalty.grid_ends((top, ridge), (lasso, noise))[1]
        if lower > bottom / _WORTH_LOWERING:
            break
        bottom = lower
    return Grid(np.geomspace(top, bottom, count), guess)


def _wide_lasso_end(task: Task, top: float, null: Guess, variances: Array) -> float:
    """Find a penalty a little below that at which columns enter by chance.

    Rough fits walk down towards it, each halfway in the logarithm. So none is made at a penalty so
    faint that the fit nears an exact one, which would be slow.
    """
    problem = task.problem
    alpha = top / _FIRST_FALL
    descent = None
    n = max(problem.weight, problem.count)
    for _ in range(_MOST_WALKS):
        penalised = task._replace(penalty=task.penalty.scaled(alpha))
        descent = resume(descent, penalised) if descent else begin(penalised, null)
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
    """Return the problem on a sample, unless that would have more than half of the rows."""
    rows = max(_SAMPLE_ROWS, _SAMPLE_ROWS_A_COLUMN * problem.d)
    if 2 * rows > problem.count:
        return problem
    return problem.on_rows(problem.blocks.sample(rows))
