"""Choosing the penalty by cross-validation."""

from functools import partial
from typing import Any, Self

import numpy as np
from sklearn.metrics import check_scoring
from sklearn.model_selection import check_cv
from sklearn.utils import _safe_indexing, indexable

from .._data import options
from .._data.blocks import LocalBlocks
from .._data.inputs import Data, as_data
from .._data.matrix import frozen
from .._data.pool import Pool
from .._kernels.jit import Array
from .._solvers.path import Fold, held_out_loss, shared_scale
from .._solvers.problem import Problem
from .base import LinearModel
from .path import choose_alphas, fit_path, warn_of_path
from .plan import Plan
from .regressor import FastHuberRegressor

_OWN = ("alphas", "cv", "scoring")


@options.public
class FastHuberRegressorCV(LinearModel):
    """`FastHuberRegressor` with `alpha` chosen by cross-validation.

    Each fold fits a warm-started path, with the held-out rows at weight zero, so X is not copied.
    Folds run on `n_jobs` threads. The other arguments are those of `FastHuberRegressor`, and its
    fitted attributes are repeated here.

    Parameters
    ----------
    alphas : int or array-like
        The penalties, or how many to take from the data, as in `huber_path`.
    cv : int, splitter or iterable of (train, test)
        As in scikit-learn. An integer gives folds of neighbouring rows, unshuffled.
    scoring : str or callable, optional
        A scikit-learn scorer. The default is held-out Huber loss at one threshold for all alphas:
        `delta`, or `epsilon` times the least scale of any alpha's out-of-fold residuals.

    Attributes
    ----------
    alpha_ : float
        The penalty with the least mean loss over the folds.
    alphas_ : ndarray of shape (k,)
        The penalties tried, falling.
    loss_path_ : ndarray of shape (k, n_folds)
        The held-out losses; with `scoring`, minus the scores.
    best_estimator_ : FastHuberRegressor
        The fit on all rows at `alpha_`.

    Examples
    --------
    >>> rng = np.random.default_rng(0)
    >>> X = rng.normal(size=(200, 3))
    >>> y = X @ [2.0, 0.0, -1.0] + 0.1 * rng.standard_t(2, 200)
    >>> FastHuberRegressorCV(l1_ratio=1.0).fit(X, y).coef_.round(1) + 0.0
    array([ 2.,  0., -1.])
    """

    def __init__(
        self,
        *,
        alphas: Any = 20,
        l1_ratio: float = 0.0,
        cv: Any = 5,
        scoring: Any = None,
        delta: float | None = None,
        epsilon: float = 1.345,
        positive: bool = False,
        fit_intercept: bool = True,
        solver: str = "auto",
        tol: float = 1e-6,
        max_iter: int = 1000,
        n_jobs: int | None = None,
        random_state: Any = 0,
    ) -> None:
        self.alphas = alphas
        self.l1_ratio = l1_ratio
        self.cv = cv
        self.scoring = scoring
        self.delta = delta
        self.epsilon = epsilon
        self.positive = positive
        self.fit_intercept = fit_intercept
        self.solver = solver
        self.tol = tol
        self.max_iter = max_iter
        self.n_jobs = n_jobs
        self.random_state = random_state

    def fit(self, X: Any, y: Any, sample_weight: Any = None, groups: Any = None) -> Self:
        """Choose `alpha`, and fit all rows with it.

        Parameters
        ----------
        X : array, frame or sparse matrix of shape (n, d)
            The features, in memory or in a memory map.
        y : array-like of shape (n,)
            The targets.
        sample_weight : array-like of shape (n,), optional
            Frequencies of the rows, in the fits and in the held-out losses.
        groups : array-like of shape (n,), optional
            Labels for a splitter such as `GroupKFold`.
        """
        plan = Plan.of(self.__dict__)
        best = FastHuberRegressor(
            **{k: v for k, v in self.get_params(False).items() if k not in _OWN}
        )
        if not (self.scoring is None or isinstance(self.scoring, str) or callable(self.scoring)):
            raise TypeError(f"scoring must be one name or one callable, got {self.scoring!r}")
        scorer = None if self.scoring is None else check_scoring(best, self.scoring)
        with self._pool() as pool:
            data = as_data(X, y, sample_weight, pool)
            draft = self._draft(X, y, data.X.d)
            splits = _splits(check_cv(self.cv).split(data.X.array(), data.y, groups), data)
            problem = Problem(LocalBlocks(data, pool), plan.fit_intercept)
            alphas = choose_alphas(self.alphas, problem, plan)

            def run(split: tuple[Array, Array]) -> Any:
                counts = np.bincount(split[0], minlength=data.X.n).astype(np.float64)
                weights = frozen(counts if data.weights is None else counts * data.weights)
                blocks = LocalBlocks(data._replace(weights=weights), Pool(1, pool))
                path, worst, _ = fit_path(Problem(blocks, plan.fit_intercept), plan, alphas)
                fold = Fold(split[1], np.vstack([path.coefs.T, path.intercepts]), path.deltas)
                return fold, (path, worst) if worst else None

            folds, failures = zip(*pool.map(run, splits), strict=True)
            if scorer:
                model = best._draft(X, None, data.X.d)
                losses = ranks = np.array([_scores(scorer, model, X, data, f) for f in folds])
            else:
                delta = plan.delta or plan.epsilon * shared_scale(data, list(folds))
                delta = problem.floored(delta, folds[0].thetas[:, -1])
                both = list(pool.map(lambda fold: held_out_loss(data, fold, delta), folds))
                losses, ranks = np.swapaxes(both, 0, 1)
        if np.isnan(ranks).any(axis=0).all():
            raise ValueError("scoring gave NaN for every alpha")
        best.alpha = draft.alpha_ = float(alphas[np.nanargmin(ranks.mean(axis=0))])
        best.fit(data.X.array() if not data.X.mapped else X, data.y, data.weights)
        best._check_columns(X, data.X.d, reset=True)
        fitted = {k: v for k, v in vars(best).items() if k.endswith("_") or k == "_least_scale"}
        draft.__dict__.update(fitted, alphas_=alphas, loss_path_=losses.T, best_estimator_=best)
        self._adopt(draft)
        for path, worst in [failure for failure in failures if failure][:1]:
            warn_of_path(path, worst, plan)
        return self


def _splits(splits: Any, data: Data) -> list[tuple[Array, Array]]:
    """Row numbers of positive weight. A fold with none held out has nothing to say."""
    numbers, kept = np.arange(data.X.n, dtype=np.min_scalar_type(-data.X.n - 1)), []
    for k, split in enumerate(splits):
        try:
            train, test = (
                numbers[np.asarray(rows)] if len(rows) else numbers[:0] for rows in split
            )
        except IndexError as error:
            raise ValueError(f"cv's fold {k} doesn't index the rows of X: {error}") from None
        if data.weights is not None:
            train, test = train[data.weights[train] > 0], test[data.weights[test] > 0]
        if len(train) and len(test):
            kept.append((train, test))
    if not kept:
        raise ValueError("cv gave no fold with weight in both its training and its held-out rows")
    return kept


def _scores(scorer: Any, model: FastHuberRegressor, X: Any, data: Data, fold: Fold) -> list[float]:
    held_out, losses = _safe_indexing(indexable(X)[0], fold.rows), []
    weights = {} if data.weights is None else {"sample_weight": data.weights[fold.rows]}
    for theta, delta in zip(fold.thetas.T, fold.deltas, strict=True):
        model._set_fit(theta, delta, np.nan if model.delta else delta / model.epsilon, 0.0)
        score = partial(scorer, model, held_out, data.y[fold.rows])
        try:
            losses.append(-float(score(**weights)))
        except TypeError as error:
            if not weights or "sample_weight" not in str(error):
                raise
            options.warn("scoring takes no sample_weight, so held-out rows count equally")
            losses.append(-float(score()))
    return losses
