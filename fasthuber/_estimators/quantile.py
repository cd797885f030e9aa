"""The estimator of linear quantile regression (Koenker and Bassett, 1978)."""

from typing import Any

import numpy as np

from .._data import options
from .._data.problem import Problem
from .._inference.influence import Influence, quantile_influence
from .._inference.leverage import warn_of_leverage
from .._kernels.arrays import Array
from .._models.quantile import fit_quantile
from .._solvers.loop import Fit, Report
from .._solvers.task import Task
from .._solvers.threshold import ScaleRule, Smoothing
from .facade import Regressor, penalty_name

# The quantile must be at least this far from 0 and 1. A more extreme one would leave almost no rows
# in the quadratic part of the smoothed loss on one side.
_LEAST_TAIL = 1e-6


@options.public
class FastQuantileRegressor(Regressor):
    """Linear regression for a quantile of y, such as the median or the 90th percentile.

    With `r = y − Xw − b`, it minimises the weighted mean of `r · (quantile − [r < 0])` plus the
    penalty of `FastHuberRegressor`. That is the exact loss, as in scikit-learn's
    `QuantileRegressor` and R's `quantreg`.

    Parameters
    ----------
    quantile : float
        Between 0 and 1.
    alpha : float
        The strength of the penalty, on coefficients in the units of X.
    l1_ratio : float
        The share of the penalty that is L1, which sets coefficients to exactly 0.
    tol : float
        The largest excess allowed. The excess is the objective's distance above its minimum,
        divided by the median nonzero absolute residual.
    {common options}

    Attributes
    ----------
    {common attributes}

    Examples
    --------
    >>> X, y = [[0], [0], [0], [1], [1], [1]], [0.0, 1.0, 2.0, 0.0, 2.0, 4.0]
    >>> FastQuantileRegressor(quantile=0.9).fit(X, y).predict([[0], [1]]).round(3)
    array([2., 4.])
    """

    def __init__(
        self,
        *,
        quantile: float = 0.5,
        alpha: float = 0.0,
        l1_ratio: float = 0.0,
        fit_intercept: bool = True,
        categorical_features: Any = "from_dtype",
        missing: str = "raise",
        tol: float = 1e-6,
        max_iter: int = 1000,
        n_jobs: int | None = None,
        random_state: Any = 0,
        verbose: bool = False,
    ) -> None:
        self.quantile = quantile
        self.alpha = alpha
        self.l1_ratio = l1_ratio
        self.fit_intercept = fit_intercept
        self.categorical_features = categorical_features
        self.missing = missing
        self.tol = tol
        self.max_iter = max_iter
        self.n_jobs = n_jobs
        self.random_state = random_state
        self.verbose = verbose

    @property
    def penalty(self) -> str:
        """One of "l1", "l2" and "elasticnet". scikit-learn's `SelectFromModel` reads it."""
        return penalty_name(self.l1_ratio if self.alpha else 0)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.regressor_tags.poor_score = True  # Its score is D², which is lower than R².
        return tags

    def _quantile(self) -> float:
        return options.number(
            "quantile", self.quantile, include_low=True, low=_LEAST_TAIL, high=1 - _LEAST_TAIL
        )

    def _rule(self) -> ScaleRule:
        return Smoothing(self._quantile(), options.number("tol", self.tol))

    def _solve(self, problem: Problem, task: Task, report: Report) -> Fit:
        found = fit_quantile(problem, task, report)
        warn_of_leverage(found.problem)
        return found

    def _influence(self, problem: Problem, theta: Array, reported: Array, size: float) -> Influence:
        return quantile_influence(problem, theta, self._quantile(), size, np.flatnonzero(reported))

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return D²: the share of the best constant's loss that the fit removes."""
        from sklearn.metrics import d2_pinball_score  # slow to import

        y, fitted, weights = self._scored(X, y, sample_weight)
        return d2_pinball_score(y, fitted, sample_weight=weights, alpha=self._quantile())
