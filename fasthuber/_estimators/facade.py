"""What the estimators of raw tables share: their common options, `fit` and `summary`."""

import inspect
from typing import Any, Self

import numpy as np
from sklearn.utils.validation import check_is_fitted

from .._data.arrays import is_dask
from .._data.inputs import require_targets, warn_of_indexes
from .._data.reader import Reader
from .._data.table import as_table, as_table_unless_lazy, header_of
from .._inference.summary import Summary
from .._kernels.arrays import Array
from .._models.fit import Fit, Procedure, fit
from .._models.levels import level_weights
from .._solvers.problem import Problem
from .._solvers.state import Record
from .base import LinearModel
from .messages import fit_progress, warn_if_underdetermined, warn_unless_converged
from .plan import Plan
from .source import Source, open_source
from .summarise import SummaryRequest, check_request, summarise

_COMMON_OPTIONS = """fit_intercept : bool
    Whether to fit an intercept, which is never penalised.
categorical_features : "from_dtype" or list of names or positions
    Text, category, enum and dictionary columns are categorical, and so are those listed.
missing : {"raise", "drop", "indicator"}
    "drop" leaves out rows with a missing value in X or y; `predict` gives NaN for them.
    "indicator" keeps rows with gaps in X, and gives each column's gaps a coefficient.
max_iter : int
    The most Newton steps, or epochs.
n_jobs : int or None
    Threads. None uses the cores that the process may use, up to `OMP_NUM_THREADS`. It never
    changes the result.
random_state : int, Generator, RandomState or None
    The seed of any random draws. None takes fresh entropy.
verbose : bool
    Whether to show a progress bar. It needs the extra `fasthuber[progress]`."""

_COMMON_ATTRIBUTES = """coef_ : ndarray
    One for each numeric column and for each level that has weight, in the table's order. Those
    of constant columns and of reference levels are 0.
intercept_ : float
    The intercept.
coef_names_ : ndarray of str
    The names of `coef_`'s entries, such as "distance" and "carrier[UA]".
categories_ : dict
    The levels of each categorical column, by its name or else its position.
solver_ : str
    The solver that finished the fit.
n_iter_ : int
    Newton steps and epochs taken.
converged_ : bool
    Whether the excess is within `tol`. If not, `fit` warns.
excess_ : float
    A bound on the excess; above 1, only an estimate.
history_ : list of dict
    Records of `epoch`, `n_accesses`, `objective`, `seconds`, `delta` and `excess`, which is an
    estimate until the last.
n_dropped_ : int
    Rows left out for a missing value.
n_rounds_ : int
    Only after a fit on Dask input: the trips to the workers and back.
n_features_in_ : int
    The number of columns of X.
feature_names_in_ : ndarray of str
    Their names, if X was a frame whose columns are all named by text."""


class TableModel(LinearModel):
    """A model of numeric and categorical columns."""

    categorical_features: Any
    missing: str

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if cls.__doc__ and "{common options}" in cls.__doc__:
            text = inspect.cleandoc(cls.__doc__).replace("{common options}", _COMMON_OPTIONS)
            cls.__doc__ = text.replace("{common attributes}", _COMMON_ATTRIBUTES)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.categorical = True
        tags.input_tags.sparse = self.missing != "indicator"
        return tags

    def _reader(self) -> Reader:
        return Reader.of(self.categorical_features, self.missing)

    @property
    def coef_names_(self) -> Array:
        check_is_fitted(self)
        return np.array(self._encoding().only(self._weights() > 0).coefficient_names(), object)

    @property
    def categories_(self) -> dict[Any, Array]:
        check_is_fitted(self)
        encoding = self._encoding().only(self._weights() > 0)
        names = encoding.names or range(encoding.width)
        return {names[j]: np.array(levels, object) for j, levels in encoding.levels.items()}


class ScaledResiduals(LinearModel):
    """The methods of models that estimate the noise's scale."""

    scale_: float
    _least_scale: float  # stands in for a scale of 0

    def _positive_scale(self) -> float:
        if not self.scale_:
            raise ValueError(
                "scale_ is 0: over half of the rows fit exactly, so noise has no scale"
            )
        return self.scale_

    def standardized_residuals(self, X: Any, y: Any) -> Array:
        """`(y − predict(X)) / scale_`, on any rows: the way to flag outliers.

        A size above 3 or 4 is unusual. Where `scale_` is 0, the divisor is the least threshold,
        so results stay finite.

        Parameters
        ----------
        X : array, frame or sparse matrix of shape (m, d)
            The features.
        y : array-like of shape (m,)
            The targets.
        """
        if is_dask(X):
            raise TypeError("X is lazy: use (y - predict(X)) / scale_, which stays lazy")
        predictor = self._predictor(X := as_table(X))
        with self._pool() as pool:
            rows, fitted = predictor.read(X, require_targets(y), pool)
        return rows.spread(rows.data.y - fitted) / (self.scale_ or self._least_scale)


class Regressor(TableModel):
    """A model that is one fit. A subclass gives its plan and its procedure, and stores its own
    results.
    """

    verbose: Any
    history_: list[Record]

    def _plan(self, given: dict[str, Any]) -> Plan:
        raise NotImplementedError

    def _procedure(self, source: Source) -> Procedure:
        raise NotImplementedError

    def _coefficients(self, problem: Problem, found: Fit) -> Array:
        return found.theta

    def _conclude(self, found: Fit, source: Source) -> None:
        """Set the draft's own attributes, and warn."""
        raise NotImplementedError

    def _summary_request(self, plan: Plan) -> SummaryRequest:
        raise NotImplementedError

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit the model. A fit that raises or is interrupted leaves it as it was.

        Parameters
        ----------
        X : array, frame, sparse matrix or Dask collection of shape (n, d)
            The features.
        y : array-like of shape (n,)
            The targets.
        sample_weight : array-like of shape (n,), optional
            Frequencies of the rows: a weight of 2 is the row twice.
        """
        plan, reader = self._plan(self.__dict__), self._reader()
        X = as_table_unless_lazy(X)
        with self._pool() as pool:
            source = open_source(X, y, sample_weight, reader, pool)
            return self._adopt(
                self._fitted(self._draft(X, y, source.origin.encoding.width), plan, source)
            )

    def _fitted(self, draft: Self, plan: Plan, source: Source) -> Self:
        task, encoding = plan.task(source.blocks), source.origin.encoding
        with fit_progress(self.verbose, plan.settings.tol) as report:
            found = fit(task, self._procedure(source), report)
        problem, state = task.problem, found.state
        draft._set_theta(self._coefficients(problem, found), encoding, level_weights(problem))
        draft.solver_, draft.n_iter_, draft.history_ = (
            state.solver,
            state.n_iter,
            list(state.history),
        )
        draft.converged_, draft.excess_ = state.converged, state.excess
        draft.n_dropped_ = source.dropped
        warn_unless_converged(state, plan.settings)
        if not task.penalty.shrinks:
            warn_if_underdetermined(problem, source.origin)
        draft._conclude(found, source)
        if source.blocks.rounds is not None:
            draft.n_rounds_ = source.blocks.rounds
        return draft

    def summary(
        self,
        X: Any,
        y: Any,
        *,
        sample_weight: Any = None,
        cov: str = "sandwich",
        groups: Any = None,
        absorb: Any = "auto",
        feature_names: Any = None,
        weight_type: str | None = None,
    ) -> Summary:
        """Standard errors, p-values and intervals of an unpenalised fit.

        Parameters
        ----------
        X : array, frame, sparse matrix or Dask collection of shape (n, d)
            The features of the fit; at most 5,000 coefficients besides the absorbed ones.
        y : array-like of shape (n,)
            Its targets.
        sample_weight : array-like of shape (n,), optional
            Its weights.
        cov : {"sandwich", "classic"}
            "sandwich" allows the noise to differ from row to row. "classic" assumes that it
            doesn't, as statsmodels' `RLM` does.
        groups : array-like of shape (n,) or (n, 2), optional
            Labels of clusters whose rows may share noise. It needs `cov="sandwich"`.
        absorb : "auto" or list of names or positions
            Categorical columns whose effects are allowed for and not reported. "auto" takes
            those with over 100 levels.
        feature_names : sequence of str, optional
            A name for each column of X. By default those of the frame, or x0, x1 and so on.
        weight_type : {"frequency", "probability"}, optional
            "frequency" reads weights as counts, whose sum is the sample size. "probability" reads
            them as a survey's sampling weights, in any unit. The default is "frequency", with a
            warning where the weights don't look like counts.
        """
        check_is_fitted(self)
        request = self._summary_request(self._plan({**self.__dict__, "random_state": 0}))
        request = request._replace(
            cov=cov, groups=groups, absorb=absorb, names=feature_names, weight_type=weight_type
        )
        check_request(request, self._theta())
        self._check_columns(X := as_table_unless_lazy(X))
        request = request._replace(table_names=header_of(X)[0])
        if is_dask(groups):
            from .._data import cluster

            X, y, sample_weight, groups = cluster.persisted_together(X, y, sample_weight, groups)
            request = request._replace(groups=groups.compute())
        warn_of_indexes(X=X, groups=groups)
        with self._pool() as pool:
            source = open_source(X, y, sample_weight, self._reader(), pool, self._encoding())
            return summarise(source, self._theta(), self._weights(), request)
