"""Fit a ridge by stochastic dual coordinate ascent (Shalev-Shwartz and Zhang, 2013).

Each row has a dual value, and a step improves one of them. The method needs no step size, and its
duality gap is cheap to compute.

Its speed falls as `‖x‖²/(alpha·n)` grows, for `n` rows `x` and a ridge `alpha`, and the intercept
has no penalty at all. So the intercept and the columns of largest mean square get a proximal term:
an extra ridge, whose centre follows them from epoch to epoch. That changes the speed, and not the
answer.
"""

import numpy as np

from ..._data.sampling import RowOrder, Sweeps, sampler_for
from ..._kernels.arrays import Array, dot
from ..._linalg.penalty import Penalty
from ..monitor import Patience
from ..state import State
from ..task import Goal, Task
from .newton import measure
from .stochastic import CALL_ROWS, Stochastic

# A proximal term tops up each column's ridge to a share of its mean square. That share is a row's
# number of stored values over the number of rows, raised to this if it is smaller.
_LEAST_CONVEXITY_SHARE = 5e-3
# Raising it to `_LEAST_CONVEXITY_SHARE` may multiply the share by at most this factor.
_MOST_ROW_SHARES = 50
_OVERRELAXATION = 1.3  # Each step is lengthened by this factor. Any value below 2 still ascends.
_EPOCHS_PER_STEP = 2  # The residuals cost a pass, so they are computed only after this many epochs.
# Near the end, where progress can be predicted, one step may run up to this many epochs.
_MOST_EPOCHS = 5
_STEADY_RATE = 0.1  # If the gap's logarithm falls by less in an epoch, its rate predicts nothing.
_FAINT_RIDGE = 1e-12  # A ridge below this share of a column's variance gives no tight gap.
# The ratio of the gap to its rows' part falls in time, so only this power of the last one is
# expected.
_CALIBRATION_POWER = 0.8
_MOST_CALIBRATION = 1e6  # A larger ratio would postpone the next proof for too long.
# The trial and the budget are in epochs. `Newton` costs about as much as the budget.
_PATIENCE = Patience(trial=13, budget=150)
_TINY = 1e-300  # It keeps a logarithm finite.


class Sdca(Stochastic):
    name = "sdca"
    _convexity: Array  # the strong convexity of each column: the penalty's, and the proximal term's
    _proximal: Array  # the proximal term's part of that

    def __init__(self, task: Task) -> None:
        super().__init__(task)
        self._chosen_by_user = task.options.solver == self.name
        if not self._chosen_by_user:
            self.patience = _PATIENCE

    def start(self, theta: Array, goal: Goal, near: bool) -> State:
        state = super().start(theta, goal, near)
        self._proximal_centre = self.w.copy()
        self._calibration = 1.0  # what the gap has lately been, over the rows' part of it
        self._log_gap, self._rate = np.inf, 0.0  # the rows' log gap, and its fall an epoch
        return state

    def take_over(self, theta: Array, goal: Goal, near: bool) -> State:
        """Start from zero coefficients, and keep only the mean of the fit.

        L-BFGS leaves an error along collinear columns, which the proximal term would remove far
        more slowly than it learns everything from nothing.
        """
        mean_fit = theta[-1] + dot(self.columns.mean, theta[:-1])
        return self.start(np.append(np.zeros(self.problem.d), mean_fit), goal, False)

    def _prepare(self, penalty: Penalty) -> None:
        """Set the proximal terms and the rows' rates for a new penalty, keeping the dual values."""
        X, table = self.X, self.table
        # `descent` is minus the sum of the rows, each times its weight and its dual value.
        descent = np.zeros_like(self.w)
        if self.penalty:
            descent = self._convexity * self.w - self._proximal * self._proximal_centre
        has_weight = table[:, self.kernels.sdca.WEIGHT] > 0
        share = (X.stored / X.n + 1) / int(np.count_nonzero(has_weight))
        share = min(max(share, _LEAST_CONVEXITY_SHARE), _MOST_ROW_SHARES * share, 1.0)
        ridge = np.append(np.full(X.d, penalty.curvature), 0.0)
        self._convexity = np.maximum(ridge, share * np.append(self.squares, 1.0))
        self._proximal = self._convexity - ridge
        scales = np.append(self.usable, self.problem.fit_intercept) / self._convexity
        w = (descent + self._proximal * self._proximal_centre) * scales
        # A sparse row finds a column's two values in one cache line; a dense one wants vectors.
        self.w, self._scales = np.array([w, scales], order="F" if X.is_sparse else "C")
        constants = self.row_constants(scales) + 1
        table[:, self.kernels.sdca.RATE] = _OVERRELAXATION / constants
        self._order = self._row_order(constants * has_weight)
        self.penalty = penalty

    def _row_order(self, importance: Array) -> RowOrder:
        """Unless the caller chose this solver, rows come in runs of neighbours, which is faster."""
        seed = self.options.seed + self.epochs
        if self._chosen_by_user:
            return sampler_for(self.options.sampling, importance, seed, self.X)
        return Sweeps(importance, seed)

    def step(self, last: State, goal: Goal) -> State:
        objective = goal.objective
        if objective.penalty != self.penalty:
            self._prepare(objective.penalty)
        epochs = min(self._epochs_to_go(goal), goal.most_iterations)
        for _ in range(epochs):
            # The proximal centre moves to `w`, which shifts `w` in turn. Before the first epoch it
            # stays where it was.
            moved = self.w - self._proximal_centre
            self._proximal_centre = self.w.copy()
            if self.epochs:
                self.w += self._proximal * self._scales * moved
            else:
                self._proximal_centre -= moved
            for rows in self.stretches(self._order, CALL_ROWS):
                arrays = self.kernel_centre, self._scales, self.table, rows
                self.kernels.sdca.take_steps(self.X.rows, *arrays, objective.loss, self.w)
        point = self.evaluate(self.w, goal, self.table[:, self.kernels.sdca.DUAL])
        self._rows_gap = point.rows_gap
        log_gap = np.log(max(self._rows_gap, _TINY))
        self._rate = (self._log_gap - log_gap) / epochs
        self._log_gap = log_gap
        estimate = self._calibration * self._rows_gap
        model = self.model(objective, point)
        return State(objective, point, epochs, estimate, model=model)

    def _epochs_to_go(self, goal: Goal) -> int:
        """Once the threshold has settled, the steady fall of the gap tells when to look again."""
        if not (goal.final and _STEADY_RATE < self._rate < np.inf and goal.gap > 0):
            return _EPOCHS_PER_STEP
        left = np.log(self._calibration) + self._log_gap - np.log(goal.gap)
        return int(np.clip(np.ceil(left / self._rate + _STEADY_RATE), 1, _MOST_EPOCHS))

    def certify(self, state: State, goal: Goal) -> State:
        """Compute the whole duality gap, and recalibrate the estimate from the rows' part by it."""
        if not state.iterations:
            return state
        bound = self.gaps(state.objective, state.point, self.table[:, self.kernels.sdca.DUAL])[0]
        faint = state.objective.penalty.curvature < _FAINT_RIDGE * self.columns.diagonal.max()
        if bound > goal.gap and faint:
            bound = min(bound, measure(self.task, state.theta, goal).bound)
        if self._rows_gap > 0:
            ratio = max(bound / self._rows_gap, 1.0)
            self._calibration = min(ratio**_CALIBRATION_POWER, _MOST_CALIBRATION)
        return state._replace(estimate=bound, bound=bound)
