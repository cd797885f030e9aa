"""Dummies in an MM-estimate. They can't be outliers themselves, so a convex fit serves for them."""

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

# The search takes the cube of the columns, and with this many a clean start is very unlikely.
MOST_NUMERIC = 200
_ROUGH = Options("newton", tol=1e-3, max_iter=30)
# A threshold of this share of the scale makes a Huber fit nearly one of medians.
_NEAR_MEDIAN = 0.3
_GREATEST_LOSS = 1 / 6  # This is the greatest bisquare loss at a threshold of 1.
_LOST = 0.75  # A level whose mean loss is this share of the greatest ignores most of its rows.
# A level that gains less than this share of the greatest loss is still in the same local minimum.
_WORTHWHILE = 0.1


def _count_others(X: Design) -> Any:
    """Count each column's values that are neither 0 nor 1."""
    return sum(X[part].count(lambda x: (x != 0) & (x != 1), 0) for part in X.chunks(0))


def _count_in_block(block: Block, _: Any) -> Array:
    return _count_others(block.X)


def numeric_columns(problem: Problem) -> Array:
    """Find the columns that are neither dummies nor levels."""
    unknown = np.ones(problem.d, bool)
    for factor in problem.shape.factors:
        unknown[factor.start : factor.stop] = False
    columns = np.flatnonzero(unknown)
    numeric = _count_others(problem.typical_rows)[columns] > 0
    if numeric.sum() <= MOST_NUMERIC and not numeric.all():
        numeric = problem.scan(_count_in_block)[columns] > 0
    if numeric.sum() > MOST_NUMERIC:
        raise ValueError(
            f"FastMMRegressor takes at most {MOST_NUMERIC} numeric columns besides categories and "
            f"dummies; X has at least {numeric.sum()}. FastHuberRegressor takes any number"
        )
    return columns[numeric]


def _retarget(block: Block, theta: Array) -> Data:
    return Data(block.X, frozen(block.y - block.X.matvec(theta[:-1], theta[-1])), block.weights)


def refit(problem: Problem, held: Array, theta: Array, scale: float) -> Array:
    """`theta`, with all but the `held` columns moved to fit the targets, nearly by
    medians. A `scale` of 0 is unknown.
    """
    rest = problem.derive(_retarget, theta).with_pinned(held)
    start = rest.constant_fit()
    delta = rest.floored(_NEAR_MEDIAN * (scale or rest.target_spread), start)
    task = Task(rest, FixedThreshold(delta), Penalty(), _ROUGH)
    return theta + solve(task, Guess(start, near=False)).theta


def _level_losses(block: Block, _: Any, theta: Array, delta: float) -> Array:
    shares = (
        Bisquare(1.0).value(np.clip(block.residuals(theta), -delta, delta) / delta) / _GREATEST_LOSS
    )
    return np.array([block.X.rmatvec(block.weights * v)[:-1] for v in (shares, 1.0)])


def _on_rows_of(block: Block, theta: Array, chosen: Array) -> Data:
    X, y, weights = _retarget(block, theta)
    own = (X.matvec(chosen * 1.0) > 0) * (1.0 if weights is None else weights)
    return Data(X, y, frozen(own))


def with_lost_levels(problem: Problem, numeric: Array, theta: Array, delta: float) -> Array | None:
    """A step that lowers the whole objective may throw a small level past its rows, which then
    have no slope to bring it back. Returns a better theta, if moving such levels gives one.
    """
    if len(numeric) == problem.d:
        return None
    before, sizes = problem.scan(_level_losses, theta, delta)
    lost = (before > _LOST * sizes) & (sizes > 0)
    lost[numeric] = False
    if not lost.any():
        return None
    rows = Problem(problem.blocks.derive(_on_rows_of, theta, lost), False)
    move = refit(rows, np.flatnonzero(~lost), np.zeros_like(theta), delta / TUNING)
    move[:-1] *= problem.scan(_level_losses, theta + move, delta)[0] < before - _WORTHWHILE * sizes
    return theta + move if move.any() else None
