"""SAGA (Defazio, Bach and Lacoste-Julien, 2014) and averaged SGD (Polyak and Juditsky, 1992),
with scaled columns and steps that they set themselves.
"""

from typing import Any

import numpy as np

from ..._data.blocks import Block
from ..._data.sampling import sampler_for
from ..._kernels.arrays import Array, dot
from ..._linalg.penalty import Penalty
from ..objective import Objective
from ..state import State
from ..task import Goal
from .newton import measure
from .stochastic import CALL_ROWS, Stochastic

# The step is this share of one over the smoothness. Theory proves a third, and this works in
# practice.
_STEP = 0.5
_POWER_STEPS = 12  # This many power iterations find the largest eigenvalue to a few percent.
_EPOCHS_WITHOUT_GAIN = 20  # After this many epochs with no new best objective, the step is halved.
# One failed proof makes the gap's estimate at most this many times more cautious.
_CALIBRATION_GROWTH = 30
_SNAPSHOTS = 64  # SGD takes its mean over this many iterates in each epoch.
_LEAST_STRETCH = 32  # At least this many rows lie between those iterates.
_SLOWING_ROWS = 16  # After this many rows for each parameter, SGD's step has fallen by √2.
# An iterate's weight in the mean grows with time, to the power of one less than this.
_AVERAGING = 4
_NEW_OBJECTIVE = 4  # A threshold that changes by this factor makes the mean start afresh.


def _presence(block: Block, _: Any, weights: Array) -> Array:
    return block.X.presence(weights[block.part])


def _normal_matvec(block: Block, _: Any, theta: Array) -> Array:
    return block.X.normal_matvec(block.weights, theta)


class Saga(Stochastic):
    name = "saga"
    _remember = 1.0

    def start(self, theta: Array, goal: Goal, near: bool) -> State:
        state = super().start(theta, goal, near)
        self._batch = min(self.options.batch_size, self.X.n)
        self._mean = np.zeros_like(self.w)
        self._calibration = 1.0  # what the gap has lately been, over its optimistic estimate
        self._best, self._waited, self._delta = np.inf, 0, 0.0
        return state

    def _prepare(self, penalty: Penalty) -> None:
        """A column's step is one over its mean square, times the root of its frequency."""
        problem, weights, n = self.problem, self.table[:, self.kernels.saga.WEIGHT].copy(), self.X.n
        squares = np.where(self.usable, self.squares, 1.0)
        often = np.minimum(problem.level_weights * (1 + penalty.curvature / squares), 1.0)
        scales = self.usable * np.sqrt(often) / (squares + penalty.curvature)
        scales = np.append(scales, float(problem.fit_intercept))
        constants, live = self.row_constants(scales), weights > 0
        importance = constants + live * (constants.sum() / live.sum())
        seed = self.options.seed + self.epochs
        self._sampler = sampler_for(self.options.sampling, importance, seed, self.X)
        factors = self._sampler.factors()  # 1 / (n P)
        self.table[:, self.kernels.saga.FACTOR] = factors * weights * n
        chances = problem.sum(_presence, np.divide(1 / n, factors, np.zeros(n), where=factors > 0))
        rarity = np.divide(1, chances, out=np.zeros(self.X.d), where=chances > 0)
        one = float((constants * factors).max()) * n or 1.0
        whole = self._largest_curvature(scales) if self._batch > 1 else 0.0
        self._step = _STEP / (one / self._batch + whole)
        self._now = self.kernels.saga.Iterate(
            self.w, self._mean, scales, rarity, np.empty(self._batch)
        )
        self.penalty = penalty

    def _largest_curvature(self, scales: Array) -> float:
        """Estimate the Hessian's largest eigenvalue by power iteration. It limits the step of a
        large batch.
        """
        vector = np.random.default_rng(0).standard_normal(len(scales)) * np.sqrt(scales)
        for _ in range(_POWER_STEPS):
            out = self.problem.scan(_normal_matvec, self.uncentred(vector))
            out[:-1] -= self.centre * out[-1]
            size = dot(out, scales * out) ** 0.5
            vector = scales * out / (size or 1.0)
        return size

    def _run(self, rows: Array, step: float, objective: Objective) -> None:
        rule = self.kernels.saga.Rule(
            step, objective.loss, objective.penalty.prox, self._batch, self._remember
        )
        self.kernels.saga.take_steps(
            self.X.rows, self.kernel_centre, self.table, rows, rule, self._now
        )

    def _epoch(self, objective: Objective) -> Array:
        if self._waited >= _EPOCHS_WITHOUT_GAIN:
            # The usual step can be too long, as where rows come in storage order.
            self._step, self._waited, self._best = self._step / 2, 0, np.inf
        for rows in self.stretches(self._sampler, CALL_ROWS, self._batch):
            self._run(rows, self._step, objective)
        return self.w

    def step(self, last: State, goal: Goal) -> State:
        objective = goal.objective
        if objective.penalty != self.penalty:
            self._prepare(objective.penalty)
        point = self.evaluate(self._epoch(objective), goal)
        bound, self._optimistic = self.gaps(objective, point, None)
        value = objective.value(point.theta, point.loss)
        improved = value <= self._best or objective.delta != self._delta
        self._best, self._waited = (value, 0) if improved else (self._best, self._waited + 1)
        self._delta = objective.delta
        estimate = min(self._calibration * self._optimistic, bound)
        return State(objective, point, 1, estimate, bound, model=self.model(objective, point))

    def certify(self, state: State, goal: Goal) -> State:
        if state.bound <= goal.gap or not state.iterations:
            return state
        bound = min(measure(self.task, state.theta, goal).bound, state.bound)
        if self._optimistic > 0:
            most = _CALIBRATION_GROWTH * self._calibration
            self._calibration = min(max(bound / self._optimistic, 1.0), most)
        return state._replace(estimate=bound, bound=bound)


class AveragedSgd(Saga):
    """The step falls as one over the root of time, and later iterates weigh more in the mean."""

    name = "sgd"
    _remember = 0.0

    def _prepare(self, penalty: Penalty) -> None:
        super()._prepare(penalty)
        self._begun = 0.0  # the threshold when the mean began

    def _epoch(self, objective: Objective) -> Array:
        X, delta = self.X, objective.delta
        cheap = X.d * X.n // (X.stored + X.n)  # rows that cost as much as a snapshot
        if not self._begun / _NEW_OBJECTIVE < delta < _NEW_OBJECTIVE * self._begun:
            self._average, self._begun, self._rows, self._snapshots = self.w.copy(), delta, 0, 0
        size = max(X.n // _SNAPSHOTS, _LEAST_STRETCH, cheap)
        for rows in self.stretches(self._sampler, size, self._batch):
            slowing = 1 + self._rows / (_SLOWING_ROWS * (X.d + 1 + self._batch))
            self._run(rows, self._step / _STEP / slowing**0.5, objective)
            self._rows, self._snapshots = self._rows + len(rows), self._snapshots + 1
            share = _AVERAGING / (self._snapshots + _AVERAGING - 1)
            self._average += (self.w - self._average) * share
        return self._average
