"""Give every estimator its record of X's columns, its predictions and its pickles.

A fit writes its results to a draft, which is a copy of the estimator, and adopts the draft only at
the end. So a fit that fails leaves the estimator as it was.

`theta` has a coefficient for every level that a dtype declared. The public `coef_` leaves out the
levels that had no weight.
"""

import copy
from typing import Any, NamedTuple, Self
from weakref import WeakKeyDictionary

import numpy as np
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.exceptions import DataConversionWarning
from sklearn.utils.validation import check_is_fitted

from .._data import options
from .._data.encoding import Encoding
from .._data.inputs import check_indexes, check_names, require_targets
from .._data.labels import built_in
from .._data.pool import Pool
from .._data.reader import Reader
from .._data.table import as_table, as_table_unless_lazy, header_of, is_dask
from .._kernels.arrays import Array, dot
from .messages import warn_of_unseen
from .pickles import restored, stored


class Predictor(NamedTuple):
    """What it takes to predict, in this process or on a Dask cluster's workers."""

    reader: Reader
    encoding: Encoding  # the encoding of the levels that had weight
    coef: Array
    intercept: float
    weights: Array  # for each coefficient of a level, the weight that the level had in the fit

    def predict(self, X: Any, pool: Pool | None = None, y: Any = None) -> Array:
        """Return each row's prediction, or given `y`, its residual. A dropped row gets NaN.

        A level that the fit did not see gets the weighted mean of its column's effects.
        """
        pool = pool or Pool()
        data, origin = self.reader.read(as_table(X), self.encoding, y, None, pool, lenient=True)
        origin.check(data.X, pool)
        fitted = data.X.predict(self.coef, self.intercept, pool) if len(data.y) else np.empty(0)
        for j, factor in zip(self.encoding.levels, self.encoding.factors, strict=True):
            if j in origin.unseen:
                # Unseen levels were read as the first level, so swap its effect for the mean.
                (rows, _), part = origin.unseen[j], slice(factor.start, factor.stop)
                effects, weights = self.coef[part], self.weights[part]
                fitted[rows] += dot(effects, weights) / weights.sum() - effects[0]
        if origin.unseen:
            warn_of_unseen(origin)
        return origin.spread(fitted if y is None else data.y - fitted)


# A fit replaces these attributes. Any other attribute is a subclass's or the user's, and stays.
_FITTED = (
    *("coef_", "intercept_", "delta_", "scale_", "solver_", "n_iter_", "converged_", "excess_"),
    *("history_", "n_rounds_", "n_dropped_", "n_features_in_", "feature_names_in_", "outliers_"),
    *("alpha_", "alphas_", "loss_path_", "best_estimator_", "_least_scale", "_levels", "_memory"),
    *("_s_theta", "_is_tied", "_mean_target", "_names", "_means", "_gaps"),
)


# For each model, this caches its `_levels`, and the encoding and weights of the levels that had
# weight. An encoding builds large look-up tables, so it is kept outside the model and its pickle.
_LOOKUPS: "WeakKeyDictionary[Any, tuple[Any, Encoding, Array]]" = WeakKeyDictionary()


class LinearModel(RegressorMixin, BaseEstimator):
    coef_: Array
    intercept_: float
    # This maps a factor's position in X to all levels that its dtype declared, and their weights.
    _levels: dict[int, tuple[list[Any], Array]] = {}
    _names: list[Any] | None = None  # the names of a frame's columns, where they are not all text
    _means: Array | None = None  # the numeric columns' means, if they stand in for missing values
    _gaps: tuple[int, ...] = ()  # the numeric columns whose missing values have a coefficient

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        tags.input_tags.allow_nan = getattr(self, "missing", None) in ("drop", "indicator")
        return tags

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "coef_")

    def __getstate__(self) -> dict[str, Any]:
        return stored(self.__dict__, self._encoding() if hasattr(self, "coef_") else None)

    def __copy__(self) -> Self:
        """Unlike a pickle, a copy keeps all that the model holds."""
        new = type(self).__new__(type(self))
        new.__dict__.update(self.__dict__)
        return new

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        new = memo[id(self)] = copy.copy(self)
        new.__dict__ = copy.deepcopy(self.__dict__, memo)
        return new

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(restored(state))

    def _pool(self) -> Pool:
        return Pool(getattr(self, "n_jobs", None))

    def _reader(self) -> Reader:
        return Reader()

    def _draft(self, X: Any, y: Any, width: int) -> Self:
        """Return an unfitted copy that knows X's columns, and warn if y is a column vector."""
        draft = copy.copy(self)
        for name in _FITTED:
            draft.__dict__.pop(name, None)
        draft._name_columns(header_of(X)[0], width)
        if len(getattr(y, "shape", ())) == 2 or (isinstance(y, list) and np.ndim(y[0]) == 1):
            options.warn(
                "A column-vector y was passed when a 1d array was expected; it is used as one",
                DataConversionWarning,
            )
        return draft

    def _adopt(self, draft: Self) -> Self:
        """Take over the draft's attributes. Call this last: a warning may be raised as an error."""
        self.__dict__ = draft.__dict__
        return self

    def _name_columns(self, names: list[Any] | None, width: int) -> None:
        self.n_features_in_ = int(width)
        self.__dict__.pop("feature_names_in_", None)
        if names and all(isinstance(name, str) for name in names):
            self.feature_names_in_: Array = np.array(names, object)
        elif names:
            self._names = list(map(built_in, names))

    def _fitted_names(self) -> list[Any] | None:
        return (
            self.feature_names_in_.tolist() if hasattr(self, "feature_names_in_") else self._names
        )

    def _check_columns(self, X: Any) -> None:
        """Compare the columns of a `Table` or a Dask collection with those of the fit.

        Call this before reading the values, since a wrong column is the more helpful error.
        """
        names, width = header_of(X)
        model = type(self).__name__
        check_names(model, self._fitted_names(), names)
        if width is not None and width != getattr(self, "n_features_in_", width):
            raise ValueError(
                f"X has {width} features, but {model} is expecting {self.n_features_in_} features "
                "as input"
            )

    def _encoding(self) -> Encoding:
        width = getattr(self, "n_features_in_", np.size(self.coef_))
        levels = {j: labels for j, (labels, _) in self._levels.items()}
        return Encoding(width, self._fitted_names(), levels, self._means, self._gaps)

    def _weights(self, encoding: Encoding | None = None) -> Array:
        """Return a weight for each of the encoding's coefficients: its level's, or 1 if numeric."""
        encoding = encoding or self._encoding()
        weights = np.ones(encoding.d)
        for factor, (_, level_weights) in zip(encoding.factors, self._levels.values(), strict=True):
            weights[factor.start : factor.stop] = level_weights
        return weights

    def _coef(self, count: int) -> Array:
        """Return `coef_`, after checking its shape and the intercept's: users may have set them."""
        coef = np.asarray(self.coef_, np.float64)
        if coef.shape != (count,) or np.size(self.intercept_) != 1:
            raise ValueError(
                f"coef_ has shape {coef.shape} and intercept_ {np.shape(self.intercept_)}, but the "
                f"model's columns need {count} coefficients and one intercept"
            )
        return coef

    def _theta(self, encoding: Encoding) -> Array:
        """Return the coefficients, with 0 for levels that had no weight, and then the intercept."""
        if encoding.used is not None:
            return np.append(encoding.narrowed(self._coef(encoding.width)), self.intercept_)
        kept = self._weights() > 0
        theta = np.append(np.zeros(len(kept)), self.intercept_)
        theta[:-1][kept] = self._coef(int(kept.sum()))
        return theta

    def _set_theta(self, theta: Array, encoding: Encoding, weights: Array) -> None:
        """Store `theta` as `coef_` and `intercept_`, with the levels and their `weights`."""
        # Adding 0 makes a copy, and turns -0.0 into 0.0.
        self.coef_ = encoding.widened(theta[:-1] + 0.0)
        self.intercept_ = float(theta[-1])
        if encoding.means is not None:
            self._means, self._gaps = encoding.means, encoding.gaps
        if encoding.levels:
            pairs = zip(encoding.levels.items(), encoding.factors, strict=True)
            self._levels = {
                j: (levels, weights[f.start : f.stop].copy()) for (j, levels), f in pairs
            }
            self.coef_ = self.coef_[self._weights() > 0]

    def _predictor(self, X: Any) -> Predictor:
        """Check X's columns, and return the predictor. Only the first call works through levels."""
        check_is_fitted(self)
        if not self._levels:
            encoding, weights = self._encoding(), np.empty(0)
        else:
            cached = _LOOKUPS.get(self)
            if cached is None or cached[0] is not self._levels:  # A new fit replaces `_levels`.
                weights = self._weights()
                _LOOKUPS[self] = (
                    self._levels,
                    self._encoding().only(weights > 0),
                    weights[weights > 0],
                )
            _, encoding, weights = _LOOKUPS[self]
        coef = self._coef(encoding.d)
        self._check_columns(X)
        return Predictor(
            self._reader(), encoding, coef, float(np.ravel(self.intercept_)[0]), weights
        )

    def predict(self, X: Any) -> Any:
        """Return the fitted values, as float64. For Dask input they are a lazy Dask array.

        Parameters
        ----------
        X : array, frame, sparse matrix or Dask collection of shape (m, d)
            The features. A frame needs the columns of the fit, in their order.
        """
        X = as_table_unless_lazy(X)
        predictor = self._predictor(X)
        if is_dask(X):
            from .._data import cluster

            return cluster.map_rows(predictor.predict, X)
        with self._pool() as pool:
            return predictor.predict(X, pool)

    def _scored(self, X: Any, y: Any, weights: Any) -> tuple[Array, Array, Array | None]:
        """Return the targets, predictions and weights of the rows that have no missing value."""
        if any(map(is_dask, (X, require_targets(y), weights))):
            from .._data import cluster

            return self._reader().complete(*cluster.computed_together(X, y, weights, self.predict))
        check_indexes(X=X, y=y, sample_weight=weights)
        return self._reader().complete(self.predict(X), y, weights)

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return R², which is not robust: a few gross outliers in y decide it."""
        from sklearn.metrics import r2_score  # slow to import

        y, fitted, weights = self._scored(X, y, sample_weight)
        return r2_score(y, fitted, sample_weight=weights)
