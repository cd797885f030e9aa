"""Define what the loop of a fit asks of a solver: a first point, steps, and a bound."""

from abc import ABC, abstractmethod

from ..._kernels.arrays import Array
from ..monitor import Patience
from ..state import State
from ..task import Goal, Task


class Solver(ABC):
    name: str  # as users see it in `solver_`
    patience = Patience()

    def __init__(self, task: Task) -> None:
        self.task, self.problem, self.options = task, task.problem, task.options

    @abstractmethod
    def start(self, theta: Array, goal: Goal, near: bool) -> State:
        """Evaluate the first point, which may be `near` the optimum."""

    @abstractmethod
    def step(self, last: State, goal: Goal) -> State:
        """Make at least one iteration from this solver's `last` state."""

    def certify(self, state: State, goal: Goal) -> State:
        """Spend more on a tighter bound on the latest state's distance from the optimum."""
        return state

    def give_up(self, last: State, goal: Goal) -> State | None:
        """Return the state at which an unconverged fit ends, or None to let the loop choose."""
        return None

    def resume(self, task: Task, last: State, goal: Goal) -> State:
        """Make the latest point the start of a task that differs in its penalty alone."""
        self.task = task
        return State(goal.objective, last.point)
