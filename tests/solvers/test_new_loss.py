"""The manual's recipe for a new loss gives the right fit, at any size and on both back ends."""

from typing import NamedTuple

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import minimize

from fasthuber._data.blocks import LocalBlocks
from fasthuber._data.pool import Pool
from fasthuber._data.problem import Problem
from fasthuber._kernels.arrays import clip, maximum
from fasthuber._kernels.loss import Huber
from fasthuber._models.fit import fit
from fasthuber._solvers.task import Task
from fasthuber._solvers.threshold import FixedThreshold
from fasthuber._stochastic.textbook import as_data


class PseudoHuber(NamedTuple):
    c: float

    @property
    def convex(self):
        return True

    @property
    def huber_threshold(self):
        return None

    def scaled(self, factor):
        return PseudoHuber(self.c * factor)

    def value(self, r):
        return r * r / (1 + (1 + (r / self.c) ** 2) ** 0.5)

    def derivative(self, r):
        return r * (1 + (r / self.c) ** 2) ** -0.5

    def curvature(self, r):
        return (1 + (r / self.c) ** 2) ** -1.5

    def difference(self, r, move):
        roots = (1 + (r / self.c) ** 2) ** 0.5 + (1 + ((r + move) / self.c) ** 2) ** 0.5
        return move * (2 * r + move) / roots

    def fenchel_gap(self, r, dual):
        u = clip(dual / self.c, -1.0, 1.0)
        return self.c**2 * ((1 + (r / self.c) ** 2) ** 0.5 - (1 - u * u) ** 0.5) - self.c * u * r

    def infeasibility(self, dual):
        return self.c * maximum(abs(dual) - self.c, 0.0)

    def newton_weight(self, r, old_loss, old_r, dual, old_weight):
        return (1 + (r / self.c) ** 2) ** -1.5


def rule_with(loss):
    return type("Rule", (FixedThreshold,), {"loss": lambda self, delta: loss(delta)})(0.5)


def fit_with(rule, X, y, **options):
    problem = Problem(LocalBlocks(as_data(X, y, None, Pool()), Pool()), True)
    return fit(problem, Task(rule, tol=1e-10, **options))


@pytest.mark.parametrize("rows", [60, 8000])
@pytest.mark.parametrize(
    "loss", [PseudoHuber, lambda c: Huber(-c, 4 * c), lambda c: Huber(-3 * c, 3 * c)]
)
def test_the_fit_minimises_the_new_loss(loss, rows, compiled):
    rng = np.random.default_rng(0)
    A = np.c_[rng.normal(size=(rows, 2)), np.ones(rows)]
    y = A @ [1.0, -2.0, 3.0] + rng.exponential(2, rows)
    found = fit_with(rule_with(loss), A[:, :-1], y)
    best = minimize(lambda theta: loss(0.5).value(A @ theta - y).mean(), np.zeros(3), tol=1e-10)
    assert found.converged
    assert_allclose(found.theta, best.x, atol=1e-4)


def test_a_solver_for_hubers_loss_refuses_another():
    with pytest.raises(ValueError, match="solver='newton'"):
        fit_with(rule_with(PseudoHuber), [[0.0], [1.0]], [0.0, 1.0], solver="saga")
