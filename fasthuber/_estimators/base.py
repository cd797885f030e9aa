"""What the estimators share: prediction, column names, pickles and all-or-nothing fits."""

import copy
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.exceptions import DataConversionWarning
from sklearn.utils.validation import check_is_fitted, validate_data

from .._data import options
from .._data.inputs import as_matrix, as_vector, warn_of_indexes
from .._data.pool import Pool
from .._data.tables import is_dask
from .._kernels.jit import Array

FORMAT = 1  # of pickles; see docs/architecture.md before changing what is stored


class LinearModel(RegressorMixin, BaseEstimator):
    coef_: Array
    intercept_: float
    scale_: float
    _least_scale: float  # stands in for a scale of 0

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "coef_")

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "format": FORMAT}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if state["format"] > FORMAT:
            raise ValueError(f"This pickle has format {state['format']}: upgrade fasthuber")
        self.__dict__.update({name: value for name, value in state.items() if name != "format"})

    @property
    def _theta(self) -> Array:
        return np.append(self.coef_, self.intercept_).astype(np.float64, copy=False)

    def _draft(self, X: Any, y: Any, d: int) -> Self:
        """An unfitted copy that knows X's columns. Nothing changes until `_adopt` takes it."""
        draft = copy.copy(self)
        for name in [name for name in draft.__dict__ if name.endswith("_")]:
            delattr(draft, name)
        draft._check_columns(X, d, reset=True)
        if len(getattr(y, "shape", ())) == 2 or (isinstance(y, list) and np.ndim(y[0]) == 1):
            options.warn(
                "A column-vector y was passed when a 1d array was expected; it is used as one",
                DataConversionWarning,
            )
        return draft

    def _adopt(self, draft: Self) -> None:
        self.__dict__ = draft.__dict__

    def _check_columns(self, X: Any, d: int, reset: bool = False) -> None:
        header = X._meta if is_dask(X) else X
        header = header if hasattr(header, "columns") else np.empty((0, d))
        validate_data(self, header, reset=reset, skip_check_array=True)

    def _pool(self) -> Pool:
        return Pool(getattr(self, "n_jobs", None))

    def predict(self, X: Any) -> Any:
        """`X @ coef_ + intercept_`, as float64. For Dask input it is a lazy Dask array.

        Parameters
        ----------
        X : array, frame, sparse matrix or Dask collection of shape (m, d)
            The features. A frame needs the columns of the fit, in their order.
        """
        check_is_fitted(self)
        theta = self._theta
        if is_dask(X):
            from .._data import cluster

            lazy = cluster.predict(X, theta)
            self._check_columns(X, int(np.nan_to_num(X.shape[1], nan=len(self.coef_))))
            return lazy
        with self._pool() as pool:
            if hasattr(X, "columns"):  # wrong columns explain more than their contents would
                self._check_columns(X, 0)
            matrix = as_matrix(X, pool)
            if not hasattr(X, "columns"):
                self._check_columns(X, matrix.d)
            return matrix.predict(theta[:-1], theta[-1], pool)

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """R², which is not robust: a few gross outliers in y decide it."""
        from sklearn.metrics import r2_score  # slow to import

        vectors = y, self.predict(X), sample_weight
        y, fitted, weights = (v.compute() if is_dask(v) else v for v in vectors)
        return r2_score(y, fitted, sample_weight=weights)

    def standardized_residuals(self, X: Any, y: Any) -> Any:
        """`(y − predict(X)) / scale_`, on any rows: the way to flag outliers.

        A size above 3 or 4 is unusual. `delta_` is no such test, since 18% of Gaussian noise lies
        beyond it. Where `scale_` is 0, the divisor is the least threshold, so results stay finite.

        Parameters
        ----------
        X : array, frame or sparse matrix of shape (m, d)
            The features.
        y : array-like of shape (m,)
            The targets.
        """
        if is_dask(X):
            raise TypeError("X is lazy: use (y - predict(X)) / scale_, which stays lazy")
        fitted = self.predict(X)
        warn_of_indexes(X=X, y=y)
        return (as_vector(y, "y", len(fitted)) - fitted) / (self.scale_ or self._least_scale)
