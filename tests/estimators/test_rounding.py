"""Newton's method updates its residuals step by step. They must stay those of its coefficients."""

import numpy as np
import pytest

from fasthuber._data.blocks import LocalBlocks
from fasthuber._data.pool import Pool
from fasthuber._data.problem import Problem
from fasthuber._kernels.loss import Huber
from fasthuber._linalg.penalty import Penalty
from fasthuber._solvers.newton import Newton
from fasthuber._solvers.state import Objective
from fasthuber._solvers.task import Goal, Task
from fasthuber._solvers.threshold import FixedThreshold
from fasthuber._stochastic.textbook import as_data


@pytest.mark.parametrize("penalty", [Penalty(), Penalty(l1=0.05), Penalty(positive=True)], ids=str)
def test_rounding_does_not_gather_over_many_steps(penalty):
    rng, level = np.random.default_rng(0), 1e13
    X, y = rng.normal(size=(31, 4)), level + rng.standard_t(2, 31)

    def goal(delta):
        return Goal(Objective(delta, Huber(-delta, delta), penalty), None, 1e-6)

    problem = Problem(LocalBlocks(as_data(X, y, None, Pool()), Pool()), True)
    solver = Newton(problem, Task(FixedThreshold(1.0), penalty))
    state = solver.start(np.append(np.zeros(4), level), goal(1.0), True)
    for delta in rng.uniform(0.3, 3, 300).tolist():
        state = solver.step(state, goal(delta))
        theta = state.theta
        exact = np.median(np.abs((y - theta[-1]) - X @ theta[:-1]))  # y's part is not rounded
        assert abs(state.point.median(1e-9) - exact) <= np.spacing(level)
        assert theta[:-1].min() >= 0 or not penalty.positive
