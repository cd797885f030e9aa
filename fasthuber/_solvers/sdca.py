"""Dual coordinate ascent, for an L2 penalty. It needs no step size, and its gap comes cheap.

Its speed falls as `‖x‖²/(alpha·n)` grows, and the intercept has no penalty at all. So the intercept
and the heaviest columns get an extra pull towards an anchor, which follows them from epoch to epoch
(a proximal point method). That changes the speed, and not the answer.
"""

import numpy as np

from .._data.sampling import Sampler, Sweeps
from .._kernels import sdca as kernels
from .._kernels.jit import Array
from .problem import Problem
from .solver import Aim, Progress, Settings
from .stochastic import Stochastic

_HEAVY = 5e-3  # a column is heavy where alpha is below about this share of its mean square
_OVERSHOOT = 1.3  # of each step; any value below 2 still ascends
_EPOCHS = 2  # between looks at the residuals


class Sdca(Stochastic):
    name = "sdca"
    _stiffness: Array  # of each column: the penalty's, and the pull of the anchor
    _extra: Array  # the latter

    def __init__(self, problem: Problem, theta: Array, settings: Settings, full: bool) -> None:
        super().__init__(problem, theta, settings, full)
        self._anchor = self.w.copy()
        self._pull = np.zeros_like(self.w)  # −Σ s ν x
        self._hope = 1.0  # what the gap has lately been, over the rows' part of it
        self._log_gap, self._rate = np.inf, 0.0  # of the rows' part, and its fall an epoch

    def _prepare(self, aim: Aim) -> None:
        X, table = self.X, self.table
        if self.penalty:
            self._pull = self._stiffness * self.w - self._extra * self._anchor
        live = table[:, kernels.WEIGHT] > 0
        share = (X.stored / X.n + 1) / int(np.count_nonzero(live))
        share = min(max(share, _HEAVY), 50 * share)
        own = np.append(np.full(X.d, aim.penalty.l2), 0.0)
        self._stiffness = np.maximum(own, min(share, 1.0) * np.append(self.squares, 1.0))
        self._extra = self._stiffness - own
        reach = np.append(self.usable, self.problem.fit_intercept) / self._stiffness
        w = (self._pull + self._extra * self._anchor) * reach
        # A sparse row finds a column's two values in one cache line; a dense one wants vectors.
        self.w, self._reach = np.array([w, reach], order="F" if X.sparse else "C")
        stiff = self.row_constants(reach) + 1
        table[:, kernels.RATE] = _OVERSHOOT / stiff
        sampling, seed = self.settings.sampling, self.settings.seed + self.iterations
        stiff *= live
        self._sampler = (
            Sweeps(stiff, seed) if sampling == "auto" else Sampler(sampling, stiff, seed)
        )
        self.penalty = aim.penalty

    def step(self, aim: Aim, most: int) -> Progress:
        if aim.penalty != self.penalty:
            self._prepare(aim)
        epochs = min(self._epochs(aim), most)
        for _ in range(epochs):
            moved, self._anchor = self.w - self._anchor, self.w.copy()
            if self.iterations:
                self.w += self._extra * self._reach * moved
            else:
                self._anchor -= moved
            for rows in self.stretches(self._sampler, 1 << 16):
                kernels.take_steps(
                    self.X.rows,
                    self.kernel_centre,
                    self._reach,
                    self.table,
                    rows,
                    aim.delta,
                    self.w,
                )
        self.theta, self.passes = self.point(self.w), self.passes + 1
        duals = self.table[:, kernels.DUAL]
        probe = self.problem.move_to(self.theta, aim.delta, aim.guess, duals)
        log_gap = np.log(max(probe.gap, 1e-300))
        self._log_gap, self._rate = log_gap, (self._log_gap - log_gap) / epochs
        return Progress(probe, self._hope * probe.gap, np.inf)

    def _epochs(self, aim: Aim) -> int:
        """Once the threshold has settled, the steady fall of the gap tells when to look again."""
        if not (aim.final and 0.1 < self._rate < np.inf and aim.goal > 0):
            return _EPOCHS
        left = np.log(self._hope) + self._log_gap - np.log(aim.goal)
        return int(np.clip(np.ceil(left / self._rate + 0.1), 1, 5))

    def certify(self, aim: Aim, progress: Progress) -> Progress:
        bound = self.gaps(aim)[0]
        if bound > aim.goal and aim.penalty.l2 < 1e-12 * self.columns.scatter.max():
            bound = min(bound, self.newton_bound(aim))  # the penalty is too faint for a tight gap
        if progress.probe.gap > 0:
            self._hope = min(max(bound / progress.probe.gap, 1.0) ** 0.8, 1e6)
        return Progress(progress.probe, bound, bound)
