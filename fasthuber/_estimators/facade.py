"""Give the estimators their common options, and their `fit` and `summary` methods.

These estimators take a table as the user holds it, with categorical columns and missing values. A
subclass of `Regressor` supplies the loss and the fitting procedure.
"""

import inspect
from typing import Any, Self

import narwhals as nw
import numpy as np
from sklearn.utils.validation import check_is_fitted

from .._data.frames import is_dask
from .._data.inputs import as_column, check_indexes, require_targets
from .._data.problem import Problem
from .._data.reader import Reader
from .._data.table import as_table, as_table_unless_lazy, index_of
from .._inference.summary import Summary
from .._kernels.arrays import Array
from .._models.fit import Fit, Procedure, fit
from .._models.levels import level_weights
from .._solvers.state import Record
from .base import LinearModel
from .messages import check_determined, fit_progress, warn_unless_converged
from .plan import Plan, Source, open_source
from .summarise import SummaryRequest, check_request, summarise

# These two texts replace "{common options}" and "{common attributes}" in a subclass's docstring.
_COMMON_OPTIONS = """fit_intercept : bool
    Whether to fit an intercept, which is never penalised.
categorical_features : "from_dtype" or list of names or positions
    Text, category, enum and dictionary columns are categorical, and so are those listed.
missing : {"raise", "drop", "indicator"}
    "drop" leaves out rows with a missing value in X or y; `predict` gives NaN for them.
    "indicator" keeps rows with missing values in X, and fits an effect of being missing in each
    column that has any.
max_iter : int
    The limit on Newton steps, or on epochs (passes over the rows) of a stochastic solver.
n_jobs : int or None
    The number of threads, which never changes the result. None uses the cores that the process
    may use, up to `OMP_NUM_THREADS`.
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
    A bound on the excess, which is the objective's relative distance above its minimum (see
    `tol`). A value above 1 is only an estimate.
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
    """This base class lets a model have categorical columns and missing values."""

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
    """This base class adds standardised residuals to a model that estimates the noise's scale."""

    scale_: float
    _is_tied = False  # whether most targets tie, so that the scale is that of the other rows
    _least_scale: float  # the least threshold that a fit allows, which stands in for a scale of 0

    def _positive_scale(self) -> float:
        if not self.scale_:
            raise ValueError(
                "scale_ is 0: over half of the rows fit exactly, so noise has no scale"
            )
        return self.scale_

    def standardized_residuals(self, X: Any, y: Any) -> Array:
        """Return `(y − predict(X)) / scale_` for any rows. Use it to flag outliers.

        An absolute value above 3 or 4 is unusual. Where `scale_` is 0, the divisor is the least
        threshold that a fit allows, so results stay finite.

        Parameters
        ----------
        X : array, frame, sparse matrix or Dask collection of shape (m, d)
            The features. The result is in memory in any case.
        y : array-like of shape (m,)
            The targets.
        """
        if is_dask(X):
            from .._data import cluster

            fitted, y, _ = cluster.computed_together(X, require_targets(y), None, self.predict)
            self._reader().complete(fitted, y, None)  # This checks the targets.
            return (as_column(y, "y", len(fitted)) - fitted) / (self.scale_ or self._least_scale)
        X = as_table(X)
        predictor = self._predictor(X)
        with self._pool() as pool:
            rows, fitted = predictor.read(X, require_targets(y), pool)
        return rows.spread(rows.data.y - fitted) / (self.scale_ or self._least_scale)


class Regressor(TableModel):
    """This base class runs one fit and summarises it. A subclass fills in the methods below."""

    verbose: Any
    history_: list[Record]
    _mean_target: float | None = None  # By this, `summary` knows the rows and weights of a fit.

    def _plan(self, given: dict[str, Any]) -> Plan:
        """Check the options, which `given` holds by name."""
        raise NotImplementedError

    def _procedure(self, source: Source) -> Procedure:
        """Return the function that finds the fit."""
        raise NotImplementedError

    def _coefficients(self, problem: Problem, found: Fit) -> Array:
        """Return the coefficients to store, with the intercept last."""
        return found.theta

    def _conclude(self, found: Fit, source: Source) -> None:
        """Store the results that only this subclass has, and give its warnings.

        It is called on the draft: the copy of the estimator that a fit fills in.
        """
        raise NotImplementedError

    def _summary_request(self, plan: Plan) -> SummaryRequest:
        """Return the estimator's part of a summary: its title and its influence function."""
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
        plan = self._plan(self.__dict__)
        reader = self._reader()
        X = as_table_unless_lazy(X)
        with self._pool() as pool:
            source = open_source(X, y, sample_weight, reader, pool)
            draft = self._draft(X, y, source.origin.encoding.width)
            return self._adopt(self._fit_draft(draft, plan, source))

    def _fit_draft(self, draft: Self, plan: Plan, source: Source) -> Self:
        """Fit the rows of `source`, and store the results in `draft`, an unfitted copy of self."""
        task = plan.task(source.blocks)
        encoding = source.origin.encoding
        check_determined(task, source.origin)
        with fit_progress(self.verbose, plan.settings.tol) as report:
            found = fit(task, self._procedure(source), report, encoding.indicators())
        problem, state = task.problem, found.state
        draft._set_theta(self._coefficients(problem, found), encoding, level_weights(problem))
        draft.solver_ = state.solver
        draft.n_iter_ = state.n_iter
        draft.history_ = list(state.history)
        draft.converged_, draft.excess_ = state.converged, state.excess
        draft.n_dropped_ = source.dropped
        draft._mean_target = None if task.penalty.shrinks else problem.mean_target
        warn_unless_converged(state, plan.settings)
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
        """Compute the standard errors, p-values and intervals of an unpenalised fit.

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
            them as a survey's sampling weights, in any unit. The default is "probability" if a
            weight is fractional or `groups` is given. Other whole weights above 1 are refused.
        """
        check_is_fitted(self)
        # A fixed seed keeps the check of the options from drawing on the user's generator.
        request = self._summary_request(self._plan({**self.__dict__, "random_state": 0}))
        name = getattr(y, "name", None) if nw.dependencies.is_into_series(y) else None
        request = request._replace(
            cov=cov,
            groups=groups,
            absorb=absorb,
            names=feature_names,
            weight_type=weight_type,
            mean_target=self._mean_target,
            target_name=str(name or "y"),
        )
        check_request(request, self.intercept_)
        X = as_table_unless_lazy(X)
        self._check_columns(X)
        if groups is not None and (is_dask(X) or is_dask(groups)):
            from .._data import cluster

            X, y, sample_weight, groups = cluster.persisted_together(X, y, sample_weight, groups)
            request = request._replace(groups=groups.compute() if is_dask(groups) else groups)
        labelled = y.compute() if is_dask(y) and index_of(request.groups) is not None else y
        check_indexes(X=X, y=labelled, groups=request.groups)
        with self._pool() as pool:
            source = open_source(X, y, sample_weight, self._reader(), pool, self._encoding())
            encoding = source.origin.encoding
            return summarise(source, self._theta(encoding), self._weights(encoding), request)
