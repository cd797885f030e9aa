"""What the fitting loop asks of a solver."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

from .._kernels.jit import Array
from .curvature import Past
from .penalty import Penalty
from .problem import Probe, Problem


class Settings(NamedTuple):
    solver: str = "auto"
    sampling: Any = "auto"
    batch_size: int = 1
    tol: float = 1e-6
    max_iter: int = 1000
    seed: int = 0


class Aim(NamedTuple):
    """The objective of one step, and how well it must be minimised."""

    delta: float
    penalty: Penalty
    goal: float  # the gap that would do
    final: bool  # the threshold has settled, so this step may be the last
    guess: float | None  # of the median absolute residual, where one is wanted


class Progress(NamedTuple):
    """Where a step ended. `estimate` and `bound` are of `f − f*`; only `bound` can end a fit."""

    probe: Probe
    estimate: float
    bound: float


class Solver(ABC):
    name: str
    problem: Problem
    theta: Array  # the coefficients and then the intercept; replaced, never changed in place
    iterations = 0
    passes = 0.0  # over X
    stuck = False  # more steps on the same objective would be in vain

    @abstractmethod
    def step(self, aim: Aim, most: int) -> Progress:
        """Make at least one iteration, and at most `most`."""

    @abstractmethod
    def past(self, penalty: Penalty, probe: Probe) -> Past:
        """The loss about `theta`, taken to be the optimum, from what is at hand: no pass."""

    def certify(self, aim: Aim, progress: Progress) -> Progress:
        """Spend more on a tighter bound for the latest step."""
        return progress
