"""Learn from chunks of rows, with a state that doesn't grow with their number.

Each chunk is fitted together with the surrogate, a quadratic that stands in for the loss of the
earlier rows. Rows then settle: their loss is added to the surrogate, and they are dropped. The
threshold follows `sizes`, a weighted histogram of the settled rows' absolute residuals.

This file has the steps that all streams share. The rest depends on whether the surrogate has a
whole Hessian (`narrow.py`) or a diagonal (`wide.py`).
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ..._data.blocks import LocalBlocks
from ..._data.inputs import Data
from ..._kernels.arrays import Array, dot, weighted_median
from ..._kernels.loss import Loss
from ..._linalg.hessian import StoredHessian
from ..._solvers.objective import Surrogate
from ..._solvers.point import Sizes
from ..._solvers.problem import FLOOR, Problem
from ..._solvers.scale.fixed_point import MedianRule
from ..._solvers.scale.rule import GAUSSIAN_MAD, ScaleRule
from ..._solvers.solve import solve
from ..._solvers.state import State
from ..._solvers.task import Guess, Options, Task
from ..ties import scale_off_ties
from .memory import Memory, Tie, binned, count_nonzeros, stored_form, summarise

MOST_STEPS = 50  # A chunk gets at most this many Newton steps.
# With fewer rows per parameter than this, the fit may still move far, and outliers may become
# inliers.
_YOUNG_ROWS_PER_PARAMETER = 20
# In the threshold's floor, a chunk's targets count as no more than this many thresholds.
_GROSS = 1e4
# A fit's tolerance shrinks with the chunk's share of the stream's weight, down to this share.
_LEAST_SHARE = 1e-9
_SCALE_RTOL = 1e-3  # The running scale is found to this share, like that of `fit`.


def with_rows(tie: Tie, weight: float, data: Data) -> Tie:
    """Add the targets of `data` to a tie of earlier rows, which have this total `weight`."""
    weights = np.ones(len(data.y)) if data.weights is None else data.weights
    total, is_tied = weight + weights.sum(), data.y == tie.value
    sizes = np.append(tie.sizes[0], np.abs(data.y - tie.value))
    shares = np.append(tie.sizes[1] * weight, weights * ~is_tied) / total
    return Tie(
        tie.value, (tie.share * weight + dot(weights, is_tied)) / total, binned(sizes, shares)
    )


class Stream(NamedTuple):
    """Holds a stream's state as a chunk arrives, and the task of fitting that chunk."""

    memory: Memory
    delta: float  # the threshold, or 0 before the first chunk
    at_floor: bool  # whether the threshold is the least one that is allowed
    task: Task  # the task of the chunk alone

    def joined(self, data: Data) -> "Stream":
        """Return the stream with a task over `data`, weighted by its share of all rows so far."""
        old = self.task.problem
        memory = self.memory.beside(len(data.y) if data.weights is None else data.weights.sum())
        cap = self.delta / FLOOR if self.at_floor else self.delta * _GROSS
        blocks = LocalBlocks(data, old.blocks.pool)
        problem = Problem(
            blocks, old.fit_intercept, old.pinned, memory.weight, cap if memory.weight else np.inf
        )
        return self._replace(memory=memory, task=self.task._replace(problem=problem))

    @property
    def share(self) -> float:
        """The settled rows' share of the whole weight."""
        return self.memory.weight / self.task.problem.weight

    @property
    def past(self) -> Surrogate:
        """The settled rows' share of the loss."""
        theta, gradient, hessian = self.memory.past
        return Surrogate(theta, gradient * self.share, stored_form(hessian).scaled(self.share))

    def running_rule(self, sizes: Sizes) -> ScaleRule:
        """Return a rule that pools new residuals with `sizes`, unless the threshold is fixed."""
        rule = self.task.rule
        return MedianRule(rule.ratio * GAUSSIAN_MAD, sizes) if rule.ratio else rule

    def solve(self, rule: ScaleRule, past: Surrogate, tol: float) -> State:
        """Minimise the loss of the task's rows together with the surrogate `past`."""
        problem, penalty = self.task.problem, self.task.penalty
        sizes = self.memory.sizes
        # The tolerance is relative to at least the chunk's share of a typical squared residual.
        typical = (
            min(weighted_median(*sizes), rule.first(problem, past.theta, self.delta))
            if self.share
            else 0.0
        )
        unit = max(1 - self.share, _LEAST_SHARE) * typical**2
        options = Options("newton", tol=tol, max_iter=MOST_STEPS)
        task = Task(problem, rule, penalty, options, (past,), unit)
        theta = np.append(
            penalty.project(past.theta[:-1]), past.theta[-1] if problem.fit_intercept else 0.0
        )
        return solve(task, Guess(theta, self.delta))

    def drift(self, theta: Array) -> tuple[float, Array]:
        """Return how far the settled rows' residuals have moved at `theta`, and half its gradient.

        The measure is the curvature-weighted mean square of the moves, as a share of all rows.
        """
        memory, past = self.memory, self.past
        move = theta - past.theta
        slope = self.share * memory.drift_gradient
        product = past.hessian.matvec(move)
        return max(self.share * memory.drift + dot(move, 2 * slope + product), 0.0), slope + product

    def settled(
        self, theta: Array, loss: Loss, data: Data, gradient: Array, sizes: Sizes
    ) -> Memory:
        """Return the memory with the rows of `data` added to its surrogate and its histogram.

        `gradient` and `sizes` are those of the rows that settled earlier.
        """
        memory, problem = self.memory, self.task.problem
        blocks = LocalBlocks(data, problem.blocks.pool)
        both = Problem(blocks, problem.fit_intercept, earlier_weight=memory.weight)
        rows = memory.rows + both.count
        # This turns shares of the task's total weight into shares of the settled rows' weight.
        growth = problem.weight / both.weight
        # Early outliers may yet become inliers, so they keep more of their curvature.
        outlier_curvature = min(1.0, _YOUNG_ROWS_PER_PARAMETER * (problem.d + 1) / rows)
        new = summarise(both, theta, loss, outlier_curvature)
        earlier = self.past.hessian
        assert isinstance(earlier, StoredHessian)
        gradient = new.gradient + growth * gradient
        past = Surrogate(theta, gradient, new.hessian + earlier.scaled(growth))
        absolute_residuals = np.abs(data.X.predict(theta[:-1], theta[-1], blocks.pool) - data.y)
        weights = np.ones(len(absolute_residuals)) if data.weights is None else data.weights
        is_inlier = (weights > 0) & (loss.curvature(absolute_residuals) > 0)
        weights = np.append(sizes[1] * growth, weights / both.weight)
        drift, slope = self.drift(theta)
        sizes = binned(np.append(sizes[0], absolute_residuals), weights / weights.sum())
        return replace(
            memory,
            weight=both.weight,
            rows=rows,
            past=past,
            drift=drift * growth,
            drift_gradient=slope * growth,
            sizes=sizes,
            tie=memory.tie and with_rows(memory.tie, memory.weight, data),
            seen=memory.seen + count_nonzeros(data.X, is_inlier),
        )

    def update(self, state: State, memory: Memory, sizes: Sizes, far: bool = False) -> "Update":
        """Report a chunk's result, with the threshold and scale from the pooled median |r|."""
        problem, rule, theta = self.task.problem, self.task.rule, state.theta
        residuals = state.point
        median = residuals.median(_SCALE_RTOL, sizes if len(sizes[0]) else None)
        delta = state.delta
        scale = median / GAUSSIAN_MAD
        inexact, tie = False, None
        if rule.ratio:
            delta = problem.floored(rule.ratio * median, theta)
            scale = scale if delta == rule.ratio * median else 0.0
            young = self.memory.rows + problem.count <= _YOUNG_ROWS_PER_PARAMETER * (problem.d + 1)
            inexact = not (scale or young or residuals.is_exact_fit())
            # The rule of ties counts shares of this task's rows alone.
            alone = replace(problem, earlier_weight=0.0)
            if not scale and scale_off_ties(alone, state._replace(at_floor=True)):
                tie = Tie(alone.median_target, 1.0, (np.empty(0), np.empty(0)))
        floor = problem.floored(0.0, theta)
        return Update(memory, delta, scale, floor, inexact, far, state.n_iter, tie)


class Update(NamedTuple):
    """Holds a stream's state after a chunk, and what the estimator reports of it."""

    memory: Memory
    delta: float
    scale: float  # 0 at the threshold's floor
    floor: float  # the least threshold that is allowed
    inexact: bool  # whether the threshold is at its floor although some rows aren't fitted exactly
    far: bool  # whether the chunks show the fit to be far from the optimum
    steps: int
    tie: Tie | None  # the tie that has just taken the threshold to its floor, if one has
