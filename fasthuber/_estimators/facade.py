"""Give the estimators that take raw tables their common options, `fit` and `summary`."""

import inspect
from typing import Any, Self

import narwhals as nw
import numpy as np
from sklearn.utils.validation import check_is_fitted

from .._data.inputs import as_column, check_indexes, require_targets
from .._data.problem import Problem
from .._data.reader import Reader
from .._data.table import as_table, as_table_unless_lazy, is_dask
from .._inference.influence import Influence
from .._inference.report import Request, check_request, summarise
from .._inference.summary import Summary
from .._kernels.arrays import Array
from .._models.levels import level_weights
from .._solvers.loop import Fit, Report
from .._solvers.task import Task
from .._solvers.threshold import UNBOUNDED, ScaleRule
from .base import LinearModel
from .messages import check_determined, fit_progress, warn_unless_converged
from .pose import checked_task, read_problem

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


def as_threshold(delta: float) -> float:
    """Turn the solvers' finite stand-in for an infinite threshold back into infinity."""
    return np.inf if delta >= UNBOUNDED else float(delta)


def penalty_name(l1_ratio: float) -> str:
    """Return scikit-learn's name for the penalty that has this share of L1."""
    return {0.0: "l2", 1.0: "l1"}.get(l1_ratio, "elasticnet")


class TableModel(LinearModel):
    """A model that may have categorical columns and missing values."""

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
    """A model that estimates the noise's scale."""

    scale_: float
    _is_tied = False  # whether most targets tie, so that the scale is that of the other rows
    _least_scale: float  # the least threshold that a fit allows, which stands in for a scale of 0

    def _positive_scale(self) -> float:
        if not self.scale_:
            raise ValueError(
                "scale_ is 0: over half of the rows fit exactly, so noise has no scale"
            )
        return self.scale_

    def _set_scales(self, delta: float, scale: float, floor: float) -> None:
        """Store the threshold, the scale, and the `floor` that stands in for a scale of 0."""
        self.delta_ = as_threshold(delta)
        self.scale_, self._least_scale = float(scale), floor

    def _store_scales(self, found: Fit) -> None:
        scale, self._is_tied = found.scale, bool(found.tied_scale)
        self._set_scales(
            found.delta, scale, 0.0 if scale else found.problem.floored(0.0, found.theta)
        )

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
            residuals = predictor.predict(X, pool, require_targets(y))
        return residuals / (self.scale_ or self._least_scale)


class Regressor(TableModel):
    """A model of one fit. A subclass gives its loss, its fitting function and its influence."""

    verbose: Any
    fit_intercept: bool
    _mean_target: float | None = None  # By this, `summary` knows the rows and weights of a fit.

    def _rule(self) -> ScaleRule | None:
        """Check the options of the loss, and return its rule. None stands for Huber's."""
        return None

    def _solve(self, problem: Problem, task: Task, report: Report) -> Fit:
        raise NotImplementedError

    def _influence(self, problem: Problem, theta: Array, reported: Array, size: float) -> Influence:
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
        task, reader = checked_task(vars(self), self._rule()), self._reader()
        X = as_table_unless_lazy(X)
        with self._pool() as pool:
            problem = read_problem(X, y, sample_weight, reader, self.fit_intercept, pool)
            draft = self._draft(X, y, problem.origin.encoding.width)
            return self._adopt(self._fit_draft(draft, problem, task))

    def _fit_draft(self, draft: Self, problem: Problem, task: Task) -> Self:
        check_determined(problem, task)
        with fit_progress(self.verbose, task.tol) as report:
            found = self._solve(problem, task, report)
        warn_unless_converged(found)
        draft._store(problem, found)
        if problem.blocks.rounds is not None:
            draft.n_rounds_ = problem.blocks.rounds
        return draft

    def _store(self, problem: Problem, found: Fit) -> None:
        """Set the fitted attributes. A subclass adds its own, and gives its warnings."""
        self._set_theta(found.coefficients, problem.origin.encoding, level_weights(problem))
        self.solver_, self.n_iter_, self.history_ = found.solver, found.n_iter, found.history
        self.converged_, self.excess_ = found.converged, found.excess
        self.n_dropped_ = problem.origin.dropped
        self._mean_target = None if found.task.penalty.shrinks else problem.mean_target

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
        task = checked_task({**vars(self), "random_state": 0}, self._rule())
        if self.intercept_ and not self.fit_intercept:
            raise ValueError("fit_intercept has changed since the fit: fit again")
        check_request(task, cov, groups, weight_type)
        target = getattr(y, "name", None) if nw.dependencies.is_into_series(y) else None
        X = as_table_unless_lazy(X)
        self._check_columns(X)
        if groups is not None and (is_dask(X) or is_dask(groups)):
            from .._data import cluster

            X, y, sample_weight, groups = cluster.with_groups(X, y, sample_weight, groups)
        check_indexes(X=X, y=y, groups=groups)
        request = Request(
            cov, groups, absorb, feature_names, weight_type, target, self.missing, task.tol
        )
        with self._pool() as pool:
            reading = self._reader(), self.fit_intercept, pool, self._encoding()
            problem = read_problem(X, y, sample_weight, *reading)
            encoding = problem.origin.encoding
            theta, weights = self._theta(encoding), self._weights(encoding)
            return summarise(problem, theta, weights, self._mean_target, self._influence, request)
