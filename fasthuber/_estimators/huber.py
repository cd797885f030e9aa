"""Fit Huber's M-estimator of regression (Huber, 1973), at once or from a stream of chunks.

The loss is quadratic for residuals up to a threshold, and linear beyond it. By default the
threshold is a multiple of the median absolute residual, as in R's `MASS::rlm`.
"""

from dataclasses import replace
from functools import partial
from typing import Any, Self

import numpy as np

from .._data import options
from .._data.blocks import LocalBlocks
from .._data.encoding import INDICATOR_NEEDS, Encoding
from .._data.problem import Problem
from .._data.table import as_table
from .._inference.influence import Influence, huber_influence
from .._inference.leverage import warn_of_leverage
from .._kernels.arrays import Array
from .._models.fit import descend, fit
from .._models.memory import Memory, carried_over
from .._models.stream import Stream, learn
from .._solvers.loop import Fit, Report
from .._solvers.task import Guess, Task
from .._solvers.threshold import UNBOUNDED
from .facade import Regressor, ScaledResiduals, penalty_name
from .messages import ZERO_SCALE_WARNING, warn_of_stream
from .pose import checked_task


@options.public
class FastHuberRegressor(ScaledResiduals, Regressor):
    """Linear regression with the Huber loss, which resists outliers in y, for data in any units.

    It minimises the weighted mean Huber loss of the residuals plus
    `alpha · ((1 − l1_ratio)/2 · ‖w‖² + l1_ratio · ‖w‖₁)`. With the defaults it is the estimator of
    statsmodels' `RLM` and R's `MASS::rlm`.

    Parameters
    ----------
    delta : float, optional
        The residual, in the units of y, at which the loss turns from quadratic to linear. By
        default `epsilon * scale_`, found together with the fit. `np.inf` gives least squares.
    epsilon : float
        The threshold in units of `scale_`. 1.345 is 95% efficient under Gaussian noise.
    alpha : float
        The strength of the penalty, on coefficients in the units of X.
    l1_ratio : float
        The share of the penalty that is L1, which sets coefficients to exactly 0.
    positive : bool
        Whether to keep coefficients at or above 0.
    solver : {"auto", "newton", "sdca", "saga", "sgd"}
        All minimise the same objective. "sdca" needs a pure L2 penalty. "sgd" gives a rough
        answer in few epochs, suits a loose `tol`, and takes neither `l1_ratio` nor `positive`.
    sampling : {"auto", "importance", "tiled", "uniform", "shuffle", "cyclic"} or AliasTable
        How a stochastic solver draws rows, as in `sgd`. Setting it makes `solver="auto"` choose a
        stochastic solver.
    batch_size : int
        The rows in each step of "saga" and "sgd". Setting it makes `solver="auto"` choose "saga".
    tol : float
        The largest excess allowed. The excess is the objective's distance above its minimum,
        divided by half the mean square of the residuals clipped at the threshold. The automatic
        threshold is found to within `√tol`.
    warm_start : bool
        Whether `fit` starts from the current coefficients. Levels are matched by label and
        columns by position, and new ones start from 0.
    {common options}

    Attributes
    ----------
    delta_ : float
        The threshold of the fit. It is no test of outliers: 18% of Gaussian noise lies beyond it.
    scale_ : float
        The weighted median absolute residual over 0.67449, or 0 if most rows fit exactly. Where
        most targets tie and that would leave it at 0, it is that of the other rows.
    {common attributes}

    Examples
    --------
    >>> X, y = [[0], [1], [2], [3], [4], [5], [6]], [1.1, 2.9, 5.0, 700.0, 9.1, 10.9, 13.0]
    >>> FastHuberRegressor().fit(X, y).coef_.round(1)
    array([2.])
    """

    def __init__(
        self,
        *,
        delta: float | None = None,
        epsilon: float = 1.345,
        alpha: float = 0.0,
        l1_ratio: float = 0.0,
        positive: bool = False,
        fit_intercept: bool = True,
        categorical_features: Any = "from_dtype",
        missing: str = "raise",
        solver: str = "auto",
        sampling: Any = "auto",
        batch_size: int = 1,
        tol: float = 1e-6,
        max_iter: int = 1000,
        warm_start: bool = False,
        n_jobs: int | None = None,
        random_state: Any = 0,
        verbose: bool = False,
    ) -> None:
        self.delta = delta
        self.epsilon = epsilon
        self.alpha = alpha
        self.l1_ratio = l1_ratio
        self.positive = positive
        self.fit_intercept = fit_intercept
        self.categorical_features = categorical_features
        self.missing = missing
        self.solver = solver
        self.sampling = sampling
        self.batch_size = batch_size
        self.tol = tol
        self.max_iter = max_iter
        self.warm_start = warm_start
        self.n_jobs = n_jobs
        self.random_state = random_state
        self.verbose = verbose

    @property
    def penalty(self) -> str:
        """One of "l1", "l2" and "elasticnet". scikit-learn's `SelectFromModel` reads it."""
        return penalty_name(self.l1_ratio if self.alpha else 0)

    def _solve(self, problem: Problem, task: Task, report: Report) -> Fit:
        start = self._warm_start(problem.origin.encoding)
        return fit(problem, task, report, partial(descend, start=start))

    def _warm_start(self, new: Encoding) -> Guess | None:
        """Return the current fit in the `new` encoding, with 0 for new columns and levels."""
        if not (self.warm_start and hasattr(self, "coef_")):
            return None
        old = self._encoding()
        count = int(np.count_nonzero(self._weights())) if old.levels else old.d
        if len(self.coef_) != count:
            return None
        coef = self._theta(old)[:-1] if old.levels else self._coef(count)
        places = old.places_of_coefficients(new)
        theta = np.append(np.where(places >= 0, coef[places], 0.0), self.intercept_)
        delta = getattr(self, "delta_", 0.0)
        return Guess(theta, delta if delta < np.inf else 0.0)

    def _store(self, problem: Problem, found: Fit) -> None:
        super()._store(problem, found)
        self._store_scales(found)
        # Keep a summary of the rows, so that `partial_fit` can go on from this fit.
        memory = Memory.of_fit(found, self.scale_ or self._least_scale)
        self._remember(memory, problem.origin.encoding, found.task)
        if found.lost_scale:
            options.warn(ZERO_SCALE_WARNING)
        warn_of_leverage(found.problem)

    def _remember(self, memory: Memory, encoding: Encoding, task: Task) -> None:
        self._memory = {**memory.to_state(), "used": encoding.used, "ridge": task.penalty.curvature}

    def _influence(self, problem: Problem, theta: Array, reported: Array, size: float) -> Influence:
        # Off a tie, few rows lie beyond the threshold, so its own error hardly matters.
        estimated = self.delta is None and not self._is_tied
        return huber_influence(problem, theta, self.delta_, self._positive_scale(), estimated, size)

    def partial_fit(self, X: Any, y: Any, sample_weight: Any = None, *, decay: float = 1.0) -> Self:
        """Update the fit with one chunk of rows, which need not be centred or scaled.

        It goes on from `fit` or from earlier chunks, and may keep up to 32 MB of their rows in
        memory, which a pickle leaves out. Of the options, it uses those that define the objective
        and the input, and `n_jobs`. It removes `converged_`, `excess_` and `history_`. A chunk of
        zero weight changes nothing.

        Parameters
        ----------
        X : array, frame or sparse matrix of shape (m, d)
            The features. A level may first appear in any chunk, and `coef_` grows with it.
        y : array-like of shape (m,)
            The targets.
        sample_weight : array-like of shape (m,), optional
            Frequencies of the rows, on the same scale in every chunk.
        decay : float
            From 0 to 1. It multiplies the weight of all earlier rows.
        """
        task, reader = checked_task({**vars(self), "random_state": 0}), self._reader()
        decay = options.number("decay", decay, include_low=True, high=1.0)
        table, old = as_table(X), None
        if reader.missing == "indicator" or self._means is not None:
            raise ValueError(INDICATOR_NEEDS.format("partial_fit"))
        if hasattr(self, "_memory"):
            self._check_columns(table)
            old = replace(self._encoding(), used=self._memory["used"])
        with self._pool() as pool:
            data, origin = reader.read_chunk(table, old, y, sample_weight, pool)
            draft = self._draft(table, y, origin.encoding.width)
            if not data.weights_or_ones.any():
                return self
            problem = Problem(LocalBlocks(data, pool), bool(self.fit_intercept))
            stream, weights = self._stream(problem, task, old, origin.encoding, decay)
            update, theta, weights = learn(stream, weights)

        draft._set_theta(theta, origin.encoding, weights)
        draft._set_scales(update.delta, update.scale, update.floor)
        draft._is_tied = update.memory.tie is not None
        draft._remember(update.memory, origin.encoding, task)
        draft.solver_, draft.n_iter_ = "newton", max(update.steps, 1)
        draft.n_dropped_ = origin.dropped + (getattr(self, "n_dropped_", 0) if old else 0)
        if old:
            draft._name_columns(self._fitted_names(), old.width)
        warn_of_stream(stream.memory, update, has_decay=decay < 1)
        return self._adopt(draft)

    def _stream(
        self, chunk: Problem, task: Task, old: Encoding | None, new: Encoding, decay: float
    ) -> tuple[Stream, Array]:
        """Return the stream as a chunk arrives, and the weight that each level has had so far."""
        if not old:
            return Stream(Memory.empty(new.d), 0.0, False, chunk, task), np.zeros(new.d)
        memory, weights = Memory.from_state(self._memory), self._weights(old)
        memory, weights = carried_over(memory, weights, old, new, task.penalty.shrinks)
        delta = min(self.delta_, UNBOUNDED)
        return Stream(memory.decayed(decay), delta, not self.scale_, chunk, task), decay * weights
