"""Fit the MM estimator (Yohai, 1987), which resists outliers in both X and y.

A random search finds the S-estimate: the fit whose residuals have the least robust scale. That
scale is then held fixed while the fit descends to a local minimum of Tukey's bisquare loss. This
file chooses the bisquare's threshold and stores the results; `_models/mm.py` does the fitting.
"""

from functools import cache
from typing import Any

import numpy as np
from scipy import optimize

from .._data import options
from .._data.encoding import Encoding
from .._data.problem import Problem
from .._inference.influence import Influence, mm_influence
from .._kernels.arrays import Array
from .._models.fit import Fit, Procedure
from .._models.mm import fit_mm
from .._solvers.threshold import TUNING, FixedBisquare
from .facade import Regressor, ScaledResiduals
from .plan import Plan, Source
from .summarise import SummaryRequest, allowed_excess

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
    200 numeric columns, besides categories and dummies.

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

    def _plan(self, given: dict[str, Any]) -> Plan:
        efficiency = options.number(
            "efficiency",
            self.efficiency,
            include_low=True,
            low=_LEAST_EFFICIENCY,
            high=_MOST_EFFICIENCY,
        )
        return Plan.of(given, FixedBisquare(_tuning_for(efficiency)))

    def _procedure(self, source: Source) -> Procedure:
        return fit_mm

    def _conclude(self, found: Fit, source: Source) -> None:
        self.scale_, self.delta_ = found.scale, found.state.delta
        self._is_tied = bool(found.state.tied_scale)
        self._least_scale = 0.0 if self.scale_ else found.least_scale
        if (first := found.state.first_stage) is not None:
            self._s_theta = np.append(source.origin.encoding.widened(first[:-1]), first[-1])
        if found.state.lost_scale:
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
        abs_residuals = np.abs(standardized) * (self.scale_ or self._least_scale)
        return (1 - (np.minimum(abs_residuals, self.delta_) / self.delta_) ** 2) ** 2

    def _summary_request(self, plan: Plan) -> SummaryRequest:
        title = f"MM regression: n = {{}}, scale = {self._positive_scale():.4g}"
        return SummaryRequest(
            plan, title, self._influence, allowed_excess(plan), resists_leverage=True
        )

    def _influence(
        self, problem: Problem, theta: Array, encoding: Encoding, reported: Array, size: float
    ) -> Influence:
        # If the model was stored without its S-estimate, the final fit stands in for it.
        s_theta = theta
        if self._s_theta is not None:
            s_theta = np.append(encoding.narrowed(self._s_theta[:-1]), self._s_theta[-1])
        return mm_influence(
            problem, theta, None if self._is_tied else s_theta, self.delta_, self.scale_
        )
