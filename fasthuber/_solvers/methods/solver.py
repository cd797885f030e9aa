"""The solver interface: what the driver asks of a method, and what a step returns."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import numpy as np

from ..._kernels.jit import Array
from ..objective.objective import Objective, Surrogate
from ..objective.residuals import Point
from ..problem import Problem


class Settings(NamedTuple):
    solver: str = "auto"
    sampling: Any = "auto"
    batch_size: int = 1
    tol: float = 1e-6
    max_iter: int = 1000
    seed: int = 0


class Request(NamedTuple):
    """What a step is to minimise, and how well."""

    objective: Objective
    guess: float | None  # of the median absolute residual, where the scale rule will want it
    goal: float = 0.0  # the duality gap that would do
    final: bool = False  # the threshold has settled, so this step may be the last
    most: int = 1  # iterations


class Forecast(NamedTuple):
    """What the next step would do to the median absolute residual."""

    shift: float  # at the same threshold
    slope: float  # and more, for each unit that the threshold rises


class Step(NamedTuple):
    """Where a step ended. `estimate` and `bound` are of `f − f*`; only `bound` can end a fit."""

    objective: Objective
    point: Point
    iterations: int = 0
    estimate: float = np.inf
    bound: float = np.inf
    stalled: bool = False  # this solver's further steps would be in vain
    descended: bool = False  # the objective surely did not rise
    model: Surrogate | None = None  # of the loss, if one is at hand
    forecast: Forecast | None = None


class Solver(ABC):
    name: str
    patience = np.inf  # passes without progress, after which to give up

    def __init__(self, problem: Problem, settings: Settings) -> None:
        self.problem, self.settings = problem, settings

    @abstractmethod
    def start(self, theta: Array, request: Request, near: bool) -> Step:
        """Evaluate the first point, which may be `near` the optimum."""

    @abstractmethod
    def step(self, request: Request) -> Step:
        """Make at least one iteration."""

    def certify(self, step: Step, request: Request) -> Step:
        """Spend more on a tighter bound for the latest step."""
        return step

    def resume(self, step: Step, request: Request) -> Step:
        """The latest step's point, as the start for another penalty."""
        return Step(request.objective, step.point)
