"""Learning from chunks, with a state that doesn't grow.

Each chunk is fitted together with a quadratic surrogate of the earlier rows, and is then added to
it. The threshold follows a histogram of their residuals. What else is done depends on whether the
surrogate has a whole Hessian (`narrow.py`) or a diagonal (`wide.py`).
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ..._data.blocks import LocalBlocks
from ..._data.inputs import Data
from ..._kernels.arrays import Array, dot, weighted_median
from ..._linalg.hessian import StoredHessian
from ..._solvers.objective import Surrogate
from ..._solvers.point import Sizes
from ..._solvers.problem import FLOOR, Problem
from ..._solvers.scale.fixed_point import MedianRule
from ..._solvers.scale.rule import GAUSSIAN_MAD, ScaleRule
from ..._solvers.solve import solve
from ..._solvers.state import State
from ..._solvers.task import Guess, Options, Task
from .memory import Memory, binned, form_for, summarise

MOST_STEPS = 50  # A chunk gets at most this many Newton steps.
# With fewer rows than this, the fit may still move far, and outliers may become inliers.
_YOUNG_ROWS_PER_PARAMETER = 20
# In the threshold's floor, a chunk's targets count as no more than this many thresholds.
_GROSS = 1e4
# In the unit of the excess, a chunk counts as at least this share of the stream.
_LEAST_SHARE = 1e-9
_SCALE_RTOL = 1e-3  # The running scale is found to this share, like that of `fit`.


class Stream(NamedTuple):
    """The state and the options that a chunk meets."""

    memory: Memory
    delta: float  # 0 before the first chunk
    at_floor: bool
    task: Task  # the task of the chunk alone

    def joined(self, data: Data) -> "Stream":
        """Return the stream with a task over `data`, whose weights are shares of all
        rows' so far.
        """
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
        stored = form_for(len(theta) - 1).like(hessian)
        return Surrogate(theta, gradient * self.share, stored.scaled(self.share))

    def running_rule(self, sizes: Sizes) -> ScaleRule:
        rule = self.task.rule
        return MedianRule(rule.ratio * GAUSSIAN_MAD, sizes) if rule.ratio else rule

    def solve(self, rule: ScaleRule, past: Surrogate, tol: float) -> State:
        """The optimum of the task's rows together with `past`."""
        problem, penalty = self.task.problem, self.task.penalty
        sizes = self.memory.sizes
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
        """`Memory.drift` and its gradient at `theta`, as shares of all rows."""
        memory, past = self.memory, self.past
        move, slope = theta - past.theta, self.share * memory.drift_gradient
        product = past.hessian.matvec(move)
        return max(self.share * memory.drift + dot(move, 2 * slope + product), 0.0), slope + product

    def settled(self, state: State, data: Data, gradient: Array, sizes: Sizes) -> Memory:
        """The memory with `data` in it. The earlier rows have this gradient and these sizes."""
        memory, problem, theta = self.memory, self.task.problem, state.theta
        blocks = LocalBlocks(data, problem.blocks.pool)
        both = Problem(blocks, problem.fit_intercept, earlier_weight=memory.weight)
        rows, growth = memory.rows + both.count, problem.weight / both.weight
        outlier_curvature = min(1.0, _YOUNG_ROWS_PER_PARAMETER * (problem.d + 1) / rows)
        new = summarise(both, theta, state.objective.loss, outlier_curvature)
        earlier = self.past.hessian
        assert isinstance(earlier, StoredHessian)
        past = Surrogate(
            theta, new.gradient + growth * gradient, new.hessian + earlier.scaled(growth)
        )
        own = np.abs(data.X.predict(theta[:-1], theta[-1], blocks.pool) - data.y)
        weights = np.ones(len(own)) if data.weights is None else data.weights
        weights = np.append(sizes[1] * growth, weights / both.weight)
        drift, slope = self.drift(theta)
        sizes = binned(np.append(sizes[0], own), weights / weights.sum())
        return replace(
            memory,
            weight=both.weight,
            rows=rows,
            past=past,
            drift=drift * growth,
            drift_gradient=slope * growth,
            sizes=sizes,
        )

    def update(self, state: State, memory: Memory, sizes: Sizes, far: bool = False) -> "Update":
        problem, rule, theta = self.task.problem, self.task.rule, state.theta
        residuals = state.point
        middle = residuals.median(_SCALE_RTOL, sizes if len(sizes[0]) else None)
        delta, scale, inexact = state.delta, middle / GAUSSIAN_MAD, False
        if rule.ratio:
            delta = problem.floored(rule.ratio * middle, theta)
            scale = scale if delta == rule.ratio * middle else 0.0
            young = self.memory.rows + problem.count <= _YOUNG_ROWS_PER_PARAMETER * (problem.d + 1)
            inexact = not (scale or young or residuals.is_exact_fit())
        return Update(memory, delta, scale, problem.floored(0.0, theta), inexact, far, state.n_iter)


class Update(NamedTuple):
    memory: Memory
    delta: float
    scale: float  # 0 at the threshold's floor
    floor: float
    inexact: bool  # at the floor, though some rows miss
    far: bool  # from the optimum, as the chunk shows
    steps: int
