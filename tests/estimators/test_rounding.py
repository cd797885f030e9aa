"""Newton's method updates its residuals step by step. They must stay those of its coefficients."""

import numpy as np
import pytest

from fasthuber._data.blocks import as_blocks
from fasthuber._data.pool import Pool
from fasthuber._solvers.newton import Newton
from fasthuber._solvers.penalty import Penalty
from fasthuber._solvers.problem import MAD_TO_SD, Problem
from fasthuber._solvers.solver import Aim
from tests import judge


@pytest.mark.parametrize("penalty", [Penalty(), Penalty(l1=0.05), Penalty(positive=True)], ids=str)
def test_rounding_does_not_gather_over_many_steps(penalty):
    rng, level = np.random.default_rng(0), 1e13
    X, y = rng.normal(size=(31, 4)), level + rng.standard_t(2, 31)
    with Pool(1) as pool:
        problem, theta = Problem(as_blocks(X, y, None, pool), True), np.append(np.zeros(4), level)
        problem.move_to(theta, 1.0, None)
        solver = Newton(problem, theta, 1.0, True)
        for delta in rng.uniform(0.3, 3, 300):
            probe = solver.step(Aim(delta, penalty, 1e-6, False, None)).probe
            w, intercept = solver.theta[:-1], solver.theta[-1]
            exact = judge.scale((y - intercept) - X @ w)  # the first difference is not rounded
            assert abs(problem.scale(probe, 1e-9) - exact) * MAD_TO_SD <= np.spacing(level)
            assert w.min() >= 0 or not penalty.positive
