"""Fits along a grid of penalties."""

import numbers
from dataclasses import dataclass
from typing import Any

import numpy as np

from .._data import options
from .._data.blocks import as_blocks
from .._data.inputs import as_weights
from .._data.pool import Pool
from .._kernels.jit import Array
from .._solvers.fit import Fit, Outcome
from .._solvers.path import grid
from .._solvers.problem import Problem
from .plan import AT_FLOOR, Plan, warn_unless_converged


@options.public
@dataclass(frozen=True, eq=False)
class Path:
    """What `huber_path` returns: `k` fits, from the strongest penalty to the weakest.

    Attributes
    ----------
    alphas : ndarray of shape (k,)
        The penalties, falling.
    coefs : ndarray of shape (k, d)
        The coefficients, a row for each fit.
    intercepts : ndarray of shape (k,)
        The intercepts.
    deltas : ndarray of shape (k,)
        The thresholds.
    converged : ndarray of shape (k,)
        Whether each fit is within `tol`.
    """

    alphas: Array
    coefs: Array
    intercepts: Array
    deltas: Array
    converged: Array


def choose_alphas(alphas: Any, problem: Problem, plan: Plan) -> Array:
    if not isinstance(alphas, numbers.Integral) and np.ndim(alphas) == 0:
        raise TypeError(f"alphas must be a count, or a list such as [0.1, 1.0]; got {alphas!r}")
    if isinstance(alphas, numbers.Integral):
        count = options.count("alphas", alphas)
        return grid(problem, plan.threshold(), plan.penalty(1.0), count)
    return np.sort(as_weights(alphas, "alphas", None))[::-1].copy()


def fit_path(problem: Problem, plan: Plan, alphas: Array) -> tuple[Path, Outcome | None, bool]:
    """The path, the worst of its fits that didn't converge, and whether one lost its scale."""
    k, worst, floored = len(alphas), None, False
    path = Path(alphas, np.empty((k, problem.d)), np.empty(k), np.empty(k), np.empty(k, bool))
    fit = Fit(problem, plan.threshold(), plan.settings)
    for k, alpha in enumerate(alphas.tolist()):
        if k >= 3:  # the threshold moves smoothly, and each step spent on finding it costs passes
            before, last = np.diff(np.log(path.deltas[k - 3 : k]))
            growth = np.clip(last / before, 0.0, 1.5) if abs(before) > 2e-3 else 0.0
            fit.threshold.delta *= float(np.exp(np.clip(last * growth, -0.5, 0.5)))
        outcome = fit.run(plan.penalty(alpha))
        path.coefs[k], path.intercepts[k] = outcome.theta[:-1] + 0.0, outcome.theta[-1]
        path.deltas[k], path.converged[k] = outcome.delta, outcome.converged
        if not outcome.converged and (worst is None or outcome.excess > worst.excess):
            worst = outcome
        if outcome.at_floor and not floored:
            floored = not problem.fits_exactly(outcome.probe, outcome.theta)
    return path, worst, floored


def warn_of_path(path: Path, worst: Outcome | None, plan: Plan) -> None:
    if worst:
        failed = path.alphas[~path.converged]
        where = f" at {len(failed)} of the alphas, the largest being {failed[0]:.3g},"
        warn_unless_converged(worst, plan.settings, where)


def huber_path(
    X: Any,
    y: Any,
    *,
    alphas: Any = 20,
    l1_ratio: float = 0.0,
    sample_weight: Any = None,
    delta: float | None = None,
    epsilon: float = 1.345,
    positive: bool = False,
    fit_intercept: bool = True,
    solver: str = "auto",
    tol: float = 1e-6,
    max_iter: int = 1000,
    n_jobs: int | None = None,
    random_state: Any = 0,
) -> Path:
    """Fit `FastHuberRegressor` at falling penalties, each fit starting from the last.

    The other arguments are the estimator's and those of its `fit`.

    Parameters
    ----------
    alphas : int or array-like
        The penalties, in any order; or how many to take from the data. They are then evenly spaced
        in the logarithm, from one that leaves no coefficient (almost none, without L1) to one that
        hardly acts.

    Examples
    --------
    >>> X, y = [[0], [1], [2], [3], [4], [5], [6]], [1.1, 2.9, 5.0, 700.0, 9.1, 10.9, 13.0]
    >>> huber_path(X, y, alphas=2, l1_ratio=1.0).coefs.round(1)
    array([[0.],
           [2.]])
    """
    plan = Plan.of(locals())
    with Pool(n_jobs) as pool:
        problem = Problem(as_blocks(X, y, sample_weight, pool), plan.fit_intercept)
        path, worst, floored = fit_path(problem, plan, choose_alphas(alphas, problem, plan))
    warn_of_path(path, worst, plan)
    if floored:
        options.warn(AT_FLOOR)
    return path
