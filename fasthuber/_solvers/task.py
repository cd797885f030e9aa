"""What the driver is given, and what it returns."""

from collections.abc import Callable
from typing import NamedTuple

from .._kernels.jit import Array
from .history import Record
from .methods.solver import Request, Settings, Solver, Step
from .objective.objective import Surrogate
from .objective.penalty import Penalty
from .problem import Problem
from .scale.rule import Reading, ScaleRule
from .scale.search import Search
from .stopping import Status, Stopping

Method = Callable[[Problem, Settings], Solver]
_SHARPER = 0.01  # the search trusts a fit only if its error is well below the threshold's
_NEARLY_SETTLED = 4  # tolerances of the threshold: the next step may well settle it


class Task(NamedTuple):
    problem: Problem
    rule: ScaleRule
    penalty: Penalty
    settings: Settings
    surrogates: tuple[Surrogate, ...] = ()
    least_unit: float = 0.0  # see `Stopping`

    @property
    def stopping(self) -> Stopping:
        return Stopping(self.problem, self.rule, self.settings.tol, self.least_unit)

    def request(self, delta: float, status: Status | None = None, most: int = 1) -> Request:
        """For a step at this threshold, which follows the one that had `status`."""
        objective = self.rule.objective(delta, self.penalty)._replace(surrogates=self.surrogates)
        if status is None:
            return Request(objective, self.rule.guess(delta))
        final = status.reading.mismatch <= _NEARLY_SETTLED * self.stopping.rtol
        goal = self.settings.tol * status.unit
        # The gap may be small enough, and yet the threshold unsettled, or its bias in the way.
        if status.excess - status.reading.bias * status.settled <= self.settings.tol:
            goal *= _SHARPER
        return Request(objective, self.rule.guess(delta), goal, final, most)


class Start(NamedTuple):
    step: Step
    search: Search
    solver: Solver | None  # that made the step, unless it was the compiled fit
    successors: tuple[Method, ...]  # in turn, should it stall
    reading: Reading | None = None  # to use in place of the rule's, at a point that says nothing


class Outcome(NamedTuple):
    status: Status
    name: str  # of the solver
    n_iter: int
    history: list[Record]
    end: Start  # where another penalty's fit can go on

    @property
    def theta(self) -> Array:
        return self.status.step.point.theta

    @property
    def delta(self) -> float:
        return self.status.step.objective.delta

    @property
    def converged(self) -> bool:
        return self.status.done

    @property
    def inexact_at_floor(self) -> bool:
        """Whether the scale was lost, though some rows miss."""
        return self.status.reading.at_floor and not self.status.step.point.residuals.all_rounding()
