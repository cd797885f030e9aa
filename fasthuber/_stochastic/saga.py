"""Fit by SAGA or by averaged SGD, with scaled columns and step sizes that they set themselves.

SAGA (Defazio, Bach and Lacoste-Julien, 2014) remembers each row's last gradient, and uses it to
cancel the noise of that row's next step. Averaged SGD (Polyak and Juditsky, 1992) remembers none,
and averages its iterates instead. Both run on the same kernel.
"""

import numpy as np

from .._data.blocks import Block
from .._kernels.arrays import Array, dot
from .._linalg.penalty import Penalty
from .._solvers.newton import measure
from .._solvers.state import Objective, State
from .._solvers.task import Goal
from .epochs import CALL_ROWS, Stochastic
from .samplers import sampler_for

# The step size is this share of one over the largest curvature that a step can meet. Theory proves
# convergence for a third, and a half works in practice.
_STEP_SHARE = 0.5
_POWER_STEPS = 12  # This many power iterations find the largest eigenvalue to a few percent.
_EPOCHS_WITHOUT_GAIN = 20  # After this many epochs with no new best objective, the step is halved.
# One failed proof makes the gap's estimate at most this many times more cautious.
_CALIBRATION_GROWTH = 30
_SNAPSHOTS = 64  # SGD takes its mean over this many iterates in each epoch.
_LEAST_STRETCH = 32  # At least this many rows lie between those iterates.
_SLOWING_ROWS = 16  # After this many rows for each parameter, SGD's step has fallen by √2.
# An iterate's weight in the mean grows with time, to the power of one less than this.
_AVERAGING_POWER = 4
_RESTART_FACTOR = 4  # A threshold that changes by this factor makes the mean start afresh.


def _presence(block: Block, weights: Array) -> Array:
    return block.X.presence(weights[block.part])


def _normal_matvec(block: Block, theta: Array) -> Array:
    return block.X.normal_matvec(block.weights, theta)


class Saga(Stochastic):
    name = "saga"
    _remember = 1.0  # The kernel remembers the rows' gradients at 1, and forgets them at 0.

    def start(self, theta: Array, goal: Goal, near: bool) -> State:
        state = super().start(theta, goal, near)
        self._batch = min(self.task.batch_size, self.X.n)
        self._mean_gradient = np.zeros_like(self.w)
        self._calibration = 1.0  # what the gap has lately been, over its optimistic estimate
        self._best_value, self._epochs_since_best = np.inf, 0
        self._delta = 0.0
        return state

    def _prepare(self, penalty: Penalty) -> None:
        """Choose each column's scale, each row's chance of being drawn, and the step size."""
        problem, n = self.problem, self.X.n
        weights = self.table[:, self.kernels.saga.WEIGHT].copy()
        # A column's scale is the root of its frequency, over its mean square plus the ridge.
        squares = np.where(self.usable, self.squares, 1.0)
        frequency = np.minimum(problem.level_weights * (1 + penalty.curvature / squares), 1.0)
        scales = self.usable * np.sqrt(frequency) / (squares + penalty.curvature)
        scales = np.append(scales, float(problem.fit_intercept))
        # A row's importance is its own curvature plus the mean curvature, so none is neglected.
        constants = self.row_constants(scales)
        has_weight = weights > 0
        importance = constants + has_weight * (constants.sum() / has_weight.sum())
        seed = self.task.seed + self.epochs
        self._sampler = sampler_for(self.task.sampling, importance, seed, self.X)
        factors = self._sampler.factors()  # 1 / (n · the row's chance of being drawn)
        self.table[:, self.kernels.saga.FACTOR] = factors * weights * n
        # A column's rarity is one over the chance that a drawn row stores it.
        column_chances = problem.sum(
            _presence, np.divide(1 / n, factors, np.zeros(n), where=factors > 0)
        )
        rarity = np.divide(1, column_chances, out=np.zeros(self.X.d), where=column_chances > 0)
        # The steepest row limits a small batch's step, and the whole Hessian a large batch's.
        row_curvature = float((constants * factors).max()) * n or 1.0
        full_curvature = self._largest_curvature(scales) if self._batch > 1 else 0.0
        self._step = _STEP_SHARE / (row_curvature / self._batch + full_curvature)
        self._iterate = self.kernels.saga.Iterate(
            self.w, self._mean_gradient, scales, rarity, np.empty(self._batch)
        )
        self.penalty = penalty

    def _largest_curvature(self, scales: Array) -> float:
        """Estimate the scaled Hessian's largest eigenvalue by power iteration."""
        vector = np.random.default_rng(0).standard_normal(len(scales)) * np.sqrt(scales)
        for _ in range(_POWER_STEPS):
            product = self.problem.scan(_normal_matvec, self.uncentred(vector))
            product[:-1] -= self.centre * product[-1]
            eigenvalue = dot(product, scales * product) ** 0.5
            vector = scales * product / (eigenvalue or 1.0)
        return eigenvalue

    def _run(self, rows: Array, step: float, objective: Objective) -> None:
        rule = self.kernels.saga.Rule(
            step, objective.loss, objective.penalty.prox, self._batch, self._remember
        )
        self.kernels.saga.take_steps(
            self.X.rows, self.kernel_centre, self.table, rows, rule, self._iterate
        )

    def _epoch(self, objective: Objective) -> Array:
        if self._epochs_since_best >= _EPOCHS_WITHOUT_GAIN:
            # The usual step can be too long, as where rows come in storage order.
            self._step = self._step / 2
            self._best_value, self._epochs_since_best = np.inf, 0
        self._sampler.next_epoch()
        for rows in self.stretches(self._sampler, CALL_ROWS, self._batch):
            self._run(rows, self._step, objective)
        return self.w

    def step(self, last: State, goal: Goal) -> State:
        objective = goal.objective
        if objective.penalty != self.penalty:
            self._prepare(objective.penalty)
        point = self.evaluate(self._epoch(objective), goal)
        bound, self._optimistic_gap = self.gaps(objective, point, None)
        value = objective.value(point.theta, point.totals.loss)
        improved = value <= self._best_value or objective.delta != self._delta
        if improved:
            self._best_value, self._epochs_since_best = value, 0
        else:
            self._epochs_since_best += 1
        self._delta = objective.delta
        estimate = min(self._calibration * self._optimistic_gap, bound)
        return State(objective, point, 1, estimate, bound, model=self.model(objective, point))

    def certify(self, state: State, goal: Goal) -> None:
        """Tighten the bound with Newton's dual values, and recalibrate the estimate by it."""
        if state.bound <= goal.gap or not state.iterations:
            return
        bound = min(measure(self.problem, self.task, state.theta, goal).bound, state.bound)
        if self._optimistic_gap > 0:
            most = _CALIBRATION_GROWTH * self._calibration
            self._calibration = min(max(bound / self._optimistic_gap, 1.0), most)
        state.estimate = state.bound = bound


class AveragedSgd(Saga):
    """The step falls as one over the root of time, and later iterates weigh more in the mean."""

    name = "sgd"
    _remember = 0.0

    def _prepare(self, penalty: Penalty) -> None:
        super()._prepare(penalty)
        self._delta_at_restart = 0.0  # the threshold when the mean began

    def _epoch(self, objective: Objective) -> Array:
        X, delta = self.X, objective.delta
        rows_per_snapshot = X.d * X.n // (X.stored + X.n)  # rows that cost as much as a snapshot
        if (
            not self._delta_at_restart / _RESTART_FACTOR
            < delta
            < _RESTART_FACTOR * self._delta_at_restart
        ):
            self._average = self.w.copy()
            self._delta_at_restart = delta
            self._rows, self._snapshots = 0, 0
        stretch_length = max(X.n // _SNAPSHOTS, _LEAST_STRETCH, rows_per_snapshot)
        self._sampler.next_epoch()
        for rows in self.stretches(self._sampler, stretch_length, self._batch):
            slowing = 1 + self._rows / (_SLOWING_ROWS * (X.d + 1 + self._batch))
            self._run(rows, self._step / _STEP_SHARE / slowing**0.5, objective)
            self._rows += len(rows)
            self._snapshots += 1
            share = _AVERAGING_POWER / (self._snapshots + _AVERAGING_POWER - 1)
            self._average += (self.w - self._average) * share
        return self._average
