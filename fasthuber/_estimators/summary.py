"""Standard errors, p-values and intervals."""

from typing import Any

import numpy as np
import scipy.sparse as sp
from scipy import special

from .._data import options
from .._data.blocks import LocalBlocks
from .._data.inputs import as_data, as_matrix, warn_of_indexes
from .._data.pool import Pool
from .._kernels.jit import Array
from .._solvers.covariance import MOST_COLUMNS, Covariance, Inseparable, centred, covariance
from .._solvers.problem import Problem
from .plan import Plan


@options.public
class Summary:
    """What `FastHuberRegressor.summary` returns. Print it for a table.

    The intercept comes first, if one was fitted. Tests and intervals use the normal distribution,
    or with `G` groups Student's with `G − 1` degrees of freedom.

    Attributes
    ----------
    params : ndarray of shape (p,)
        The estimates.
    bse : ndarray of shape (p,)
        Their standard errors.
    pvalues : ndarray of shape (p,)
        Two-sided, against a true value of 0.
    """

    def __init__(
        self, model: Any, names: list[str], centre: Array, found: Covariance, title: str
    ) -> None:
        self._theta, self._centre, self._matrix = model._theta, centre, found.matrix
        self._columns = getattr(model, "feature_names_in_", None)
        self._freedom, self._title = found.groups - 1 if found.groups else np.inf, title
        skip, origin = int(not model.fit_intercept), np.append(-centre, 1.0)
        variances = np.append(origin @ found.matrix @ origin, np.diagonal(found.matrix)[:-1])
        self._names = ["intercept", *names][skip:]
        self.params: Array = np.roll(self._theta, 1)[skip:]
        self._unit = model.delta_
        self.bse: Array = self._unit * np.sqrt(np.maximum(variances[skip:], 0.0))
        self._ratios = self.params / np.maximum(self.bse, 1e-300 * np.abs(self.params) + 1e-300)
        self.pvalues: Array = 2 * special.stdtr(self._freedom, -np.abs(self._ratios))

    def _around(self, middle: Array, errors: Array, level: float) -> Array:
        if options.number("level", level, high=1.0) == 1:
            raise ValueError("level must be below 1")
        half = -special.stdtrit(self._freedom, (1 - level) / 2) * errors
        return np.column_stack([middle - half, middle + half])

    def conf_int(self, *, level: float = 0.95) -> Array:
        """Confidence intervals of `params`, of shape (p, 2)."""
        return self._around(self.params, self.bse, level)

    def fitted_interval(self, X: Any, *, level: float = 0.95) -> Array:
        """Confidence intervals of `predict(X)`, of shape (m, 2). They don't cover new targets."""
        columns, d = getattr(X, "columns", None), len(self._centre)
        if not (columns is None or self._columns is None or list(columns) == list(self._columns)):
            raise ValueError("X's column names must be those of the fit, in the same order")
        matrix = as_matrix(X, Pool())
        if matrix.d != d:
            raise ValueError(f"X has {matrix.d} columns, but the model has {d}")
        variances, size = np.empty(matrix.n), max((1 << 20) // d, 1)
        for start in range(0, matrix.n, size):
            rows = matrix[slice(start, min(start + size, matrix.n))].array()
            A = centred(rows.toarray() if sp.issparse(rows) else rows, self._centre)
            variances[start : start + size] = np.einsum("ij,ij->i", A @ self._matrix, A)
        fitted = matrix.predict(self._theta[:-1], self._theta[-1], Pool())
        return self._around(fitted, self._unit * np.sqrt(np.maximum(variances, 0.0)), level)

    def _table(self) -> dict[str, Array]:
        low, high = self.conf_int().T
        ratio = {"z" if self._freedom == np.inf else "t": self._ratios}
        first = {"coef": self.params, "std_err": self.bse}
        return {**first, **ratio, "p_value": self.pvalues, "lower_95": low, "upper_95": high}

    def to_frame(self) -> Any:
        """The table as a pandas frame, indexed by the features' names."""
        import pandas

        return pandas.DataFrame(self._table(), index=self._names)

    def __str__(self) -> str:
        names = [name if name.isprintable() else repr(name) for name in self._names]
        width, table = max(map(len, names)), self._table()
        lines = [self._title, " " * width + "".join(f"{head:>12}" for head in table)]
        for k, name in enumerate(names):
            lines.append(name.ljust(width) + "".join(f"{v[k]:12.4g}" for v in table.values()))
        return "\n".join(lines)

    __repr__ = __str__


def _names(model: Any, given: Any, d: int) -> list[str]:
    if isinstance(given, str):
        raise TypeError("feature_names must be a sequence of names, not one string")
    given = getattr(model, "feature_names_in_", None) if given is None else given
    names = [f"x{j}" for j in range(d)] if given is None else [str(name) for name in given]
    if len(names) != d:
        raise ValueError(f"feature_names has {len(names)} names, but X has {d} columns")
    return names


def _codes(groups: Any, n: int) -> Array:
    labels = np.asarray(groups, None if hasattr(groups, "dtype") else object)
    if labels.shape != (n,):
        raise ValueError(f"groups must have one label for each of {n} rows, got {labels.shape}")
    if hasattr(groups, "isna"):
        missing = np.asarray(groups.isna())
    elif labels.dtype == object:
        missing = np.array([label is None or label != label for label in labels])
    else:
        missing = labels != labels
    if missing.any():
        raise ValueError(f"groups is missing at row {int(np.argmax(missing))}")
    if labels.dtype != object:
        return np.unique(labels, return_inverse=True)[1]
    seen: dict[Any, int] = {}
    return np.array([seen.setdefault(label, len(seen)) for label in labels])


def _check_model(model: Any, plan: Plan) -> None:
    if plan.alpha or plan.positive:
        kind = "a penalised fit (alpha > 0)" if plan.alpha else "a constrained fit (positive=True)"
        raise ValueError(f"Standard errors don't apply to {kind}, whose estimates are biased")
    if not model.scale_:
        raise ValueError("scale_ is 0: over half of the rows fit exactly, so noise has no scale")
    if model.n_features_in_ > MOST_COLUMNS:
        raise ValueError(
            f"summary needs a d × d matrix, so it takes at most {MOST_COLUMNS} columns; "
            f"the model has {model.n_features_in_}"
        )


def summarise(
    model: Any, X: Any, y: Any, weights: Any, cov: str, groups: Any, feature_names: Any
) -> Summary:
    plan = Plan.of(vars(model))
    if model.intercept_ and not plan.fit_intercept:
        raise ValueError("fit_intercept has changed since the fit: fit again")
    _check_model(model, plan)
    sandwich = options.choice("cov", cov, ("sandwich", "classic")) == "sandwich"
    if groups is not None and not sandwich:
        raise ValueError("groups needs cov='sandwich'")
    with model._pool() as pool:
        data = as_data(X, y, weights, pool)
        d = data.X.d
        model._check_columns(X, d)
        warn_of_indexes(X=X, groups=groups)
        names = _names(model, feature_names, d)
        codes = None if groups is None else _codes(groups, data.X.n)
        problem = Problem(LocalBlocks(data, pool), plan.fit_intercept)
    size, p = problem.weight, d + plan.fit_intercept
    if size <= p:
        raise ValueError(f"The sample size (the weights' sum) is {size:g}: it must exceed p = {p}")
    if data.weights is not None and (data.weights % 1).any():
        options.warn(f"sample_weight isn't all integers; its sum, {size:g}, is the sample size")
    centre = problem.centre * plan.fit_intercept
    try:
        found = covariance(
            data, model._theta, model.delta_, centre, plan.fit_intercept, sandwich, codes
        )
    except Inseparable as error:
        named = [repr([*names, "intercept"][j]) for j in error.args]
        listed = ", ".join(named[:20]) + (f" and {len(named) - 20} more" * (len(named) > 20))
        among = " among the rows within delta_" * sandwich
        raise ValueError(
            f"These columns are constant or can't be told apart{among}: {listed}. "
            "Drop or merge some, and fit again"
        ) from None
    if found.groups == 1:
        raise ValueError("groups must name at least 2 groups that have weight")
    if found.excess > max(100 * plan.settings.tol, 1e-3):
        options.warn(
            f"The model is not at the optimum of these rows (an excess of about {found.excess:.1g})"
            ": give summary the X, y and sample_weight of a converged fit"
        )
    if found.inliers < min(p + 30, size / 2):
        options.warn(
            f"Only {found.inliers:g} rows lie within delta_, too few for standard errors, which "
            "come out too small: fit with a larger delta"
        )
    errors = f"clustered in {found.groups} groups" if found.groups else cov
    title = f"Huber regression: n = {size:.15g}, scale = {model.scale_:.4g}, errors {errors}"
    return Summary(model, names, centre, found, title)
