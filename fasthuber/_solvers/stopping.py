"""When a fit is over: its threshold has settled, and a duality gap is within `tol`."""

from typing import NamedTuple

import numpy as np

from .methods.solver import Step
from .problem import Problem
from .scale.rule import Reading, ScaleRule

_LOOSEST_RTOL = 0.05  # of the threshold, however loose `tol` is
FINEST_TOL = 1e-6  # a finer one doesn't raise the unit's floor further
_TYPICAL_ROUNDING = 0.25  # the root mean square of an error, over its bound
_PROGRESS = 0.9  # a distance that is not below this share of the best is no progress


def threshold_rtol(tol: float) -> float:
    """Half of `√tol`. The other half is left for the error of the median itself."""
    return min(tol**0.5 / 2, _LOOSEST_RTOL)


class Status(NamedTuple):
    step: Step
    reading: Reading
    unit: float  # of the excess
    estimate: float  # of the excess
    excess: float  # a bound on it
    settled: bool
    done: bool

    @property
    def distance(self) -> float:
        return max(self.estimate, self.reading.mismatch**2)


class Stopping(NamedTuple):
    problem: Problem
    rule: ScaleRule
    tol: float
    least_unit: float = 0.0  # for rows that are only a part of the data

    @property
    def rtol(self) -> float:
        return threshold_rtol(self.tol)

    def assess(self, step: Step, reading: Reading | None = None) -> Status:
        reading = reading or self.rule.read(self.problem, step, self.rtol)
        unit, hidden = self._unit(step, reading.unit)
        height = step.objective.value(step.point.theta, step.point.totals.loss)

        def excess(gap: float) -> float:
            """The optimum's unit is at least `(√unit − √gap)²`."""
            share = (max(min(gap, height), 0.0) + hidden) / unit
            return float(share / (1 - min(share**0.5, 0.5)) ** 2 + reading.bias)

        bound, settled = excess(step.bound), reading.mismatch <= self.rtol
        return Status(
            step,
            reading,
            unit,
            excess(step.estimate),
            bound,
            settled,
            settled and bound <= self.tol,
        )

    def _unit(self, step: Step, given: float | None) -> tuple[float, float]:
        """Half the mean of ψ², kept above what rounding lets a solver resolve in an exact fit.

        Rounding beyond that comes of huge terms that cancel, and the second result is the
        objective that it may hide.
        """
        problem, (theta, totals, _) = self.problem, step.point
        size = (2 * given) ** 0.5 if given is not None else totals.squares**0.5
        rounding, excused = problem.rounding(theta), problem.excused_rounding(theta, size)
        size = max(size, excused / max(self.tol, FINEST_TOL) ** 0.5)
        if not totals.outlying:  # only an exact fit needs the floor, which gross outliers can set
            size = problem.floored(size, theta)
        hidden = (_TYPICAL_ROUNDING * (rounding - excused)) ** 2 / 2
        return max(size**2 / 2, self.least_unit), hidden


class Best(NamedTuple):
    """The point to return if the fit doesn't converge, and when it last made progress."""

    theta: np.ndarray
    delta: float
    distance: float = np.inf
    passes: int = 0
    lowest: float = np.inf  # threshold, at the last progress

    def after(self, status: Status, passes: int) -> "Best":
        step, delta, best = status.step, status.step.objective.delta, self
        if status.distance < _PROGRESS * self.distance or delta < self.lowest / 2:
            best = best._replace(passes=passes, lowest=min(self.lowest, delta))
        if status.distance <= self.distance or (step.descended and delta == self.delta):
            distance = min(status.distance, self.distance)
            best = best._replace(theta=step.point.theta, delta=delta, distance=distance)
        return best
