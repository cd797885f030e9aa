"""Dual coordinate ascent, for an L2 penalty. It needs no step size, and its gap comes cheap.

Its speed falls as `‖x‖²/(alpha·n)` grows, and the intercept has no penalty at all. So the intercept
and the heaviest columns get a proximal term, whose centre follows them from epoch to epoch. That
changes the speed, and not the answer.
"""

import numpy as np

from ..._data.sampling import RowOrder, Sweeps, sampler_for
from ..._kernels import sdca as kernels
from ..._kernels.jit import Array
from ..numerics import dot
from ..objective.penalty import Penalty
from .newton import measure
from .solver import Request, Step
from .stochastic import CALL_ROWS, Stochastic

_HEAVY = 5e-3  # a column is heavy where alpha is below about this share of its mean square ...
_MOST_HEAVY = 50  # ... but no row needs more than this many times its own share of them
_OVERRELAXATION = 1.3  # of each step; any value below 2 still ascends
_EPOCHS, _MOST_EPOCHS = 2, 5  # between looks at the residuals
_STEADY_RATE = 0.1  # a gap that falls more slowly an epoch predicts nothing
_FAINT = 1e-12  # a ridge below this share of a column's variance gives no tight gap
_CALIBRATION_TRUST = 0.8  # as a power: the ratio of the gap to the rows' share falls in time
_MOST_CALIBRATION = 1e6
_TRIAL_EPOCHS, _WINDOW = 15, 10  # the rate over the last of these tells how many more it needs
_NEWTON_EPOCHS = 150  # about what `Newton` costs instead
_TINY = 1e-300


class Sdca(Stochastic):
    name = "sdca"
    _convexity: Array  # of each column: the penalty's, and the proximal term's
    _proximal: Array  # the latter

    def start(self, theta: Array, request: Request, near: bool) -> Step:
        step = super().start(theta, request, near)
        self._proximal_centre = self.w.copy()
        self._calibration = 1.0  # what the gap has lately been, over the rows' part of it
        self._log_gap, self._rate = np.inf, 0.0  # of the rows' part, and its fall an epoch
        return step

    def _prepare(self, penalty: Penalty) -> None:
        X, table = self.X, self.table
        descent = np.zeros_like(self.w)  # −Σ s ν x
        if self.penalty:
            descent = self._convexity * self.w - self._proximal * self._proximal_centre
        live = table[:, kernels.WEIGHT] > 0
        share = (X.stored / X.n + 1) / int(np.count_nonzero(live))
        share = min(max(share, _HEAVY), _MOST_HEAVY * share, 1.0)
        own = np.append(np.full(X.d, penalty.curvature), 0.0)
        self._convexity = np.maximum(own, share * np.append(self.squares, 1.0))
        self._proximal = self._convexity - own
        scales = np.append(self.usable, self.problem.fit_intercept) / self._convexity
        w = (descent + self._proximal * self._proximal_centre) * scales
        # A sparse row finds a column's two values in one cache line; a dense one wants vectors.
        self.w, self._scales = np.array([w, scales], order="F" if X.scatters else "C")
        constants = self.row_constants(scales) + 1
        table[:, kernels.RATE] = _OVERRELAXATION / constants
        self._order = self._row_order(constants * live)
        self._log_estimates: list[tuple[int, float]] = []
        self.penalty = penalty

    def _row_order(self, importance: Array) -> RowOrder:
        return sampler_for(
            self.settings.sampling, importance, self.settings.seed + self.epochs, self.X
        )

    def step(self, request: Request) -> Step:
        objective = request.objective
        if objective.penalty != self.penalty:
            self._prepare(objective.penalty)
        epochs = min(self._epochs_to_go(request), request.most)
        for _ in range(epochs):
            moved, self._proximal_centre = self.w - self._proximal_centre, self.w.copy()
            if self.epochs:
                self.w += self._proximal * self._scales * moved
            else:
                self._proximal_centre -= moved
            for rows in self.stretches(self._order, CALL_ROWS):
                arrays = self.kernel_centre, self._scales, self.table, rows
                kernels.take_steps(self.X.rows, *arrays, objective.loss, self.w)
        point, self._rows_gap = self.evaluate(self.w, request, self.table[:, kernels.DUAL])
        log_gap = np.log(max(self._rows_gap, _TINY))
        self._log_gap, self._rate = log_gap, (self._log_gap - log_gap) / epochs
        self._log_estimates.append((self.epochs, log_gap + np.log(self._calibration)))
        estimate, model = self._calibration * self._rows_gap, self.model(objective, point)
        return Step(
            objective, point, epochs, estimate, stalled=self._too_slow(request), model=model
        )

    def _too_slow(self, request: Request) -> bool:
        return False

    def _epochs_to_go(self, request: Request) -> int:
        """Once the threshold has settled, the steady fall of the gap tells when to look again."""
        if not (request.final and _STEADY_RATE < self._rate < np.inf and request.goal > 0):
            return _EPOCHS
        left = np.log(self._calibration) + self._log_gap - np.log(request.goal)
        return int(np.clip(np.ceil(left / self._rate + _STEADY_RATE), 1, _MOST_EPOCHS))

    def certify(self, step: Step, request: Request) -> Step:
        if not step.iterations:
            return step
        bound = self.gaps(step.objective, step.point, self.table[:, kernels.DUAL])[0]
        faint = step.objective.penalty.curvature < _FAINT * self.columns.diagonal.max()
        if bound > request.goal and faint:
            bound = min(bound, measure(self.problem, step.point.theta, request).bound)
        if self._rows_gap > 0:
            ratio = max(bound / self._rows_gap, 1.0)
            self._calibration = min(ratio**_CALIBRATION_TRUST, _MOST_CALIBRATION)
        return step._replace(estimate=bound, bound=bound)


class SweepingSdca(Sdca):
    """What "auto" runs: rows in runs of neighbours, and only while it is making good time."""

    def _row_order(self, importance: Array) -> RowOrder:
        return Sweeps(importance, self.settings.seed + self.epochs)

    def _too_slow(self, request: Request) -> bool:
        (first, _), (now, latest) = self._log_estimates[0], self._log_estimates[-1]
        if now - first + _EPOCHS < _TRIAL_EPOCHS or request.goal <= 0:
            return False
        then, before = next(
            pair for pair in reversed(self._log_estimates) if pair[0] <= now - _WINDOW
        )
        return bool(
            latest - np.log(request.goal) > _NEWTON_EPOCHS * max(before - latest, 0) / (now - then)
        )


class RestartedSdca(SweepingSdca):
    """What follows a method with scaled columns. That leaves an error along collinear ones, which
    the proximal term would remove far more slowly than it learns all from nothing.
    """

    def start(self, theta: Array, request: Request, near: bool) -> Step:
        level = theta[-1] + dot(self.columns.mean, theta[:-1])
        return super().start(np.append(np.zeros(self.problem.d), level), request, False)
