"""Fit and score a path of penalties."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp

from .._data.blocks import Block
from .._data.design import BLOCK_VALUES
from .._data.layouts import dense_design
from .._data.problem import Problem
from .._kernels.arrays import Array, dot, weighted_median
from .._kernels.loss import Huber, Loss
from .._linalg.hessian import DiagonalHessian
from .._solvers.loop import Fit, History
from .._solvers.task import Guess, Task
from .._solvers.threshold import GAUSSIAN_MAD
from .fit import descend, fit, past_ties
from .solve import Continuation, check_solver

# The grid
# --------
# The grid starts at a penalty that leaves next to nothing of the coefficients, and ends at one
# that hardly acts. Its ends come from the columns' variances and from the gradient at the null
# fit, which is the best constant. Rough fits, which have a loose tolerance and may use a sample,
# then adjust the lower end to the noise.

# The first lasso penalty is this multiple of the least one that leaves no coefficient.
_TOP_MARGIN = 1.001
# A ridge of this many times the total variance leaves next to nothing of the coefficients.
_STRONG = 10
_LARGE = 100  # In that total, a column's values count as at most this many typical squares.
# Ridges span this factor on each side of `first_alpha`: from almost no fit to almost no penalty.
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
    """By what factor a grid's end lies below a reference penalty."""

    # The reference is the total variance over n: about the best at a signal-to-noise ratio of 1.
    ridge: float
    # The reference is the grid's first penalty.
    lasso: float


_TALL_DEPTH, _WIDE_DEPTH = _Depth(100, 1000), _Depth(10, 100)
# With this many rows for each column, the grid ends this far below a column's gradient by chance.
_PLENTY_ROWS_PER_COLUMN, _BELOW_NOISE = 20, 30


def first_alpha(problem: Problem) -> float:
    """Guess a ridge: the median squared value, times the nonzeros in a row, over the rows' number.

    The median ignores a few columns in large units. On clicks and text, cross-validation chooses
    about that ridge.
    """
    X = problem.typical_rows
    values = sp.csr_array(X.array()).data.astype(np.float64)
    squares = values[values != 0] ** 2
    norm = float(np.median(squares)) * len(squares) / X.n if len(squares) else 1.0
    return norm / max(problem.weight, problem.count)


def grid_near_best(problem: Problem, count: int) -> Array:
    """Return `count` falling ridges about `first_alpha`, one in each equal part of the range."""
    return first_alpha(problem) * _REACH ** (1 - (2 * np.arange(count) + 1) / count)


def _without_columns(block: Block) -> Block:
    return Block(dense_design(np.zeros((len(block.y), 1))), block.y, block.weights)


def _null_sums(block: Block, level: float, loss: Loss, centre: Array) -> tuple[Array, Array]:
    """Sum the gradient at the constant fit `level`, and the terms of the columns' variances."""
    gradient = block.X.rmatvec(block.weights * loss.derivative(level - block.y))
    return gradient, block.X.gram_diagonal(centre, block.weights)


def grid(problem: Problem, task: Task, count: int) -> tuple[Array, Guess]:
    """Return `count` falling multiples of the task's penalty, and the null fit."""
    null, gradient, columns = _null_fit(problem, task)
    variances = columns.diagonal[columns.varies]
    if not len(variances):
        return np.geomspace(1.0, 1 / _TALL_DEPTH.lasso, count), null
    n = max(problem.weight, problem.count)
    is_tall = n > _TALL_ROWS_PER_COLUMN * len(variances)
    depth = _TALL_DEPTH if is_tall else _WIDE_DEPTH

    # A few columns in large units would waste the grid on ridges that leave nothing else.
    presence = problem.level_weights[columns.varies]
    capped = np.minimum(variances, _LARGE * np.median(variances / presence) * presence)
    variance = float(np.median(variances))
    least_ridge = min(variances.sum(), variance * len(variances)) / n / depth.ridge
    if is_tall:  # The grid must also go low enough to free a dense column in small units.
        variance = np.min(
            columns.diagonal[problem.always_stored & columns.varies], initial=variance
        )
        least_ridge = min(least_ridge, variance / depth.ridge)
    # The lasso that leaves no coefficient is the largest gradient, on one side under `positive`.
    lasso = (-gradient).max() if task.penalty.positive else 0.0
    lasso = _TOP_MARGIN * (lasso if lasso > 0 else np.abs(gradient).max())
    ridges, lassos = (_STRONG * capped.sum(), least_ridge), (lasso, lasso / depth.lasso)
    top, bottom = task.penalty.grid_ends(ridges, lassos)

    # A rough fit has only to show the size of the noise.
    rough = Task(task.rule, task.penalty, "auto", tol=1e-2, max_iter=30, certified=False)
    if is_tall:
        # Where rows are plenty, the grid goes far below the gradient that noise gives a column.
        below = _BELOW_NOISE if n > _PLENTY_ROWS_PER_COLUMN * len(variances) else 1
        bottom = _tall_end(_sampled(problem), rough, bottom, lasso, variance / below**2, n)
    elif task.penalty.l1 and lasso > 0:
        bottom = _wide_lasso_end(_sampled(problem), rough, top, null, columns.diagonal)
    return np.geomspace(top, bottom, count), null


def _null_fit(problem: Problem, task: Task) -> tuple[Guess, Array, DiagonalHessian]:
    """Return the best constant fit, the coefficients' gradient there, and the columns' moments."""
    constant = problem.derive(_without_columns)
    # It is so exact that the error of the gradient is well within `_TOP_MARGIN`.
    found = descend(constant, Task(task.rule, tol=1e-9), History(constant))
    level, loss = found.theta[-1], found.objective.loss
    gradient, sums = problem.scan(_null_sums, level, loss, problem.centre)
    columns = DiagonalHessian.of(sums, problem.centre).of_model(problem.fit_intercept)
    null = Guess(np.append(np.zeros(problem.d), level), found.delta)
    return null, gradient[:-1] - columns.mean * gradient[-1], columns


def _tall_end(
    sample: Problem, task: Task, alpha: float, lasso: float, variance: float, n: float
) -> float:
    """Fit at the grid's end `alpha`, and lower that while the noise calls for a weaker penalty.

    An L1 part should reach the gradient that a column of this `variance` has by chance in `n` rows.
    """
    for _ in range(_LOWERINGS):
        found = descend(sample, task._replace(penalty=task.penalty.scaled(alpha)), History(sample))
        w, squares = found.theta[:-1], found.point.totals.squares
        if found.at_floor or not 0 < _TALL_ROWS_PER_COLUMN * np.count_nonzero(w) <= n:
            break
        by_chance = (squares * variance / n) ** 0.5
        # The best ridge is near the noise's variance / (n · the mean squared nonzero coefficient).
        ridge = squares * np.count_nonzero(w) / dot(w, w) / n / _TALL_DEPTH.ridge
        lower = task.penalty.grid_ends((np.inf, ridge), (lasso, by_chance))[1]
        if lower > alpha / _WORTH_LOWERING:
            break
        alpha = lower
    return alpha


def _wide_lasso_end(
    problem: Problem, task: Task, top: float, null: Guess, variances: Array
) -> float:
    """Find a penalty a little below that at which columns enter by chance.

    Rough fits walk down towards it, each halfway in the logarithm. So none is made at a penalty so
    faint that the fit nears an exact one, which would be slow.
    """
    alpha, walk = top / _FIRST_FALL, Continuation(problem, null)
    n = max(problem.weight, problem.count)
    for _ in range(_MOST_WALKS):
        found = walk.solve(task._replace(penalty=task.penalty.scaled(alpha)))
        active = np.flatnonzero(found.theta[:-1])
        if found.at_floor or not 0 < len(active) < _MOST_ACTIVE * problem.count:
            break
        by_chance = (found.point.totals.squares * float(np.median(variances[active])) / n) ** 0.5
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


# The path
# --------


def follow_path(problem: Problem, task: Task, alphas: Array, first: Guess | None) -> Iterator[Fit]:
    """Yield a fit for each of the `alphas`, which multiply the task's penalty."""
    path = Continuation(problem, first, is_warm=True)
    for alpha in alphas.tolist():
        penalised = task._replace(penalty=task.penalty.scaled(alpha))
        # Without a penalty, categorical columns need reference levels, which `fit` gives them.
        if not alpha and problem.shape.factors:
            yield fit(problem, penalised)
            continue
        check_solver(problem, penalised)
        history = History(problem)
        yield past_ties(path.solve(penalised, history), history)


# Held-out losses
# ---------------
# Predictions are clipped, so that one bad value in X can't decide which fit wins. The scale of the
# pooled out-of-fold residuals gives all fits one threshold, so their losses can be compared.

# At most this many held-out rows set the shared threshold. They give it to under 1%.
_SCALE_ROWS = 100_000
# A prediction is clipped to `centre ± _CLIPPING_FACTOR · (spread + |y − centre|)`, where the centre
# is the median target, or 0 without an intercept. Only a bad value in X puts it so far out.
_CLIPPING_FACTOR = 10
# A path has passed its best penalty once two fits in a row have this multiple of its least loss.
_PLAINLY_WORSE = 1.003
_MOST_THRESHOLDS = 10  # In that loss, a residual counts as at most this many thresholds.


class Fold(NamedTuple):
    """The held-out rows of positive weight, and the path that was fitted without them.

    Each fit has a column of `thetas`, a threshold in `deltas` and a scale in `scales`.
    """

    rows: Array
    thetas: Array
    deltas: Array
    scales: Array

    def predictions(self, problem: Problem, every: int = 1) -> Iterator[tuple[Array, Array, Array]]:
        """Yield predictions (a row for each fit), targets and weights, in batches.

        One row in `every` is used.
        """
        data = problem.local
        values_per_row = data.X.stored // data.X.n + self.thetas.shape[1]
        batch_rows = max(BLOCK_VALUES // values_per_row, 1)
        centre = problem.median_target if problem.fit_intercept else 0.0
        spread = problem.target_spread + abs(problem.median_target - centre)
        for start in range(0, len(self.rows), batch_rows * every):
            X, y, weights, _ = data.take(self.rows[start : start + batch_rows * every : every])
            farthest = _CLIPPING_FACTOR * (spread + np.abs(y - centre))
            fitted = np.clip(X.matmat(self.thetas).T, centre - farthest, centre + farthest)
            yield np.ascontiguousarray(fitted), y, np.ones(len(y)) if weights is None else weights

    def first(self, count: int) -> "Fold":
        return Fold(self.rows, self.thetas[:, :count], self.deltas[:count], self.scales[:count])


def _all_residuals(_block: Block, r: Array) -> list[Array]:
    return [r]


def until_past_best(fits: Iterable[Fit], held_out: Array, weights: Array | None) -> Iterator[Fit]:
    """Yield a path's fits until their loss on the `held_out` rows has plainly risen.

    Those rows have no weight in a fit, so their residuals come with its own.
    """
    losses: list[float] = []
    delta = 0.0
    for found in fits:
        yield found
        delta = delta or found.delta  # All fits are judged at the first threshold.
        r = np.concatenate(found.point.sum(_all_residuals))[held_out]
        values = Huber(-delta, delta).value(
            r.clip(-_MOST_THRESHOLDS * delta, _MOST_THRESHOLDS * delta)
        )
        losses.append(np.average(values, weights=None if weights is None else weights[held_out]))
        if min(losses[-2:]) > _PLAINLY_WORSE * min(losses):
            return


def shared_scale(problem: Problem, folds: list[Fold]) -> float:
    """For each fit, estimate σ from the median absolute residual over all folds.

    Return the smallest positive estimate, or 0 if there is none.
    """
    every = sum(len(fold.rows) for fold in folds) // _SCALE_ROWS + 1
    batches = [batch for fold in folds for batch in fold.predictions(problem, every)]
    fitted, y, weights = (np.concatenate(parts, axis=-1) for parts in zip(*batches, strict=True))
    medians = [weighted_median(np.abs(row - y), weights) for row in fitted]
    return min((median for median in medians if median > 0), default=0.0) / GAUSSIAN_MAD


def held_out_loss(problem: Problem, fold: Fold, loss: Loss) -> tuple[Array, Array]:
    """Return each fit's mean loss, and its difference from the last fit's. The differences are
    taken row by row, so that a gross outlier can't round them away.
    """
    losses = np.zeros(len(fold.deltas))
    differences = np.zeros(len(fold.deltas))
    total_weight = 0.0
    for fitted, y, weights in fold.predictions(problem):
        last_residuals = fitted[-1] - y
        total_weight = total_weight + weights.sum()
        losses += [problem.kernels.total_loss(loss, weights, row - y) for row in fitted]
        differences += [
            problem.kernels.total_difference(loss, weights, last_residuals, row - fitted[-1])
            for row in fitted
        ]
    return losses / total_weight, differences / total_weight
