"""Fit the model of scikit-learn's `HuberRegressor` by Newton's method.

Unlike `FastHuberRegressor`, it finds the scale by minimising one objective jointly with the
coefficients. The excess of a fit is that objective's relative distance above its minimum.
"""

from typing import Any, Self

import numpy as np

from ._data import options
from ._data.inputs import LARGEST
from ._data.reader import Reader
from ._data.table import as_table
from ._estimators.facade import ScaledResiduals
from ._estimators.messages import warn_unless_converged
from ._estimators.pose import read_problem
from ._linalg.penalty import Penalty
from ._models.fit import descend
from ._solvers.loop import History
from ._solvers.task import Guess, Task
from ._solvers.threshold import JointRule

__all__ = ["HuberRegressor"]

# `tol` is clipped to this range. Its square is the excess allowed, and rounding keeps a fit from
# reaching an excess much below the square of the lower end.
_FINEST_TOL, _LOOSEST_TOL = 1e-7, 0.1
# A fit that stalls with no more excess than this was stopped only by rounding, so it doesn't warn.
_HARMLESS_EXCESS = 1e-6


class HuberRegressor(ScaledResiduals):
    """A drop-in for `sklearn.linear_model.HuberRegressor` that is right on unscaled data too.

    Over the coefficients and a scale `σ` together, it minimises
    `Σ sᵢ (σ + 2σ h(rᵢ/σ)) + alpha ‖w‖²`, where `h` is Huber's loss at the threshold `epsilon`,
    `sᵢ` and `rᵢ` are a row's weight and residual, and `w` holds the coefficients.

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
        The relative error allowed in the scale. Its square bounds the objective's relative
        distance above its minimum.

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
        epsilon = options.number("epsilon", self.epsilon, include_low=True, low=1.0, high=LARGEST)
        alpha = options.number("alpha", self.alpha, include_low=True, high=LARGEST)
        tol = min(max(options.number("tol", self.tol, include_low=True), _FINEST_TOL), _LOOSEST_TOL)
        max_steps = max(options.count("max_iter", self.max_iter, 0), 1)
        intercept = options.flag("fit_intercept", self.fit_intercept)
        warm = options.flag("warm_start", self.warm_start)
        with self._pool() as pool:
            X = as_table(X)
            problem = read_problem(X, y, sample_weight, self._reader(), intercept, pool)
            data, encoding = problem.local, problem.origin.encoding
            draft = self._draft(X, y, encoding.width)
            # The solver minimises a mean over the rows, and `alpha` is set against their sum.
            penalty = Penalty(alpha / problem.weight)
            task = Task(JointRule(epsilon), penalty, tol=tol**2, max_iter=max_steps)
            warm = warm and len(getattr(self, "coef_", ())) == encoding.width
            start = Guess(self._theta(encoding), epsilon * self.scale_) if warm else None
            found = descend(problem, task, History(problem), start)
            draft._set_theta(found.theta, encoding, np.empty(0))
            residuals = data.y - data.X.predict(found.theta[:-1], draft.intercept_, pool)
        draft.scale_, draft.n_iter_ = found.delta / epsilon, found.n_iter
        draft.outliers_ = np.abs(residuals) > found.delta
        # `delta_error` is the relative error of the scale, so its square compares with the excess.
        if found.n_iter == max_steps or max(found.excess, found.delta_error**2) > _HARMLESS_EXCESS:
            warn_unless_converged(found)
        return self._adopt(draft)

    def _reader(self) -> Reader:
        return Reader(categories=False)
