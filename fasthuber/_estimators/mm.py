"""The MM estimator (Yohai, 1987), which resists outliers in both X and y."""

from functools import cache
from typing import Any

import numpy as np
from scipy import optimize

from .._data import options
from .._data.problem import Problem
from .._inference.influence import Influence, mm_influence
from .._kernels.arrays import Array
from .._models.mm import fit_mm
from .._solvers.loop import Fit, Report
from .._solvers.task import Task
from .._solvers.threshold import TUNING, FixedBisquare, ScaleRule
from .facade import Regressor, ScaledResiduals

# `efficiency` must lie between that of the S-estimate itself, 0.287, and that of least squares, 1.
_LEAST_EFFICIENCY, _MOST_EFFICIENCY = 0.3, 0.9999
# The search for a threshold ends at this many scales, which is more than any efficiency needs.
_MOST_TUNING = 30.0
# Gauss-Legendre quadrature uses this many nodes, far more than the efficiency's integrals need.
_NODES = 200
_EXACT_FIT = (
    "Over half of the rows fit exactly (counted by weight), so scale_ is 0 and the other rows are "
    "ignored. FastHuberRegressor with a delta, or FastQuantileRegressor, lets them count"
)


@cache
def _tuning_for(efficiency: float) -> float:
    """Find the bisquare threshold `c`, in scales, that has this efficiency under Gaussian noise.

    The loss has the derivative `ψ(z) = z (1 − (z/c)²)²` for `|z| < c`, and 0 elsewhere. For a
    standard normal `z`, the efficiency is `E[ψ′(z)]² / E[ψ(z)²]`, and integration by parts gives
    `E[ψ′(z)] = E[z ψ(z)]`. Both means are found by quadrature in `u = z/c`, from −1 to 1.
    """
    u, node_weights = np.polynomial.legendre.leggauss(_NODES)

    def efficiency_above_goal(c: float) -> float:
        # The normal density's constant, 1/√(2π), is left out here and applied to the ratio.
        density = node_weights * c * np.exp(-((c * u) ** 2) / 2)
        psi = c * u * (1 - u * u) ** 2
        return (density @ (psi * c * u)) ** 2 / (density @ psi**2) / np.sqrt(2 * np.pi) - efficiency

    return float(optimize.brentq(efficiency_above_goal, TUNING, _MOST_TUNING))


@options.public
class FastMMRegressor(ScaledResiduals, Regressor):
    """Linear regression that resists outliers in X and in y, in up to half of the rows.

    It is the default estimator of R's `robustbase::lmrob`. A random search finds the S-estimate,
    which gives `scale_`. From there the fit descends on Tukey's bisquare loss, which ignores rows
    that are far off. The problem is not convex, so `converged_` means a local minimum. X may have
    at most 200 numeric columns, besides categories and dummies.

    Parameters
    ----------
    efficiency : float
        The efficiency relative to least squares under Gaussian noise, from 0.3 to 0.9999. A lower
        one gives less bias from outliers that lie near the other rows.
    tol : float
        The largest excess allowed. The excess is the objective's relative distance above the local
        minimum, measured as in `FastHuberRegressor`.
    {common options}

    Attributes
    ----------
    scale_ : float
        The S-estimate of the noise's scale, or 0 if most rows fit exactly.
    delta_ : float
        The residual beyond which a row is ignored.
    {common attributes}

    Examples
    --------
    >>> X, y = [[0], [1], [2], [3], [4], [5], [600]], [1.1, 2.9, 5.0, 7.1, 9.1, 10.9, 13.0]
    >>> FastMMRegressor().fit(X, y).coef_.round(1)
    array([2.])
    """

    _s_theta: Array | None = None  # the S-estimate's coefficients, and then its intercept

    def __init__(
        self,
        *,
        efficiency: float = 0.95,
        fit_intercept: bool = True,
        categorical_features: Any = "from_dtype",
        missing: str = "raise",
        tol: float = 1e-6,
        max_iter: int = 1000,
        n_jobs: int | None = None,
        random_state: Any = 0,
        verbose: bool = False,
    ) -> None:
        self.efficiency = efficiency
        self.fit_intercept = fit_intercept
        self.categorical_features = categorical_features
        self.missing = missing
        self.tol = tol
        self.max_iter = max_iter
        self.n_jobs = n_jobs
        self.random_state = random_state
        self.verbose = verbose

    def _rule(self) -> ScaleRule:
        low, high = _LEAST_EFFICIENCY, _MOST_EFFICIENCY
        efficiency = options.number(
            "efficiency", self.efficiency, include_low=True, low=low, high=high
        )
        return FixedBisquare(_tuning_for(efficiency))

    def _solve(self, problem: Problem, task: Task, report: Report) -> Fit:
        return fit_mm(problem, task, report)

    def _store(self, problem: Problem, found: Fit) -> None:
        super()._store(problem, found)
        self._store_scales(found)
        if (first := found.first_stage) is not None:
            self._s_theta = np.append(problem.origin.encoding.widened(first[:-1]), first[-1])
        if found.lost_scale:
            options.warn(_EXACT_FIT)

    def robustness_weights(self, X: Any, y: Any) -> Array:
        """Return how much each row counts in the fit, from 0 (ignored) to 1.

        Parameters
        ----------
        X : array, frame or sparse matrix of shape (m, d)
            The features.
        y : array-like of shape (m,)
            The targets.
        """
        standardized = self.standardized_residuals(X, y)
        c = self.delta_ / (self.scale_ or self._least_scale)
        return (1 - (np.minimum(np.abs(standardized), c) / c) ** 2) ** 2

    def _influence(self, problem: Problem, theta: Array, reported: Array, size: float) -> Influence:
        s_theta = theta  # An exact fit has no S-estimate, and nor has a pickle of format 2.
        if (first := self._s_theta) is not None:
            s_theta = np.append(problem.origin.encoding.narrowed(first[:-1]), first[-1])
        scale = self._positive_scale()
        return mm_influence(problem, theta, None if self._is_tied else s_theta, self.delta_, scale)
