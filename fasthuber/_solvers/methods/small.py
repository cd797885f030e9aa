"""Fit Huber's loss in one kernel call, for rows that fit in the cache.

The kernel, `fit_small`, runs Newton's method in the coefficients and the threshold together. This
file packs a dense, centred copy of the data for it, and turns its result into a `State`.
"""

import numpy as np

from ..._kernels.arrays import Array, dot
from ..._kernels.operands import SmallOptions
from ..._linalg.hessian import FullHessian
from ..objective import Surrogate
from ..point import Point
from ..scale.rule import ScaleRule
from ..state import State
from ..task import Goal, threshold_rtol
from .solver import Solver

# Data counts as small up to this many values, whose dense copy takes 8 MB.
MOST_SMALL_VALUES = 1 << 20
# The C library keeps freed memory of up to twice the largest block that it has seen. A block with
# room for NumPy's temporary vectors thus saves them page faults, which cost a third of a fit.
_SPARE_VECTORS = 20
_MOST_STEPS = 40  # This is a generous guard: a fit nearly always needs under 10 steps.
# People compare fits of up to this many rows with other programs', digit by digit. So those go on
# to the square of `tol`, which costs about one more step.
_COMPARED_ROWS = 2000
_COMPARED_TOL = 1e-16  # Rounding allows no smaller excess than this.


def small_options(
    rule: ScaleRule, ridge: float, tol: float, max_iter: int, delta: float = 0.0
) -> SmallOptions:
    steps = min(max_iter, _MOST_STEPS)
    return SmallOptions(
        rule.fixed or float(delta), rule.ratio or 0.0, float(ridge), tol, threshold_rtol(tol), steps
    )


class SmallNewton(Solver):
    """The whole fit runs in `start`. If that can't prove its result, the next solver takes over."""

    name = "newton"

    def start(self, theta: Array, goal: Goal, near: bool) -> State:
        problem, tol = self.problem, self.options.tol
        if self.options.certified and problem.count <= _COMPARED_ROWS:
            tol = min(tol, max(tol**2, _COMPARED_TOL))
        ridge, delta = goal.objective.penalty.curvature, goal.objective.delta
        options = small_options(self.task.rule, ridge, tol, self.options.max_iter, delta)
        # The kernel works on centred columns and targets.
        centre, offset = np.zeros(problem.d), 0.0
        if problem.fit_intercept:
            centre, offset = problem.centre, problem.median_target
        columns, y, shares = self._pack(centre, offset)
        centred_theta = np.append(theta[:-1], theta[-1] - offset + dot(centre, theta[:-1]))
        fit = problem.kernels.fit_small(columns, y, shares, options, centred_theta)
        problem.blocks.passes += fit.steps + 1
        # Undo the centring. A column that is all zeros once centred gets a coefficient of 0.
        if fit.steps:
            w = fit.theta[:-1] * columns[:-1].any(axis=1)
            theta = np.append(w, fit.theta[-1] - dot(centre, w) + offset)
        objective = self.task.goal(fit.delta if fit.gap < np.inf else delta).objective
        sums, abs_residuals = problem.kernels.evaluate(objective.loss, shares, fit.residuals, None)
        point = Point(
            problem, theta, sums, problem.kernels.distribution(abs_residuals, shares, 0.0, np.inf)
        )
        model = None
        if fit.proved and problem.fit_intercept:
            gradient = fit.gradient + np.append(centre * fit.gradient[-1], 0.0)
            model = Surrogate(theta, gradient, FullHessian.of(fit.gram, centre))
        bound = fit.gap if fit.proved else np.inf
        # `failed` says only that another call would not help. The fit may well have converged.
        return State(objective, point, fit.steps, fit.gap, bound, failed=True, model=model)

    def step(self, last: State, goal: Goal) -> State:
        return self.start(last.theta, goal, near=True)

    def _pack(self, centre: Array, offset: float) -> tuple[Array, Array, Array]:
        """Return the transposed, centred X with a last row for the intercept, y and the weights."""
        problem = self.problem
        assert problem.blocks.local
        X, y, weights = problem.blocks.local
        columns = np.empty((X.d + 1 + _SPARE_VECTORS, X.n))[: X.d + 1]
        np.subtract(X.toarray().T, centre[:, None], out=columns[:-1])
        columns[-1] = problem.fit_intercept
        extents = np.maximum(columns[:-1].max(axis=1), -columns[:-1].min(axis=1))
        problem.blocks.check(extents + np.abs(centre))
        return (
            columns,
            y - offset,
            np.full(X.n, 1 / X.n) if weights is None else weights / problem.weight,
        )
