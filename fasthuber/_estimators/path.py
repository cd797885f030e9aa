"""Fit Huber regressions along a falling grid of penalties, each fit starting from the last."""

import numbers
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from sklearn.exceptions import ConvergenceWarning

from .._data import options
from .._data.blocks import outside
from .._data.encoding import Encoding
from .._data.inputs import as_weights
from .._data.migrations import migrated_path
from .._data.options import progress_bar
from .._data.pool import Pool
from .._data.problem import Problem
from .._data.reader import Reader
from .._data.table import as_table_unless_lazy
from .._kernels.arrays import Array
from .._models.path import follow_path, grid, grid_near_best
from .._solvers.loop import Fit
from .._solvers.task import Guess, Task
from .facade import as_threshold
from .messages import ZERO_SCALE_WARNING, convergence_message
from .pose import checked_task, read_problem

MOST_ALPHAS = 100_000  # A path has at most this many fits. It is only a generous guard.


@options.public
@dataclass(frozen=True, eq=False)
class Path:
    """The `k` fits of `huber_path`, from the strongest penalty to the weakest.

    Attributes
    ----------
    alphas : ndarray of shape (k,)
        The penalties, falling.
    coefs : ndarray of shape (k, d)
        The coefficients, a row for each fit.
    coef_names : ndarray of str
        Their names.
    intercepts : ndarray of shape (k,)
        The intercepts.
    deltas : ndarray of shape (k,)
        The thresholds.
    converged : ndarray of shape (k,)
        Whether each fit is within `tol`.
    """

    alphas: Array
    intercepts: Array
    deltas: Array
    converged: Array
    _coefs: Array = field(repr=False)  # those of the used columns
    _columns: Any = field(repr=False)  # the fields of their `Encoding`

    @cached_property
    def coefs(self) -> Array:
        return Encoding(*self._columns).widened(self._coefs)

    @property
    def coef_names(self) -> Array:
        return np.array(replace(Encoding(*self._columns), used=None).coefficient_names(), object)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "coefs"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(migrated_path(state))


def choose_alphas(
    alphas: Any, problem: Problem, task: Task, paths: int = 1, near_best: bool = False
) -> tuple[Array, Guess | None]:
    """Return the penalties in falling order, and a start for the first fit if one is known.

    `alphas` is a list of penalties, or how many to take from the data. The coefficients of `paths`
    such paths, at 8 bytes each, must fit in memory. With `near_best`, ridges from the data span
    only those that may predict best.
    """
    if not isinstance(alphas, numbers.Integral) and np.ndim(alphas) == 0:
        raise TypeError(f"alphas must be a count, or a list such as [0.1, 1.0]; got {alphas!r}")
    given = None if isinstance(alphas, numbers.Integral) else as_weights(alphas, "alphas", None)
    count = options.count("alphas", alphas) if given is None else len(given)
    if count > MOST_ALPHAS:
        raise ValueError(f"alphas asks for {count:,} fits; the limit is {MOST_ALPHAS:,}")
    options.check_memory(count, "alphas", 8 * paths * (problem.d + 1))
    if near_best:
        return grid_near_best(problem, count), None
    return grid(problem, task, count) if given is None else (np.sort(given)[::-1].copy(), None)


class PathFits(NamedTuple):
    thetas: Array  # a row for each penalty
    deltas: Array
    scales: Array  # 0 unless they were asked for, or are those of the rows off a tie
    converged: Array
    failure: str  # a warning about the fit that was farthest from converging; empty if all did
    lost_scale: bool  # whether any fit had a scale of 0


def collect(fits: Iterable[Fit], alphas: Array, bar: Any, with_scales: bool = False) -> PathFits:
    """Keep what is reported of the `fits`, which may end before the `alphas` do."""
    kept, failures, lost_scale = [], [], False
    for found in fits:
        scale = found.scale if with_scales else found.tied_scale
        kept.append((found.coefficients, as_threshold(found.delta), scale, found.converged))
        if not found.converged:  # The message has a place for the alphas that fail.
            failures.append((found.excess, convergence_message(found, "{}")))
        lost_scale = lost_scale or found.lost_scale
        bar.update(1)
    thetas, deltas, scales, converged = map(np.array, zip(*kept, strict=True))
    thetas += 0.0  # This turns -0.0 into 0.0.
    failure = ""
    if failures:
        largest = alphas[converged.argmin()]
        where = f" at {len(failures)} of the alphas, the largest being {largest:.3g},"
        failure = max(failures)[1].format(where)
    return PathFits(thetas, deltas, scales, converged, failure, lost_scale)


def huber_path(
    X: Any,
    y: Any,
    *,
    alphas: Any = 20,
    l1_ratio: float = 0.0,
    sample_weight: Any = None,
    delta: float | None = None,
    epsilon: float = 1.345,
    positive: bool = False,
    fit_intercept: bool = True,
    categorical_features: Any = "from_dtype",
    missing: str = "raise",
    solver: str = "auto",
    tol: float = 1e-6,
    max_iter: int = 1000,
    n_jobs: int | None = None,
    random_state: Any = 0,
    verbose: bool = False,
) -> Path:
    """Fit `FastHuberRegressor` at falling penalties, each fit starting from the last.

    The other arguments are the estimator's and those of its `fit`.

    Parameters
    ----------
    alphas : int or array-like
        The penalties, in any order; or how many to take from the data. They are then evenly spaced
        in the logarithm, from one that leaves no coefficient (almost none, without L1) to one that
        hardly acts.

    Examples
    --------
    >>> X, y = [[0], [1], [2], [3], [4], [5], [6]], [1.1, 2.9, 5.0, 700.0, 9.1, 10.9, 13.0]
    >>> huber_path(X, y, alphas=2, l1_ratio=1.0).coefs.round(1)
    array([[0.],
           [2.]])
    """
    task = checked_task({**locals(), "alpha": 1.0})  # The path multiplies that penalty.
    reader = Reader.of(categorical_features, missing)
    with Pool(n_jobs) as pool:
        X = as_table_unless_lazy(X)
        problem = read_problem(X, y, sample_weight, reader, fit_intercept, pool)
        alphas, first = choose_alphas(alphas, problem, task)
        with progress_bar(verbose, total=len(alphas), unit="fit") as bar:
            fits = collect(follow_path(problem, task, alphas, first), alphas, bar)
        # As in `coef_`, a categorical column's levels are reported only if they have weight.
        encoding = problem.origin.encoding
        kept = outside(encoding.factors, encoding.d)
        if encoding.factors:
            kept |= problem.level_weights > 0
    if fits.failure:
        options.warn(fits.failure, ConvergenceWarning)
    if fits.lost_scale:
        options.warn(ZERO_SCALE_WARNING)
    names = None if encoding.names is None else [str(name) for name in encoding.names]
    coefs = fits.thetas[:, :-1][:, kept]
    levels = encoding.only(kept).levels
    columns = (encoding.width, names, levels, None, encoding.gaps, encoding.used)
    return Path(alphas, fits.thetas[:, -1].copy(), fits.deltas, fits.converged, coefs, columns)
