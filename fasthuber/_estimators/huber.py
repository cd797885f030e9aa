"""Fit Huber's M-estimator of regression (Huber, 1973), at once or from a stream of chunks.

The loss is quadratic for residuals up to a threshold, and linear beyond it. By default the
threshold is a multiple of the median absolute residual, as in R's `MASS::rlm`.
"""

from functools import partial
from typing import Any, Self

import numpy as np
from sklearn.exceptions import ConvergenceWarning

from .._data import options
from .._data.blocks import LocalBlocks
from .._data.encoding import INDICATOR_NEEDS, Encoding
from .._data.inputs import require_targets
from .._data.problem import Problem
from .._data.reader import encoding_of
from .._data.table import as_table
from .._inference.influence import Influence, huber_influence
from .._kernels.arrays import Array
from .._models.fit import Fit, Procedure, descend
from .._models.levels import level_weights, references, with_references
from .._models.memory import Memory, in_encoding, with_lone_levels
from .._models.stream import Stream, learn
from .._solvers.task import Guess, Task
from .._solvers.threshold import UNBOUNDED
from .facade import Regressor, ScaledResiduals
from .messages import DISCOUNT_WARNING, FAR_STREAM_WARNING, ZERO_SCALE_WARNING, warn_of_leverage
from .plan import Plan, Source
from .summarise import SummaryRequest, allowed_excess


def as_threshold(delta: float) -> float:
    """Turn the solvers' finite stand-in for an infinite threshold back into infinity."""
    return np.inf if delta >= UNBOUNDED else float(delta)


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

    def _plan(self, given: dict[str, Any]) -> Plan:
        options.flag("warm_start", self.warm_start)
        return Plan.of(given)

    def _procedure(self, source: Source) -> Procedure:
        """With `warm_start`, start from the current fit. New columns and levels start from 0."""
        if not (self.warm_start and hasattr(self, "coef_")):
            return descend
        old, new = self._encoding(), source.origin.encoding
        count = int(np.count_nonzero(self._weights())) if old.levels else old.d
        if len(self.coef_) != count:
            return descend
        coef = self._theta(old)[:-1] if old.levels else self._coef(count)
        places = old.places_of_coefficients(new)
        theta = np.append(np.where(places >= 0, coef[places], 0.0), self.intercept_)
        delta = getattr(self, "delta_", 0.0)
        # A threshold of 0 tells the solver that there is no guess for it.
        return partial(descend, start=Guess(theta, delta if delta < np.inf else 0.0))

    def _conclude(self, found: Fit, source: Source) -> None:
        scale, self._is_tied = found.scale, bool(found.state.tied_scale)
        self._set_scales(found.state.delta, scale, 0.0 if scale else found.least_scale)
        # Keep a summary of the rows, so that `partial_fit` can go on from this fit.
        memory = Memory.of_fit(found, scale or self._least_scale)
        self._remember(memory, source.origin.encoding, found.task)
        if found.state.lost_scale:
            options.warn(ZERO_SCALE_WARNING)
        warn_of_leverage(found.task.problem, source.origin)

    def _remember(self, memory: Memory, encoding: Encoding, task: Task) -> None:
        self._memory = {**memory.to_state(), "used": encoding.used, "ridge": task.penalty.curvature}

    def _set_scales(self, delta: float, scale: float, floor: float) -> None:
        """Store the threshold, the scale, and the `floor` that stands in for a scale of 0."""
        self.delta_ = as_threshold(delta)
        self.scale_ = float(scale)
        self._least_scale = floor

    def _summary_request(self, plan: Plan) -> SummaryRequest:
        title = f"Huber regression: n = {{}}, scale = {self._positive_scale():.4g}"
        return SummaryRequest(plan, title, self._influence, allowed_excess(plan))

    def _influence(
        self, problem: Problem, theta: Array, encoding: Encoding, reported: Array, size: float
    ) -> Influence:
        # Off a tie, few rows lie beyond the threshold, so its own error hardly matters.
        estimated = self.delta is None and not self._is_tied
        return huber_influence(problem, theta, self.delta_, self.scale_, estimated, size)

    def partial_fit(self, X: Any, y: Any, sample_weight: Any = None, *, decay: float = 1.0) -> Self:
        """Update the fit with one chunk of rows, which need not be centred or scaled.

        It goes on from `fit` or from earlier chunks, and may keep up to 32 MB of their rows in
        memory, which a pickle leaves out. Of
        the options, it uses those that define the objective and the input, and `n_jobs`. It
        removes `converged_`, `excess_` and `history_`. A chunk of zero weight changes nothing.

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
        plan = Plan.of({**self.__dict__, "random_state": 0})
        reader = self._reader()
        decay = options.number("decay", decay, include_low=True, high=1.0)
        table = as_table(X)
        if reader.missing == "indicator" or self._means is not None:
            raise ValueError(INDICATOR_NEEDS.format("partial_fit"))

        # Read the chunk. Its new levels add coefficients, and the old ones move to `old_places`.
        resuming = hasattr(self, "_memory")
        if resuming:
            self._check_columns(table)
        split = reader.split(table, self._encoding() if resuming else None)
        known = self._encoding() if resuming else encoding_of(table, split)
        encoding, old_places = known.with_levels_of(split.factors)
        old_used = self._memory["used"] if resuming else None
        with self._pool() as pool:
            rows = reader.encode(table, split, encoding, require_targets(y), sample_weight, pool)
            # A stream that has used all columns goes on with all.
            if len(rows.data.y) and not (resuming and old_used is None):
                rows = rows.compact(pool, old_used)
            data, encoding = rows.checked(pool), rows.origin.encoding
            draft = self._draft(table, y, encoding.width)
            if not len(data.y) or (data.weights is not None and not data.weights.any()):
                return self

            # Set up the stream: this chunk's task, and a memory that summarises the earlier rows.
            task = plan.task(LocalBlocks(data, pool))
            stream = Stream(Memory.empty(encoding.d), 0.0, False, task)
            weights = level_weights(task.problem)
            # These categorical columns get a reference level. Under a penalty none does.
            factors = () if task.penalty.shrinks else encoding.factors
            if resuming:
                memory = Memory.from_state(self._memory)
                if encoding.levels:
                    old_factors = self._encoding().factors if factors else ()
                    memory = with_lone_levels(memory, old_factors, self._weights())
                    weights[old_places] += decay * self._weights()
                memory = in_encoding(memory, encoding, old_places, old_used)
                stream = Stream(
                    memory.decayed(decay), min(self.delta_, UNBOUNDED), not self.scale_, task
                )
                draft._name_columns(self._fitted_names(), encoding.width)
            if not task.penalty.smooth:
                # Under a constraint the choice of reference changes the fit, so it is held at 0.
                problem = task.problem.with_pinned(references(factors, weights, plan.fit_intercept))
                stream = stream._replace(task=task._replace(problem=problem))
            update = learn(stream, data)

        # Store the results.
        theta = with_references(update.memory.past.theta, factors, weights, plan.fit_intercept)
        draft._set_theta(theta, encoding, weights)
        draft._set_scales(update.delta, update.scale, update.floor)
        draft._is_tied = update.memory.tie is not None
        draft._remember(update.memory, encoding, task)
        if update.memory.discounted and not stream.memory.discounted and decay == 1:
            options.warn(DISCOUNT_WARNING)
        draft.solver_, draft.n_iter_ = "newton", max(update.steps, 1)
        draft.n_dropped_ = rows.dropped + (getattr(self, "n_dropped_", 0) if resuming else 0)
        if update.inexact:
            options.warn(ZERO_SCALE_WARNING)
        if update.far:
            options.warn(FAR_STREAM_WARNING, ConvergenceWarning)
        return self._adopt(draft)


def penalty_name(l1_ratio: float) -> str:
    """Return scikit-learn's name for the penalty that has this share of L1."""
    return {0.0: "l2", 1.0: "l1"}.get(l1_ratio, "elasticnet")
