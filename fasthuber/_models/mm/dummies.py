"""Tell the dummies of an MM fit from its numeric columns, and fit the dummies by Huber's loss.

A dummy holds only 0 and 1, as does each level of a categorical column. Its values can't be
outliers, so a convex loss is robust enough for it.
"""

from typing import Any

import numpy as np

from ..._data.blocks import Block
from ..._data.design import Design
from ..._data.inputs import Data
from ..._kernels.arrays import Array, frozen
from ..._kernels.loss import Bisquare
from ..._linalg.penalty import Penalty
from ..._solvers.problem import Problem
from ..._solvers.scale.m_scale import TUNING
from ..._solvers.scale.rule import FixedThreshold
from ..._solvers.solve import solve
from ..._solvers.task import Guess, Options, Task

# The search's cost grows with the cube of the numeric columns. With this many, a random start is
# also very unlikely to be free of outliers.
MOST_NUMERIC = 200
# A refit only gives a start, so its tolerance is loose.
_REFIT_OPTIONS = Options("newton", tol=1e-3, max_iter=30)
# A threshold of this share of the scale makes a Huber fit nearly one of medians.
_NEAR_MEDIAN = 0.3
_GREATEST_LOSS = 1 / 6  # This is the greatest bisquare loss at a threshold of 1.
# A level is lost if its mean loss is above this share of the greatest: most of its rows are
# rejected.
_LOST = 0.75
# A level that gains less than this share of the greatest loss is still in the same local minimum.
_WORTHWHILE = 0.1


def _count_nonbinary(X: Design) -> Any:
    """Count each column's values that are neither 0 nor 1."""
    return sum(X[part].count(lambda x: (x != 0) & (x != 1), 0) for part in X.chunks(0))


def _count_in_block(block: Block, _state: Any) -> Array:
    return _count_nonbinary(block.X)


def numeric_columns(problem: Problem) -> Array:
    """Find the columns that are neither dummies nor levels."""
    is_candidate = np.ones(problem.d, bool)
    for factor in problem.shape.factors:
        is_candidate[factor.start : factor.stop] = False
    columns = np.flatnonzero(is_candidate)
    # A sample can show that a column is numeric, but only all rows can show that it isn't.
    numeric = _count_nonbinary(problem.typical_rows)[columns] > 0
    if numeric.sum() <= MOST_NUMERIC and not numeric.all():
        numeric = problem.scan(_count_in_block)[columns] > 0
    if numeric.sum() > MOST_NUMERIC:
        raise ValueError(
            f"FastMMRegressor takes at most {MOST_NUMERIC} numeric columns besides categories and "
            f"dummies; X has at least {numeric.sum()}. FastHuberRegressor takes any number"
        )
    return columns[numeric]


def _retarget(block: Block, theta: Array) -> Data:
    """Replace the block's targets by what the fit `theta` leaves of them."""
    return Data(block.X, frozen(block.y - block.X.matvec(theta[:-1], theta[-1])), block.weights)


def refit(problem: Problem, held: Array, theta: Array, scale: float) -> Array:
    """Return `theta` with all but the `held` columns refitted, nearly by medians.

    `scale` is that of the residuals, or 0 if it is unknown.
    """
    rest = problem.derive(_retarget, theta).with_pinned(held)
    start = rest.constant_fit()
    delta = rest.floored(_NEAR_MEDIAN * (scale or rest.target_spread), start)
    task = Task(rest, FixedThreshold(delta), Penalty(), _REFIT_OPTIONS)
    return theta + solve(task, Guess(start, near=False)).theta


def _level_losses(block: Block, _state: Any, theta: Array, delta: float) -> Array:
    """Return each column's weighted loss, in units of the greatest loss, and its weight."""
    shares = (
        Bisquare(1.0).value(np.clip(block.residuals(theta), -delta, delta) / delta) / _GREATEST_LOSS
    )
    return np.array([block.X.rmatvec(block.weights * v)[:-1] for v in (shares, 1.0)])


def _on_rows_of(block: Block, theta: Array, chosen: Array) -> Data:
    """Like `_retarget`, but give weight only to the rows that are in a `chosen` level."""
    X, y, weights = _retarget(block, theta)
    chosen_weights = (X.matvec(chosen * 1.0) > 0) * (1.0 if weights is None else weights)
    return Data(X, y, frozen(chosen_weights))


def with_lost_levels(problem: Problem, numeric: Array, theta: Array, delta: float) -> Array | None:
    """Refit the levels whose rows are mostly rejected. Return the new theta if it is better.

    A step that lowers the whole objective may throw a small level past its rows, which then have no
    slope to bring it back.
    """
    if len(numeric) == problem.d:
        return None
    losses, level_weights = problem.scan(_level_losses, theta, delta)
    lost = (losses > _LOST * level_weights) & (level_weights > 0)
    lost[numeric] = False
    if not lost.any():
        return None
    rows = Problem(problem.blocks.derive(_on_rows_of, theta, lost), False)
    move = refit(rows, np.flatnonzero(~lost), np.zeros_like(theta), delta / TUNING)
    new_losses = problem.scan(_level_losses, theta + move, delta)[0]
    move[:-1] *= new_losses < losses - _WORTHWHILE * level_weights
    return theta + move if move.any() else None
