"""Dual coordinate ascent, for an L2 penalty. It needs no step size, and its gap comes cheap.

Its speed falls as `‖x‖²/(alpha·n)` grows, and the intercept has no penalty at all. So the intercept
and the heaviest columns get a proximal term, whose centre follows them from epoch to epoch. That
changes the speed, and not the answer.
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

# A column gets a proximal term where alpha is below about this share of its mean square.
_HEAVY = 5e-3
# That share is never more than this many times a row's own share of the stored values.
_MOST_HEAVY = 50
_OVERRELAXATION = 1.3  # Each step is lengthened by this factor. Any value below 2 still ascends.
_EPOCHS = 2  # The residuals cost a pass, so they are computed only after this many epochs.
_MOST_EPOCHS = 5  # Near the end, where progress can be predicted, up to this many lie between.
_STEADY_RATE = 0.1  # If the gap's logarithm falls by less in an epoch, its rate predicts nothing.
_FAINT = 1e-12  # A ridge below this share of a column's variance gives no tight gap.
# The ratio of the gap to its rows' part falls in time, so only this power of the last one is
# expected.
_CALIBRATION_POWER = 0.8
_MOST_CALIBRATION = 1e6  # A larger ratio would postpone the next proof for too long.
# These are epochs. `Newton` costs about as much as the budget.
_PATIENCE = Patience(trial=13, budget=150)
_TINY = 1e-300  # It keeps a logarithm finite.


class Sdca(Stochastic):
    name = "sdca"
    _convexity: Array  # the strong convexity of each column: the penalty's, and the proximal term's
    _proximal: Array  # the latter

    def __init__(self, task: Task) -> None:
        super().__init__(task)
        self._named = task.options.solver == self.name
        if not self._named:
            self.patience = _PATIENCE

    def start(self, theta: Array, goal: Goal, near: bool) -> State:
        state = super().start(theta, goal, near)
        self._proximal_centre = self.w.copy()
        self._calibration = 1.0  # what the gap has lately been, over the rows' part of it
        self._log_gap, self._rate = np.inf, 0.0  # the rows' log gap, and its fall an epoch
        return state

    def take_over(self, theta: Array, goal: Goal, near: bool) -> State:
        """Start from zero. L-BFGS leaves an error along collinear columns, which the proximal
        term would remove far more slowly than it learns everything from nothing.
        """
        mean_fit = theta[-1] + dot(self.columns.mean, theta[:-1])
        return self.start(np.append(np.zeros(self.problem.d), mean_fit), goal, False)

    def _prepare(self, penalty: Penalty) -> None:
        X, table = self.X, self.table
        descent = np.zeros_like(self.w)  # −Σ s ν x
        if self.penalty:
            descent = self._convexity * self.w - self._proximal * self._proximal_centre
        live = table[:, self.kernels.sdca.WEIGHT] > 0
        share = (X.stored / X.n + 1) / int(np.count_nonzero(live))
        share = min(max(share, _HEAVY), _MOST_HEAVY * share, 1.0)
        own = np.append(np.full(X.d, penalty.curvature), 0.0)
        self._convexity = np.maximum(own, share * np.append(self.squares, 1.0))
        self._proximal = self._convexity - own
        scales = np.append(self.usable, self.problem.fit_intercept) / self._convexity
        w = (descent + self._proximal * self._proximal_centre) * scales
        # A sparse row finds a column's two values in one cache line; a dense one wants vectors.
        self.w, self._scales = np.array([w, scales], order="F" if X.is_sparse else "C")
        constants = self.row_constants(scales) + 1
        table[:, self.kernels.sdca.RATE] = _OVERRELAXATION / constants
        self._order = self._row_order(constants * live)
        self.penalty = penalty

    def _row_order(self, importance: Array) -> RowOrder:
        """Unless the caller chose this solver, rows come in runs of neighbours, which is faster."""
        seed = self.options.seed + self.epochs
        if self._named:
            return sampler_for(self.options.sampling, importance, seed, self.X)
        return Sweeps(importance, seed)

    def step(self, last: State, goal: Goal) -> State:
        objective = goal.objective
        if objective.penalty != self.penalty:
            self._prepare(objective.penalty)
        epochs = min(self._epochs_to_go(goal), goal.most_iterations)
        for _ in range(epochs):
            moved, self._proximal_centre = self.w - self._proximal_centre, self.w.copy()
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
        self._log_gap, self._rate = log_gap, (self._log_gap - log_gap) / epochs
        estimate = self._calibration * self._rows_gap
        model = self.model(objective, point)
        return State(objective, point, epochs, estimate, model=model)

    def _epochs_to_go(self, goal: Goal) -> int:
        """Once the threshold has settled, the steady fall of the gap tells when to look again."""
        if not (goal.final and _STEADY_RATE < self._rate < np.inf and goal.gap > 0):
            return _EPOCHS
        left = np.log(self._calibration) + self._log_gap - np.log(goal.gap)
        return int(np.clip(np.ceil(left / self._rate + _STEADY_RATE), 1, _MOST_EPOCHS))

    def certify(self, state: State, goal: Goal) -> State:
        if not state.iterations:
            return state
        bound = self.gaps(state.objective, state.point, self.table[:, self.kernels.sdca.DUAL])[0]
        faint = state.objective.penalty.curvature < _FAINT * self.columns.diagonal.max()
        if bound > goal.gap and faint:
            bound = min(bound, measure(self.task, state.theta, goal).bound)
        if self._rows_gap > 0:
            ratio = max(bound / self._rows_gap, 1.0)
            self._calibration = min(ratio**_CALIBRATION_POWER, _MOST_CALIBRATION)
        return state._replace(estimate=bound, bound=bound)
