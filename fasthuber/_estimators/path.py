"""Fits along a grid of penalties."""

import numbers
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from sklearn.exceptions import ConvergenceWarning

from .._data import options
from .._data.encoding import Encoding
from .._data.inputs import as_weights
from .._data.pool import Pool
from .._data.progress import progress_bar
from .._data.reader import Reader
from .._data.table import as_table_unless_lazy
from .._kernels.arrays import Array
from .._models.grid import grid
from .._models.path import follow_path
from .._solvers.task import Guess, Task
from .huber import as_threshold
from .messages import ZERO_SCALE_WARNING, convergence_message
from .plan import Plan
from .source import open_source

MOST_ALPHAS = 100_000


@options.public
@dataclass(frozen=True, eq=False)
class Path:
    """What `huber_path` returns: `k` fits, from the strongest penalty to the weakest.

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
    coefs: Array
    intercepts: Array
    deltas: Array
    converged: Array
    _columns: Any = field(default=None, repr=False)  # the fields of their `Encoding`

    @property
    def coef_names(self) -> Array:
        encoding = Encoding(*self._columns or (self.coefs.shape[1], None, {}))
        return np.array(encoding.coefficient_names(), object)


def choose_alphas(alphas: Any, task: Task, paths: int = 1) -> tuple[Array, Guess | None]:
    """Falling penalties, and a start for the first. All `paths` must fit in memory."""
    if not isinstance(alphas, numbers.Integral) and np.ndim(alphas) == 0:
        raise TypeError(f"alphas must be a count, or a list such as [0.1, 1.0]; got {alphas!r}")
    given = None if isinstance(alphas, numbers.Integral) else as_weights(alphas, "alphas", None)
    count = options.count("alphas", alphas) if given is None else len(given)
    if count > MOST_ALPHAS:
        raise ValueError(f"alphas asks for {count:,} fits; the limit is {MOST_ALPHAS:,}")
    options.check_memory(count, "alphas", 8 * paths * (task.problem.d + 1))
    return grid(task, count) if given is None else (np.sort(given)[::-1].copy(), None)


class PathFits(NamedTuple):
    thetas: Array  # a row for each penalty
    deltas: Array
    scales: Array  # 0 unless they were asked for
    converged: Array
    failure: str  # a warning about the fit that was farthest from converging, if any was
    lost_scale: bool


def fit_path(
    task: Task, alphas: Array, first: Guess | None = None, scales: bool = False, bar: Any = None
) -> PathFits:
    """Each fit advances the progress `bar`. Its scale is found only if `scales` asks for that."""
    k, worst, lost = len(alphas), (-1.0, ""), False
    fits = PathFits(
        np.empty((k, task.problem.d + 1)), np.empty(k), np.zeros(k), np.empty(k, bool), "", False
    )
    for k, found in enumerate(follow_path(task, alphas, first)):
        state = found.state
        fits.thetas[k], fits.deltas[k] = found.theta + 0.0, as_threshold(state.delta)
        fits.converged[k], fits.scales[k] = state.converged, found.scale if scales else 0.0
        if not state.converged:
            worst = max(worst, (state.excess, convergence_message(state, task.options, "{}")))
        lost = lost or state.lost_scale
        if bar is not None:
            bar.update(1)
    failed = alphas[~fits.converged]
    where = (
        f" at {len(failed)} of the alphas, the largest being {failed[0]:.3g},"
        if len(failed)
        else ""
    )
    return fits._replace(failure=worst[1].format(where), lost_scale=lost)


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
    plan, reader = Plan.of(locals()), Reader.of(categorical_features, missing)
    with Pool(n_jobs) as pool:
        source = open_source(as_table_unless_lazy(X), y, sample_weight, reader, pool)
        task, encoding = plan.task(source.blocks, 1.0), source.origin.encoding
        alphas, first = choose_alphas(alphas, task)
        with progress_bar(verbose, total=len(alphas), unit="fit") as bar:
            fits = fit_path(task, alphas, first, bar=bar)
        kept = np.ones(encoding.d, bool)
        for factor in encoding.factors:
            kept[factor.start : factor.stop] = (
                task.problem.level_weights[factor.start : factor.stop] > 0
            )
    if fits.failure:
        options.warn(fits.failure, ConvergenceWarning)
    if fits.lost_scale:
        options.warn(ZERO_SCALE_WARNING)
    names = None if encoding.names is None else [str(name) for name in encoding.names]
    coefs = fits.thetas[:, :-1][:, kept]
    columns = (encoding.width, names, encoding.only(kept).levels, None, encoding.gaps)
    return Path(alphas, coefs, fits.thetas[:, -1].copy(), fits.deltas, fits.converged, columns)
