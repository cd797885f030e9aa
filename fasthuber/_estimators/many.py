"""Fit a separate Huber regression to each group of rows, or to each column of y.

One compiled kernel makes all the small fits, in batches that threads share. A fit that is too large
for it, or that it can't prove optimal, is made by `FastHuberRegressor` instead.
"""

import contextlib
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import numpy as np
import scipy.sparse as sp
from sklearn.exceptions import ConvergenceWarning

from .._data import options
from .._data.design import ROW_COST, Design
from .._data.encoding import Encoding, distinct
from .._data.inputs import (
    Origin,
    as_column,
    as_design,
    as_weights,
    check_indexes,
    check_values,
    require_targets,
)
from .._data.labels import as_labels
from .._data.layouts import GRAM_COLUMNS_PER_PRODUCT
from .._data.migrations import migrated_fits
from .._data.options import progress_bar
from .._data.pool import Pool
from .._data.table import Table, as_floats, as_table, names_of
from .._inference.report import AMBIGUOUS_WEIGHTS, WEIGHT_TYPES
from .._inference.summary import intervals
from .._kernels.arrays import Array, frozen
from .._kernels.backend import compiled_kernels
from .._kernels.small import NORMAL_DF, Groups, Results, SmallOptions
from .._solvers.newton import small_options
from .._solvers.threshold import GAUSSIAN_MAD
from .huber import FastHuberRegressor
from .pose import checked_task

# Fits are batched so that one iteration of a batch reads about this many values. A kernel call then
# takes a few milliseconds.
_CALL_WORK = 1 << 20
# A fit that reads more than this many values in a step is better off with the general solver.
_MOST_WORK = 1 << 23
# With more columns than this, LAPACK beats the kernel's own factorisation.
_MOST_COLUMNS = 64


def step_work(n: Array, d: int) -> Array:
    """Estimate a step's work, in values read, for the columns, residuals and Gram matrix."""
    return n * (d + ROW_COST + (d + 1) ** 2 // GRAM_COLUMNS_PER_PRODUCT)


def fit_groups(
    X: Design,
    groups: Groups,
    chosen: Array,
    rule: SmallOptions,
    intercept: bool,
    is_survey: bool,
    out: Results,
    pool: Pool,
) -> Iterator[int]:
    """Fit the `chosen` groups that are small enough, and write the results to `out`.

    Yield the number of fits that converged in each batch. The other fits keep a median of NaN.
    """
    if X.d > _MOST_COLUMNS:
        return iter([])
    counts = groups.stops - groups.starts
    chosen = chosen[step_work(counts[chosen], X.d) <= _MOST_WORK]
    # A new batch starts wherever the running total of the work passes a multiple of `_CALL_WORK`.
    calls = np.cumsum(step_work(counts[chosen], X.d)) // _CALL_WORK
    # No batch has the number -1, so padding with it makes edges of both ends.
    edges = np.flatnonzero(np.diff(calls, prepend=-1, append=-1))

    def run(batch: Array) -> int:
        batch_groups = groups._replace(
            starts=groups.starts[batch], stops=groups.stops[batch], targets=groups.targets[batch]
        )
        found = Results(*(array[batch] for array in out))
        compiled_kernels().fit_groups(X, batch_groups, rule, intercept, is_survey, found)
        for whole, part in zip(out, found, strict=True):
            whole[batch] = part
        return int(np.isfinite(found.medians).sum())

    return pool.map(run, [chosen[a:b] for a, b in pairwise(edges)])


_HINT = '; with missing="drop", fit_many leaves out such rows'


@options.public
@dataclass(frozen=True, eq=False)
class Fits:
    """The results of `fit_many`, with a row for each of `k` fits.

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
        The number of rows that have weight.
    converged : ndarray of shape (k,)
        Whether each fit is within `tol`.
    bse : ndarray of shape (k, p)
        The sandwich standard errors of the `p` parameters, with any intercept's first. They are NaN
        where `summary` would give none.
    df : ndarray of shape (k, p)
        Their degrees of freedom, as in `Summary`.
    """

    labels: Array
    coefs: Array
    intercepts: Array
    scales: Array
    n_rows: Array
    converged: Array
    bse: Array
    df: Array
    _names: list[str] = field(repr=False)

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(migrated_fits(state))

    def conf_int(self, *, level: float = 0.95) -> Array:
        """Confidence intervals of the parameters, in the order of `bse`, of shape (k, p, 2)."""
        params = np.column_stack([self.intercepts, self.coefs])[:, -self.bse.shape[1] :]
        return intervals(params, self.bse, self.df, level)

    def to_frame(self) -> Any:
        """Return a pandas frame indexed by the labels. "se(x0)" holds the standard error of x0."""
        import pandas

        # `bse` has no column for an intercept that wasn't fitted, and `skip` is then 1.
        skip = 1 + len(self._names) - self.bse.shape[1]
        names = ["intercept", *self._names][skip:]
        values = [self.intercepts, *self.coefs.T][skip:]
        heads = distinct(
            [*names, *(f"se({name})" for name in names), "scale", "n_rows", "converged"]
        )
        columns = [*values, *self.bse.T, self.scales, self.n_rows, self.converged]
        return pandas.DataFrame(dict(zip(heads, columns, strict=True)), index=self.labels)


def _read(table: Table, weights: Any, drop_missing: bool, pool: Pool) -> tuple[Design, Array]:
    """Return the checked X and weights. A row that is dropped gets a weight of 0."""
    numbers = table.split().numbers
    if sp.issparse(numbers):
        raise TypeError("fit_many takes dense X: give X.toarray(), or loop over FastHuberRegressor")
    weights = as_weights(1.0 if weights is None else weights, "sample_weight", len(numbers))
    if drop_missing and (gaps := np.isnan(numbers)).any():
        numbers = np.where(gaps, 0, numbers)
        weights = frozen(weights * ~gaps.any(axis=1))
    matrix = as_design(numbers, pool)
    Origin(Encoding(matrix.d, table.names, {}), hint=_HINT).check(matrix, pool)
    return matrix, weights


def _targets(y: Any, name: str, n: int, drop_missing: bool) -> Array:
    """Return one checked column of targets, with NaN for those that are to be dropped."""
    y = as_column(require_targets(y), name, n)
    check_values(np.where(np.isnan(y), 0.0, y) if drop_missing else y, name, hint=_HINT)
    return y


def _by_group(groups: Any, y: Any, weights: Array, drop_missing: bool) -> tuple[list[Any], Groups]:
    """Return the labels of the groups, and the rows of each group's fit."""
    n = len(weights)
    codes, levels, *_ = as_labels(groups, "groups", declared=False)
    if len(codes) != n:
        raise ValueError(f"groups must have one label for each of {n} rows, got {len(codes)}")
    if codes.min() < 0 and not drop_missing:
        raise ValueError(f"groups is missing at row {codes.argmin()}")
    if np.ndim(y) == 2 and np.shape(y)[1] > 1:
        raise ValueError(
            "Give either groups or several columns of y: call fit_many for each column"
        )
    y = _targets(y, "y", n, drop_missing)
    # Every label that occurs gets a fit. The code of a missing label, -1, is not counted.
    present = np.flatnonzero(np.bincount(codes + 1)[1:])
    rows = np.flatnonzero((weights > 0) & (codes >= 0) & ~np.isnan(y))
    # Sort the usable rows by group. NumPy sorts short integers in linear time.
    codes = codes[rows].astype(np.min_scalar_type(len(levels)))
    counts = np.bincount(codes, minlength=len(levels))[present]
    stops = np.cumsum(counts)
    targets = np.zeros(len(present), np.int64)  # Every fit uses the one column of y.
    rows = rows[np.argsort(codes, kind="stable")]
    labels = [levels[k] for k in present]
    return labels, Groups(rows, stops - counts, stops, targets, y[None], weights)


def _by_target(y: Any, weights: Array, drop_missing: bool) -> tuple[list[Any], Groups]:
    """Return the labels of y's columns, and the rows of each column's fit."""
    values = as_floats(require_targets(y), "y")
    columns = values.T if values.ndim == 2 and values.shape[1] else [values]
    labels = names_of(y, "y") or list(range(len(columns)))
    targets = np.array(
        [
            _targets(c, f"y's column {label!r}", len(weights), drop_missing)
            for label, c in zip(labels, columns, strict=True)
        ]
    )
    rows = np.flatnonzero(weights)
    k = len(labels)
    starts, stops = np.zeros(k, np.int64), np.full(k, len(rows))
    if drop_missing and np.isnan(targets).any():  # Each fit then needs its own list of rows.
        kept = ~np.isnan(targets) & (weights > 0)
        rows = np.nonzero(kept)[1].copy()
        stops = np.cumsum(kept.sum(axis=1))
        starts = stops - kept.sum(axis=1)
    return labels, Groups(rows, starts, stops, np.arange(k), frozen(targets), weights)


def _fit_one(
    model: FastHuberRegressor, X: Design, groups: Groups, k: int, weight_type: str, out: Results
) -> bool:
    """Make fit `k` with the estimator, write it to `out`, and return whether it converged."""
    rows = groups.rows[groups.starts[k] : groups.stops[k]]
    A = X.take(rows).array()
    y = groups.y[groups.targets[k], rows]
    weights = groups.weights[rows]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        model.fit(A, y, weights)
        # `summary` refuses a penalised fit or a scale of 0. The standard errors then stay NaN.
        with contextlib.suppress(ValueError):
            summary = model.summary(A, y, sample_weight=weights, weight_type=weight_type)
            # A summary has the intercept first, and `out` has it last.
            found = np.roll([summary.bse, summary.df], -int(model.fit_intercept), axis=1)
            out.errors[k, : len(summary.bse)], out.df[k, : len(summary.bse)] = found
    out.thetas[k] = np.append(model.coef_, model.intercept_)
    out.medians[k] = model.scale_ * GAUSSIAN_MAD
    return model.converged_


def fit_many(
    X: Any,
    y: Any,
    *,
    groups: Any = None,
    sample_weight: Any = None,
    weight_type: str | None = None,
    delta: float | None = None,
    epsilon: float = 1.345,
    alpha: float = 0.0,
    fit_intercept: bool = True,
    missing: str = "raise",
    tol: float = 1e-6,
    n_jobs: int | None = None,
    verbose: bool = False,
) -> Fits:
    """Fit `FastHuberRegressor` to each group of rows, or to each column of y.

    Each fit has its own threshold. Without a penalty, a group needs more rows than parameters. One
    warning counts the fits that lack them, don't converge, have a scale of 0, or can't determine a
    coefficient. None of those stops the others. The other arguments are the
    estimator's and those of its `fit`.

    Parameters
    ----------
    X : array or frame of shape (n, d)
        The features, dense and numeric.
    y : array-like of shape (n,) or (n, k)
        The targets.
    groups : array-like of shape (n,), optional
        A label for each row, in any order.
    weight_type : {"frequency", "probability"}, optional
        As in `summary`. Without it, fractional weights are a survey's, and whole weights above 1
        give no standard errors.
    missing : {"raise", "drop"}
        "drop" leaves a row with a missing value out of the fits that it concerns.

    Examples
    --------
    >>> x = np.arange(12.0)
    >>> y = x * (1 + x % 2) + 0.1 * np.sin(x)
    >>> fits = fit_many(x[:, None], y, groups=["even", "odd"] * 6)
    >>> fits.coefs.round(1)
    array([[1.],
           [2.]])
    """
    task = checked_task(locals())
    shared = {"delta": delta, "epsilon": epsilon, "alpha": alpha, "tol": tol}
    model = FastHuberRegressor(fit_intercept=fit_intercept, n_jobs=n_jobs, **shared)  # type: ignore[arg-type]
    with Pool(n_jobs) as pool:
        table = as_table(X)
        drop_missing = options.choice("missing", missing, ("raise", "drop")) == "drop"
        matrix, weights = _read(table, sample_weight, drop_missing, pool)
        labels, subsets = (
            _by_target(y, weights, drop_missing)
            if groups is None
            else _by_group(groups, y, weights, drop_missing)
        )
        check_indexes(X=table, y=y, groups=groups, sample_weight=sample_weight)
        is_ambiguous = weight_type is None and weights.max() > 1 and not (weights % 1).any()
        weight_type = "probability" if weight_type is None else weight_type
        is_survey = options.choice("weight_type", weight_type, WEIGHT_TYPES) == "probability"

        # Fit the subsets that have enough rows. Under a penalty one row is enough.
        k, d = len(labels), matrix.d
        parameters = d + 1 if fit_intercept else d
        counts = subsets.stops - subsets.starts
        thetas, errors, df = np.full((3, k, d + 1), np.nan)
        out = Results(thetas, errors, df, np.full(k, np.nan))
        converged = counts > (0 if alpha else parameters)
        enough = np.flatnonzero(converged)
        kernel_options = small_options(task)
        with progress_bar(verbose, total=len(enough), unit="fit") as bar:
            for done in fit_groups(
                matrix, subsets, enough, kernel_options, fit_intercept, is_survey, out, pool
            ):
                bar.update(done)
            # The kernel leaves a median of NaN for each fit that it skipped or couldn't prove.
            for j in enough[np.isnan(out.medians[enough])]:
                converged[j] = _fit_one(model, matrix, subsets, j, weight_type, out)
                bar.update(1)

    # Gather the results, with the intercept's standard error moved from last to first.
    names = Encoding(d, table.names, {}).coefficient_names()
    out.df[out.df >= NORMAL_DF] = np.inf
    bse, df = np.roll([out.errors, out.df], 1, axis=2)[:, :, -parameters:]
    if is_ambiguous and not alpha:
        options.warn(f"The standard errors are NaN, since {AMBIGUOUS_WEIGHTS}")
        bse[:] = df[:] = np.nan
    # Text, tuples and labels of mixed types are kept as objects, so that NumPy can't convert them.
    plain = len(set(map(type, labels))) == 1 and not isinstance(labels[0], str | bytes | tuple)
    label_array = np.array(labels) if plain else np.fromiter(labels, object)
    fits = Fits(
        label_array,
        out.thetas[:, :-1] + 0.0,  # Adding 0 makes a copy, and turns -0.0 into 0.0.
        out.thetas[:, -1].copy(),
        out.medians / GAUSSIAN_MAD,
        counts,
        converged,
        bse,
        df,
        names,
    )
    _warn(fits, parameters, not (alpha or is_ambiguous))
    return fits


def _warn(fits: Fits, parameters: int, has_errors: bool) -> None:
    """Give one warning that counts the fits with each kind of fault."""
    too_small = np.isnan(fits.scales)
    failed = ~fits.converged & ~too_small
    faults = {
        f"have no more rows than their {parameters} parameters, and get NaN": too_small,
        "did not converge": failed,
        "have a scale of 0, since over half of their rows fit exactly": fits.scales == 0,
        "have a coefficient that their rows can't determine, whose error is NaN": (
            np.isnan(fits.bse).any(axis=1) & (fits.scales > 0) & has_errors
        ),
    }
    parts = [
        f"{mask.sum()} {fault} (the first is {fits.labels.tolist()[mask.argmax()]!r})"
        for fault, mask in faults.items()
        if mask.any()
    ]
    if parts:
        options.warn(
            f"Of {len(fits.labels)} fits, {'; '.join(parts)}",
            ConvergenceWarning if failed.any() else UserWarning,
        )
