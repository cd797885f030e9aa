"""Dual coordinate ascent, for an L2 penalty. It needs no step size, and its gap comes cheap.

Its speed falls as `‖x‖²/(alpha·n)` grows, and the intercept has no penalty at all. So the intercept
and the heaviest columns get an extra pull towards an anchor, which follows them from epoch to epoch
(a proximal point method). That changes the speed, and not the answer.
"""

import numpy as np

from .._data.sampling import Sampler
from .._kernels import sdca as kernels
from .._kernels.jit import Array
from .problem import Problem
from .solver import Aim, Progress, Settings
from .stochastic import Stochastic

import os
_HEAVY = float(os.environ.get("HEAVY", 1.0))  # the most that a row's columns may add to ‖x‖²/(alpha·n)
_OVER = float(os.environ.get("OVER", 1.0))
_B = float(os.environ.get("BB", 1.0))
_EPOCHS = int(os.environ.get("EP", 2))  # between looks at the residuals


class Sdca(Stochastic):
    name = "sdca"

    def __init__(self, problem: Problem, theta: Array, settings: Settings) -> None:
        super().__init__(problem, theta, settings)
        self._anchor = self.w.copy()
        self._pull = np.zeros_like(self.w)  # −Σ s ν x
        self._hope = 1.0  # what the gap has lately been, over the rows' part of it

    def _prepare(self, aim: Aim) -> None:
        X, table = self.X, self.table
        if self.penalty:
            self._pull = self._stiffness * self.w - self._extra * self._anchor
        live = table[:, kernels.WEIGHT] > 0
        share = (X.stored / X.n + 1) / (_HEAVY * np.count_nonzero(live))
        own = np.append(np.full(X.d, aim.penalty.l2), 0.0)
        self._stiffness = np.maximum(own, min(share, 1.0) * np.append(self.squares, _B))
        self._extra = self._stiffness - own
        self._reach = np.append(self.usable, self.problem.fit_intercept) / self._stiffness
        self.w = (self._pull + self._extra * self._anchor) * self._reach
        stiff = self.row_constants(self._reach) + 1
        table[:, kernels.RATE] = _OVER / stiff
        sampling = self.settings.sampling
        self._sampler = Sampler(sampling, stiff * live, self.settings.seed + self.iterations)
        if sampling == "shuffle" and os.environ.get("REP"):
            c = np.maximum(np.rint(stiff / stiff.mean() * float(os.environ["REP"])), 1).astype(int)
            self._sampler._order = np.repeat(np.arange(X.n), c); self._sampler.n = c.sum(); self._sampler._first = 0
            print("len", c.mean().round(2), end=" ")
        self.penalty = aim.penalty

    def step(self, aim: Aim, most: int) -> Progress:
        if aim.penalty != self.penalty:
            self._prepare(aim)
        for _ in range(min(_EPOCHS, most)):
            moved, self._anchor = self.w - self._anchor, self.w.copy()
            if self.iterations:
                self.w += self._extra * self._reach * moved
            else:
                self._anchor -= moved
            for rows in self.stretches(self._sampler, 1 << 16):
                kernels.take_steps(
                    self.X.rows, self.kernel_centre, self._reach, self.table, rows, aim.delta, self.w
                )
        self.theta, self.passes = self.uncentred(self.w), self.passes + 1
        duals = self.table[:, kernels.DUAL]
        probe = self.problem.move_to(self.theta, aim.delta, aim.guess, duals)
        return Progress(probe, self._hope * probe.gap, np.inf)

    def certify(self, aim: Aim, progress: Progress) -> Progress:
        bound = self.gaps(aim)[0]
        if progress.probe.gap > 0:
            self._hope = min(max(bound / progress.probe.gap, 1.0) ** 0.8, 1e6)
        return Progress(progress.probe, bound, bound)
