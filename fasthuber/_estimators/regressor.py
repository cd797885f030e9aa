"""The estimator."""

from typing import TYPE_CHECKING, Any, Self

from sklearn.utils.validation import check_is_fitted

from .._data import options
from .._data.blocks import LocalBlocks, as_blocks
from .._data.inputs import as_data
from .._solvers.fit import Fit
from .._solvers.memory import Memory
from .._solvers.problem import Problem
from .._solvers.stream import learn
from .base import LinearModel
from .plan import AT_FLOOR, Plan, progress_bar, warn_unless_converged

if TYPE_CHECKING:
    from .summary import Summary


@options.public
class FastHuberRegressor(LinearModel):
    """Linear regression with the Huber loss, for data in any units.

    It minimises the weighted mean Huber loss of the residuals plus
    `alpha · ((1 − l1_ratio)/2 · ‖w‖² + l1_ratio · ‖w‖₁)`. With the defaults it is the estimator of
    statsmodels' `RLM` and R's `MASS::rlm`.

    Parameters
    ----------
    delta : float, optional
        The residual, in the units of y, at which the loss turns from quadratic to linear. By
        default `epsilon * scale_`, found together with the fit.
    epsilon : float
        The threshold in units of `scale_`. 1.345 is 95% efficient under Gaussian noise.
    alpha : float
        The strength of the penalty, on coefficients in the units of X. The intercept is free.
    l1_ratio : float
        The share of the penalty that is L1, which sets coefficients to exactly 0.
    positive : bool
        Whether to keep coefficients at or above 0.
    fit_intercept : bool
        Whether to fit an intercept.
    solver : {"auto", "newton", "sdca", "saga", "sgd"}
        All minimise the same objective. "sdca" needs a pure L2 penalty. "sgd" gives a rough
        answer in few epochs, suits a loose `tol`, and takes neither `l1_ratio` nor `positive`.
    sampling : {"auto", "importance", "uniform", "shuffle", "cyclic"} or AliasTable
        How a stochastic solver draws rows. Setting it makes "auto" choose such a solver.
    batch_size : int
        Rows a step, for "saga" and "sgd". Setting it makes "auto" choose "saga".
    tol : float
        The most excess allowed: the objective's distance above its minimum, over half the mean
        square of the clipped residuals. The automatic threshold is found to within `√tol`.
    max_iter : int
        The most epochs, or Newton steps.
    warm_start : bool
        Whether `fit` starts from the current coefficients, if there are as many as X has columns.
    n_jobs : int or None
        Threads. None uses the cores that the process may use, up to `OMP_NUM_THREADS`. It never
        changes the result.
    random_state : int, Generator, RandomState or None
        The seed of the stochastic solvers. None takes fresh entropy.
    verbose : bool
        Whether to show a progress bar with the excess. It needs the extra `fasthuber[progress]`.

    Attributes
    ----------
    coef_ : ndarray of shape (d,)
        The coefficients. Those of constant columns are 0.
    intercept_ : float
        The intercept.
    delta_ : float
        The threshold of the fit.
    scale_ : float
        The weighted median absolute residual over 0.67449, or 0 if most rows fit exactly.
    solver_ : str
        The solver that finished the fit.
    n_iter_ : int
        Epochs and Newton steps taken; after `partial_fit`, those of the last chunk.
    converged_ : bool
        Whether the excess is within `tol`. If not, `fit` warns. `partial_fit` removes it.
    excess_ : float
        A bound on the excess; above 1, only an estimate. `partial_fit` removes it.
    history_ : list of dict
        Records of `epoch`, `n_accesses`, `objective`, `seconds`, `delta` and `excess`, which is an
        estimate until the last. `partial_fit` removes it.
    n_rounds_ : int
        Only after a fit on Dask input: the trips to the workers and back.
    n_features_in_ : int
        The number of columns.
    feature_names_in_ : ndarray of shape (d,)
        Their names, if X was a frame whose columns are all named by text.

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
        self.solver = solver
        self.sampling = sampling
        self.batch_size = batch_size
        self.tol = tol
        self.max_iter = max_iter
        self.warm_start = warm_start
        self.n_jobs = n_jobs
        self.random_state = random_state
        self.verbose = verbose

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit the model. A refused or interrupted fit leaves it as it was.

        Parameters
        ----------
        X : array, frame, sparse matrix or Dask collection of shape (n, d)
            The features.
        y : array-like of shape (n,)
            The targets.
        sample_weight : array-like of shape (n,), optional
            Frequencies of the rows: a weight of 2 is the row twice.
        """
        plan, warm = Plan.of(self.__dict__), options.flag("warm_start", self.warm_start)
        with self._pool() as pool:
            blocks = as_blocks(X, y, sample_weight, pool)
            draft = self._draft(X, y, blocks.d)
            problem, penalty = Problem(blocks, plan.fit_intercept), plan.penalty(plan.alpha)
            warm = warm and len(getattr(self, "coef_", ())) == blocks.d
            threshold = plan.threshold(getattr(self, "delta_", 0.0) if warm else 0.0)
            fit = Fit(problem, threshold, plan.settings, self._theta if warm else None)
            with progress_bar(self.verbose, plan.settings.tol) as report:
                outcome = fit.run(penalty, report)
            theta, probe = outcome.theta, outcome.probe
            scale, zero = outcome.delta / plan.epsilon, outcome.at_floor
            if plan.delta:
                scale = problem.scale(probe, 0.0)
                zero = problem.floored(scale, theta) > scale
            inexact = outcome.at_floor and not problem.fits_exactly(probe, theta)
            memory = Memory.of_fit(problem, fit.solver.past(penalty, probe), scale)
            scales = (0.0, problem.floored(0.0, theta)) if zero else (scale, 0.0)
        draft._set_fit(theta, outcome.delta, *scales)
        draft._memory = memory.to_state()
        draft.solver_, draft.n_iter_, draft.history_ = (
            outcome.solver,
            outcome.n_iter,
            outcome.history,
        )
        draft.converged_, draft.excess_ = outcome.converged, outcome.excess
        if not isinstance(blocks, LocalBlocks):
            draft.n_rounds_ = blocks.rounds
        self._adopt(draft)
        warn_unless_converged(outcome, plan.settings)
        if inexact:
            options.warn(AT_FLOOR)
        return self

    def _set_fit(self, theta: Any, delta: float, scale: float, floor: float) -> None:
        self.coef_, self.intercept_ = theta[:-1] + 0.0, float(theta[-1])
        self.delta_, self.scale_, self._least_scale = float(delta), float(scale), floor

    def partial_fit(self, X: Any, y: Any, sample_weight: Any = None, *, decay: float = 1.0) -> Self:
        """Learn from one chunk, in raw units, and keep none of its rows.

        It goes on from `fit` or from earlier chunks. Of the options, it uses those that define the
        objective, and `n_jobs`. A chunk of zero weight changes nothing.

        Parameters
        ----------
        X : array, frame or sparse matrix of shape (m, d)
            The features.
        y : array-like of shape (m,)
            The targets.
        sample_weight : array-like of shape (m,), optional
            Frequencies of the rows, on the same scale in every chunk.
        decay : float
            From 0 to 1. It multiplies the weight of all earlier rows.
        """
        plan, decay = Plan.of(self.__dict__), options.number("decay", decay, zero=True, high=1.0)
        with self._pool() as pool:
            data = as_data(X, y, sample_weight, pool, allow_no_weight=True)
            before, draft = None, self._draft(X, y, data.X.d)
            if hasattr(self, "_memory"):
                self._check_columns(X, data.X.d)
                draft.__dict__.pop("feature_names_in_", None)
                if hasattr(self, "feature_names_in_"):
                    draft.feature_names_in_ = self.feature_names_in_
                before = Memory.from_state(self._memory).faded(decay)
            if data.weights is not None and not data.weights.any():
                return self
            threshold = plan.threshold(self.delta_ if before else 0.0)
            threshold.at_floor = bool(before and not self.scale_)
            blocks, penalty = LocalBlocks(data, pool), plan.penalty(plan.alpha)
            new = learn(blocks, plan.fit_intercept, before, threshold, penalty)
        draft._set_fit(new.memory.past.theta, new.delta, new.scale, new.floor)
        draft._memory, draft.solver_, draft.n_iter_ = new.memory.to_state(), "newton", new.steps
        self._adopt(draft)
        if new.inexact:
            options.warn(AT_FLOOR)
        return self

    def summary(
        self,
        X: Any,
        y: Any,
        *,
        sample_weight: Any = None,
        cov: str = "sandwich",
        groups: Any = None,
        feature_names: Any = None,
    ) -> "Summary":
        """Standard errors, p-values and intervals of an unpenalised fit, in one pass over X.

        Parameters
        ----------
        X : array, frame or sparse matrix of shape (n, d)
            The features of the fit; at most 5,000 columns.
        y : array-like of shape (n,)
            Its targets.
        sample_weight : array-like of shape (n,), optional
            Its weights, read as counts: their sum is the sample size.
        cov : {"sandwich", "classic"}
            "sandwich" allows the noise to differ from row to row. "classic" assumes that it
            doesn't, and equals the default of statsmodels' `RLM`.
        groups : array-like of shape (n,), optional
            Labels of clusters whose rows may share noise. It needs `cov="sandwich"`.
        feature_names : sequence of str, optional
            By default those of the frame, or x0, x1 and so on.

        Examples
        --------
        >>> X, y = [[0], [1], [2], [3], [4], [5], [6]], [1.1, 2.9, 5.0, 700.0, 9.1, 10.9, 13.0]
        >>> FastHuberRegressor().fit(X, y).summary(X, y).conf_int().round(1)[1]
        array([2., 2.])
        """
        from .summary import summarise

        check_is_fitted(self)
        return summarise(self, X, y, sample_weight, cov, groups, feature_names)
