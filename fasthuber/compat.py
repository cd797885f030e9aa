"""scikit-learn's `HuberRegressor`, on fasthuber's solvers."""

from typing import Any, Self

import numpy as np

from ._data import options
from ._data.blocks import LocalBlocks
from ._data.inputs import LARGEST, as_data
from ._estimators.base import LinearModel
from ._estimators.plan import warn_unless_converged
from ._solvers.fit import Fit
from ._solvers.penalty import Penalty
from ._solvers.problem import Problem
from ._solvers.solver import Settings
from ._solvers.threshold import JointThreshold

__all__ = ["HuberRegressor"]


class HuberRegressor(LinearModel):
    """A drop-in for `sklearn.linear_model.HuberRegressor` that is right on unscaled data too.

    Over the coefficients and a scale `σ` together, it minimises
    `Σ sᵢ (σ + 2σ h(rᵢ/σ)) + alpha ‖w‖²`, where `h` is Huber's loss at the threshold `epsilon`.

    Parameters
    ----------
    epsilon : float
        At least 1. Residuals beyond `epsilon * scale_` are outliers.
    max_iter : int
        The most Newton steps.
    alpha : float
        The strength of the L2 penalty, against a sum over the rows.
    warm_start : bool
        Whether `fit` starts from the current coefficients and scale.
    fit_intercept : bool
        Whether to fit an intercept.
    tol : float
        The relative error allowed in the scale. Its square bounds the excess.

    Attributes
    ----------
    coef_ : ndarray of shape (d,)
        The coefficients.
    intercept_ : float
        The intercept.
    scale_ : float
        The fitted `σ`.
    outliers_ : ndarray of shape (n,)
        True for the rows of the fit that are outliers.
    n_iter_ : int
        Newton steps taken.

    Examples
    --------
    >>> X, y = [[0], [1], [2], [3], [4], [5], [6]], [1.1, 2.9, 5.0, 700.0, 9.1, 10.9, 13.0]
    >>> HuberRegressor().fit(X, y).coef_.round(1)
    array([2.])
    """

    def __init__(
        self,
        *,
        epsilon: float = 1.35,
        max_iter: int = 100,
        alpha: float = 0.0001,
        warm_start: bool = False,
        fit_intercept: bool = True,
        tol: float = 1e-05,
    ) -> None:
        self.epsilon = epsilon
        self.max_iter = max_iter
        self.alpha = alpha
        self.warm_start = warm_start
        self.fit_intercept = fit_intercept
        self.tol = tol

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit the model. The arguments are those of `FastHuberRegressor.fit`, in memory."""
        epsilon = options.number("epsilon", self.epsilon, zero=True, low=1.0, high=LARGEST)
        alpha = options.number("alpha", self.alpha, zero=True, high=LARGEST)
        tol = min(max(options.number("tol", self.tol, zero=True), 1e-7), 0.1) ** 2
        most = max(options.count("max_iter", self.max_iter, 0), 1)
        settings, warm = Settings("newton", tol=tol, max_iter=most), self.warm_start
        with self._pool() as pool:
            data = as_data(X, y, sample_weight, pool)
            draft, intercept = self._draft(X, y, data.X.d), self.fit_intercept
            problem = Problem(LocalBlocks(data, pool), options.flag("fit_intercept", intercept))
            warm = options.flag("warm_start", warm) and len(getattr(self, "coef_", ())) == data.X.d
            threshold = JointThreshold(epsilon, epsilon * self.scale_ if warm else 0.0)
            fit = Fit(problem, threshold, settings, self._theta if warm else None)
            outcome = fit.run(Penalty(alpha / problem.weight))
            draft.coef_, draft.intercept_ = outcome.theta[:-1] + 0.0, float(outcome.theta[-1])
            residuals = data.y - data.X.predict(draft.coef_, draft.intercept_, pool)
        draft.scale_, draft.n_iter_ = outcome.delta / epsilon, outcome.n_iter
        draft.outliers_ = np.abs(residuals) > outcome.delta
        self._adopt(draft)
        if outcome.n_iter == most or max(outcome.excess, outcome.mismatch**2) > 1e-6:
            warn_unless_converged(outcome, settings)  # or else only rounding was in the way
        return self
