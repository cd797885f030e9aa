"""SAGA and averaged SGD, with scaled columns and steps that they set themselves."""

import numpy as np

from .._data.sampling import Sampler
from .._kernels import saga as kernels
from .._kernels.jit import Array
from .penalty import dot
from .problem import Problem
from .solver import Aim, Progress, Settings
from .stochastic import Stochastic


class Saga(Stochastic):
    name = "saga"
    _remember = 1.0

    def __init__(self, problem: Problem, theta: Array, settings: Settings, full: bool) -> None:
        super().__init__(problem, theta, settings, full)
        self._batch = min(settings.batch_size, self.X.n)
        self._mean = np.zeros_like(self.w)
        self._hope = 1.0  # what the excess has lately been, over its hopeful estimate
        self._best, self._waited, self._delta = np.inf, 0, 0.0

    def _presence(self, weights: Array) -> Array:
        return self.blocks.sum(lambda block, _: block.X.presence(weights[block.part]))

    def _prepare(self, aim: Aim) -> None:
        """A column's step is one over its mean square, times the root of its frequency."""
        weights, n = self.table[:, kernels.WEIGHT].copy(), self.X.n
        squares = np.where(self.usable, self.squares, 1.0)
        often = np.minimum(self._presence(weights) * (1 + aim.penalty.l2 / squares), 1.0)
        reach = self.usable * np.sqrt(often) / (squares + aim.penalty.l2)
        reach = np.append(reach, float(self.problem.fit_intercept))
        constants = self.row_constants(reach)
        live = weights > 0
        importance = constants + live * (constants.sum() / live.sum())
        sampler = Sampler(self.settings.sampling, importance, self.settings.seed + self.iterations)
        factors = sampler.factors()  # 1 / (n P)
        self.table[:, kernels.FACTOR] = factors * weights * n
        chances = self._presence(np.divide(1 / n, factors, out=np.zeros(n), where=factors > 0))
        rarity = np.divide(1, chances, out=np.zeros(self.X.d), where=chances > 0)
        one = float((constants * factors).max()) * n or 1.0
        whole = self._largest_curvature(weights, reach) if self._batch > 1 else 0.0
        self._step = 0.5 / (one / self._batch + whole)
        self._now = kernels.Iterate(self.w, self._mean, reach, rarity, np.empty(self._batch))
        self._sampler, self.penalty = sampler, aim.penalty

    def _largest_curvature(self, weights: Array, reach: Array) -> float:
        """By power iteration. It limits the step of a large batch."""
        vector = np.random.default_rng(0).standard_normal(len(reach)) * np.sqrt(reach)
        for _ in range(12):
            theta = self.uncentred(vector)
            out = self.blocks.sum(lambda b, _, v: b.X.gram_times(weights[b.part], v), theta)
            out[:-1] -= self.centre * out[-1]
            size = dot(out, reach * out) ** 0.5
            vector = reach * out / (size or 1.0)
        self.passes += 12
        return size

    def _run(self, rows: Array, step: float, aim: Aim) -> None:
        l2, l1, positive = aim.penalty
        lowest = 0.0 if positive else -np.inf
        rule = kernels.Rule(step, aim.delta, l2, l1, lowest, self._batch, self._remember)
        kernels.take_steps(self.X.rows, self.kernel_centre, self.table, rows, rule, self._now)

    def _epoch(self, aim: Aim) -> Array:
        if self._waited >= 20:  # as in storage order, where the usual step can be too long
            self._step, self._waited, self._best = self._step / 2, 0, np.inf
        for rows in self.stretches(self._sampler, 1 << 16, self._batch):
            self._run(rows, self._step, aim)
        return self.w

    def step(self, aim: Aim, most: int) -> Progress:
        if aim.penalty != self.penalty:
            self._prepare(aim)
        self.theta, self.passes = self.point(self._epoch(aim)), self.passes + 1
        probe = self.problem.move_to(self.theta, aim.delta, aim.guess)
        bound, self._hopeful = self.gaps(aim)
        value = probe.loss + aim.penalty.value(self.theta[:-1])
        improved = value <= self._best or aim.delta != self._delta
        self._best, self._waited = (value, 0) if improved else (self._best, self._waited + 1)
        self._delta = aim.delta
        return Progress(probe, min(self._hope * self._hopeful, bound), bound)

    def certify(self, aim: Aim, progress: Progress) -> Progress:
        if progress.bound <= aim.goal:
            return progress
        bound = min(self.newton_bound(aim), progress.bound)
        if self._hopeful > 0:
            self._hope = min(max(bound / self._hopeful, 1.0), 30 * self._hope)
        return Progress(progress.probe, bound, bound)


class Sgd(Saga):
    """The step falls as one over the root of time, and later iterates weigh more in the mean."""

    name = "sgd"
    _remember = 0.0
    _begun = 0.0  # the threshold when the mean began

    def _epoch(self, aim: Aim) -> Array:
        X = self.X
        size = max(X.n // 64, 32, X.d * X.n // (X.stored + X.n))  # a snapshot costs O(d)
        if not self._begun / 4 < aim.delta < 4 * self._begun:  # another objective: start afresh
            self._average, self._begun, self._rows, self._snapshots = self.w.copy(), aim.delta, 0, 0
        for rows in self.stretches(self._sampler, size, self._batch):
            slowing = 1 + self._rows / (16 * (X.d + 1) + 16 * self._batch)
            self._run(rows, 2 * self._step / slowing**0.5, aim)
            self._rows, self._snapshots = self._rows + len(rows), self._snapshots + 1
            self._average += (self.w - self._average) * (4 / (self._snapshots + 3))
        return self._average
