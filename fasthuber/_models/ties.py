"""Find a scale where most targets tie, as spending and claims do at 0.

The threshold's rule then has no positive solution. The threshold falls to its floor, and the fit
ignores the other rows, which are those of interest. So their median residual sets the scale.
"""

from typing import Any

import numpy as np

from .._data.blocks import Block
from .._kernels.arrays import TIE, Array
from .._solvers.history import History
from .._solvers.problem import Problem
from .._solvers.scale.fixed_point import MedianRule
from .._solvers.scale.rule import GAUSSIAN_MAD, FixedThreshold
from .._solvers.solve import solve
from .._solvers.state import State
from .._solvers.task import Guess, Task

# Rows that fit exactly are left off the fit by a few thresholds at its floor, and never by so many.
_FLOORS_OF_ZERO = 1000


def _tied_share(block: Block, _state: Any, tie: float) -> float:
    return float(block.weights @ (block.y == tie))


def tied_share(problem: Problem) -> float:
    """Return the share of the weight whose target is the median."""
    return problem.sum(_tied_share, problem.median_target)


def _others(block: Block, r: Array, tie: float, *window: float) -> Any:
    return block.kernels.distribution(np.abs(r), block.weights * (block.y != tie), *window)


def scale_off_ties(problem: Problem, state: State) -> float:
    """Return the scale of the rows off the tie, at a fit whose threshold is at its floor.

    It is 0 unless over half of the weight ties, or if the other rows mostly fit exactly too.
    """
    tie = problem.median_target
    if not state.at_floor or tied_share(problem) <= 0.5 + TIE:
        return 0.0

    def zoom(*window: float) -> Any:
        return state.point.sum(_others, tie, *window)

    median = zoom(0.0, np.inf).median(zoom, 0.0)
    is_exact = median <= _FLOORS_OF_ZERO * problem.floored(0.0, state.theta)
    return 0.0 if is_exact else median / GAUSSIAN_MAD


def past_ties(task: Task, state: State, history: History) -> State:
    """If ties have taken Huber's threshold to its floor, fit again at that of the other rows."""
    rule = task.rule
    if not (isinstance(rule, MedianRule) and (scale := scale_off_ties(task.problem, state))):
        return state
    # The second fit gets iterations of its own, since the fall to the floor takes many.
    options = task.options._replace(max_iter=history.iterations + task.options.max_iter)
    task = task._replace(rule=FixedThreshold(rule.epsilon * scale), options=options)
    return solve(task, Guess(state.theta, near=False), history)._replace(tied_scale=scale)
