"""One independent fit for each group of rows, or for each target."""

import contextlib
import warnings
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from sklearn.exceptions import ConvergenceWarning

from .._data import options
from .._data.design import Design
from .._data.encoding import Encoding, distinct
from .._data.frames import as_floats, column_names
from .._data.inputs import (
    as_matrix,
    as_targets,
    as_vector,
    as_weights,
    require_targets,
    warn_of_indexes,
)
from .._data.labels import as_labels
from .._data.pool import Pool
from .._data.progress import progress_bar
from .._kernels.arrays import Array, frozen
from .._kernels.operands import Groups, Results
from .._models.many import fit_groups
from .._solvers.methods.small import small_options
from .._solvers.scale.rule import MAD_TO_SD
from .huber import FastHuberRegressor
from .plan import Plan


@options.public
@dataclass(frozen=True, eq=False)
class Fits:
    """What `fit_many` returns: a row for each of `k` fits.

    Attributes
    ----------
    labels : ndarray of shape (k,)
        The groups, sorted; or the names or positions of the targets.
    coefs : ndarray of shape (k, d)
        The coefficients; NaN for a group with too few rows.
    intercepts : ndarray of shape (k,)
        The intercepts.
    scales : ndarray of shape (k,)
        As `scale_` of `FastHuberRegressor`.
    n_rows : ndarray of shape (k,)
        The rows that have weight.
    converged : ndarray of shape (k,)
        Whether each fit is within `tol`.
    bse : ndarray of shape (k, p)
        The sandwich errors of `summary`, the intercept's first; NaN where that has none.
    """

    labels: Array
    coefs: Array
    intercepts: Array
    scales: Array
    n_rows: Array
    converged: Array
    bse: Array
    _names: list[str] = field(repr=False)

    def to_frame(self) -> Any:
        """A pandas frame, indexed by the labels. Errors have columns such as "se(x0)"."""
        import pandas

        skip = 1 + len(self._names) - self.bse.shape[1]
        names, values = ["intercept", *self._names][skip:], [self.intercepts, *self.coefs.T][skip:]
        heads = distinct(
            [*names, *(f"se({name})" for name in names), "scale", "n_rows", "converged"]
        )
        columns = [*values, *self.bse.T, self.scales, self.n_rows, self.converged]
        return pandas.DataFrame(dict(zip(heads, columns, strict=True)), index=self.labels)


def _by_group(groups: Any, y: Any, weights: Array) -> tuple[list[Any], Groups]:
    n = len(weights)
    codes, levels, _ = as_labels(groups, "groups", declared=False)
    if len(codes) != n:
        raise ValueError(f"groups must have one label for each of {n} rows, got {len(codes)}")
    if codes.min() < 0:
        raise ValueError(f"groups is missing at row {codes.argmin()}")
    if np.ndim(y) == 2 and np.shape(y)[1] > 1:
        raise ValueError(
            "Give either groups or several columns of y: call fit_many for each column"
        )
    present = np.flatnonzero(np.bincount(codes))
    rows = np.flatnonzero(weights)
    codes = codes[rows].astype(np.min_scalar_type(len(levels)))  # short ones sort in linear time
    counts = np.bincount(codes, minlength=len(levels))[present]
    stops, targets = np.cumsum(counts), np.zeros(len(present), np.int64)
    rows = rows[np.argsort(codes, kind="stable")]
    return [levels[k] for k in present], Groups(
        rows, stops - counts, stops, targets, as_targets(y, n)[None], weights
    )


def _by_target(y: Any, weights: Array) -> tuple[list[Any], Groups]:
    values = as_floats(require_targets(y), "y")
    columns = values.T if values.ndim == 2 and values.shape[1] else [values]
    labels = list(column_names(y) or range(len(columns)))
    checked = [
        as_vector(c, f"y's column {label!r}", len(weights))
        for label, c in zip(labels, columns, strict=True)
    ]
    rows, k = np.flatnonzero(weights), len(labels)
    return labels, Groups(
        rows,
        np.zeros(k, np.int64),
        np.full(k, len(rows)),
        np.arange(k),
        frozen(np.array(checked)),
        weights,
    )


def _fit_one(model: FastHuberRegressor, X: Design, groups: Groups, k: int, out: Results) -> bool:
    """With the general solver. Returns whether it converged."""
    rows = groups.rows[groups.starts[k] : groups.stops[k]]
    A, y, weights = X.take(rows).array(), groups.y[groups.targets[k], rows], groups.weights[rows]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        model.fit(A, y, weights)
        with contextlib.suppress(ValueError):  # a penalty, or no scale
            errors = model.summary(A, y, sample_weight=weights).bse
            out.errors[k, : len(errors)] = np.roll(errors, -model.fit_intercept)
    out.thetas[k] = np.append(model.coef_, model.intercept_)
    out.medians[k] = model.scale_ * MAD_TO_SD
    return model.converged_


def fit_many(
    X: Any,
    y: Any,
    *,
    groups: Any = None,
    sample_weight: Any = None,
    delta: float | None = None,
    epsilon: float = 1.345,
    alpha: float = 0.0,
    fit_intercept: bool = True,
    tol: float = 1e-6,
    n_jobs: int | None = None,
    verbose: bool = False,
) -> Fits:
    """Fit `FastHuberRegressor` to each group of rows, or to each column of y.

    Each fit has its own threshold. Without a penalty, a group needs more rows than parameters. One
    warning counts those that don't have them, or don't converge; none stops the others. The other
    arguments are the estimator's and those of its `fit`.

    Parameters
    ----------
    X : array or frame of shape (n, d)
        The features, dense and numeric.
    y : array-like of shape (n,) or (n, k)
        The targets.
    groups : array-like of shape (n,), optional
        A label for each row, in any order.

    Examples
    --------
    >>> x = np.arange(12.0)
    >>> fits = fit_many(x[:, None], x * (1 + x % 2), groups=["even", "odd"] * 6)
    >>> fits.coefs.round(1)
    array([[1.],
           [2.]])
    """
    plan = Plan.of(locals())
    shared = {"delta": delta, "epsilon": epsilon, "alpha": alpha, "tol": tol}
    model = FastHuberRegressor(fit_intercept=fit_intercept, n_jobs=n_jobs, **shared)  # type: ignore[arg-type]
    with Pool(n_jobs) as pool:
        matrix = as_matrix(X, pool)
        if matrix.scatters:
            raise TypeError(
                "fit_many takes dense X: give X.toarray(), or loop over FastHuberRegressor"
            )
        weights = as_weights(
            1.0 if sample_weight is None else sample_weight, "sample_weight", matrix.n
        )
        labels, items = _by_target(y, weights) if groups is None else _by_group(groups, y, weights)
        warn_of_indexes(X=X, y=y, groups=groups, sample_weight=sample_weight)
        k, d, counts = len(labels), matrix.d, items.stops - items.starts
        out = Results(np.full((k, d + 1), np.nan), np.full((k, d + 1), np.nan), np.full(k, np.nan))
        converged = counts > (0 if alpha else d + fit_intercept)
        enough = np.flatnonzero(converged)
        rule = small_options(plan.rule, plan.alpha, tol, plan.settings.max_iter)
        with progress_bar(verbose, total=len(enough), unit="fit") as bar:
            for done in fit_groups(matrix, items, enough, rule, fit_intercept, out, pool):
                bar.update(done)
            for j in enough[np.isnan(out.medians[enough])]:
                converged[j] = _fit_one(model, matrix, items, j, out)
                bar.update(1)
    _warn(labels, converged, enough, d + fit_intercept)
    names = Encoding(d, column_names(X), {}).coefficient_names()
    bse = np.roll(out.errors, 1, axis=1)[:, int(not fit_intercept) :]
    plain = len(set(map(type, labels))) == 1 and not isinstance(labels[0], str | bytes | tuple)
    found = np.array(labels) if plain else np.fromiter(labels, object)
    return Fits(
        found,
        out.thetas[:, :-1] + 0.0,
        out.thetas[:, -1].copy(),
        out.medians / MAD_TO_SD,
        counts,
        converged,
        bse,
        names,
    )


def _warn(labels: list[Any], converged: Array, enough: Array, parameters: int) -> None:
    small, failed = len(labels) - len(enough), int((~converged[enough]).sum())
    parts = [f"{small} have no more rows than their {parameters} parameters, and get NaN"] * bool(
        small
    )
    parts += [f"{failed} did not converge"] * bool(failed)
    if parts:
        first = labels[int(converged.argmin())]
        message = (
            f"Of {len(labels)} fits, {' and '.join(parts)}; the first is {first!r}. See `converged`"
        )
        options.warn(message, ConvergenceWarning if failed else UserWarning)
