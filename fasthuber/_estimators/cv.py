"""Choose the penalty of a Huber regression by cross-validation.

Each fold fits a path, from the strongest penalty to the weakest. The penalty with the least mean
held-out loss is then fitted to all rows.
"""

import copy
from collections.abc import Iterable
from functools import partial
from typing import Any, NamedTuple, Self

import narwhals.stable.v2 as nw
import numpy as np
import sklearn
from sklearn.exceptions import ConvergenceWarning
from sklearn.metrics import check_scoring
from sklearn.model_selection import check_cv
from sklearn.utils import _safe_indexing, indexable
from sklearn.utils.metadata_routing import (
    UNUSED,
    MetadataRouter,
    MethodMapping,
    get_routing_for_object,
    process_routing,
)

from .._data import options
from .._data.blocks import Block, LocalBlocks
from .._data.inputs import Origin, check_indexes
from .._data.labels import without_views
from .._data.options import progress_bar
from .._data.pool import Pool
from .._data.problem import Problem
from .._data.reader import compacted, require_rows
from .._data.table import as_table
from .._kernels.arrays import Array, frozen
from .._models.levels import level_weights, with_mean_effects
from .._models.path import Fold, follow_path, held_out_loss, shared_scale, until_past_best
from .._models.solve import is_sparse_ridge, uses_gram
from .._solvers.task import Task
from .._solvers.threshold import GAUSSIAN_MAD, ScaleRule
from .facade import ScaledResiduals, TableModel, penalty_name
from .huber import FastHuberRegressor
from .path import choose_alphas, collect
from .pose import checked_task

# scikit-learn's splitters and scorers
# ------------------------------------
# Metadata are the extra arguments, such as `groups`, that a splitter or a scorer asks for.

Metadata = dict[str, Any]


def route(
    owner: Any, scorer: Any, groups: Any, params: Metadata
) -> tuple[Metadata, Metadata, bool]:
    """Share out the extra arguments of `fit` by scikit-learn's metadata routing.

    Return those for the splitter, those for the scorer, and whether the scorer gets the fit's
    weights.
    """
    if not sklearn.get_config()["enable_metadata_routing"]:
        if params:
            raise TypeError(f"fit takes {', '.join(params)} only with enable_metadata_routing=True")
        return {"groups": groups}, {}, True
    if isinstance(owner.cv, Iterable):  # The folds are given, so the groups have done their work.
        groups = None
    routed = process_routing(
        owner, "fit", **params, **({} if groups is None else {"groups": groups})
    )
    for_splitter = dict(routed.get("splitter", {}).get("split", {}))
    if not scorer:
        return for_splitter, {}, True
    # The scorer gets the weights unless it declines them (False) or asks for others by name.
    asked = get_routing_for_object(scorer).score.requests.get("sample_weight")
    return for_splitter, dict(routed.scorer.score), asked in (None, True)


def splits_of(
    cv: Any, data: Block, origin: Origin, metadata: Metadata
) -> list[tuple[Array, Array]]:
    """Return each fold's training and held-out rows, keeping only those of positive weight.

    A fold is skipped if either set is empty.
    """
    splits = []
    # This maps the caller's row numbers to those of the kept rows, with -1 for a dropped row.
    numbers = np.full(origin.total, -1, np.min_scalar_type(-origin.total - 1))
    numbers[origin.kept(np.arange(origin.total))] = np.arange(data.X.n)
    # If rows were dropped, the splitter gets placeholders of the original length.
    X = np.empty((origin.total, 0)) if origin.dropped else data.X.array()
    y = np.nan_to_num(origin.spread(data.y))
    for k, split in enumerate(check_cv(cv).split(X, y, **metadata)):
        try:
            train, test = (
                numbers[np.asarray(part)] if len(part) else numbers[:0] for part in split
            )
        except IndexError as error:
            raise ValueError(f"cv's fold {k} doesn't index the rows of X: {error}") from None
        train, test = train[train >= 0], test[test >= 0]
        if data.weights is not None:
            train, test = train[data.weights[train] > 0], test[data.weights[test] > 0]
        if len(train) and len(test):
            splits.append((train, test))
    if not splits:
        raise ValueError("cv gave no fold with weight in both its training and its held-out rows")
    return splits


def _rows_of(values: Any, rows: Array) -> Any:
    """Take these rows of a table or an array, and keep its type where that can be indexed."""
    if hasattr(values, "schema") and hasattr(values, "take"):  # An Arrow table or batch.
        return type(values).from_arrays(
            [without_views(column).take(rows) for column in values.columns], values.schema.names
        )
    frame = nw.from_native(values, eager_only=True, pass_through=True)
    if isinstance(frame, nw.DataFrame):
        return frame[rows.astype(np.int64)].to_native()
    return _safe_indexing(indexable(values)[0], rows)


class Scoring(NamedTuple):
    """What a scikit-learn scorer needs to judge the fits of each fold."""

    scorer: Any
    model: FastHuberRegressor  # Each fit is written into this model, which is then scored.
    X: Any  # as the caller gave it
    problem: Problem
    metadata: Metadata
    weighted: bool  # whether the scorer gets the fit's weights

    def losses(self, fold: Fold, alphas: Array) -> list[float]:
        """Return the negated held-out score for each alpha."""
        data, origin, model = self.problem.local, self.problem.origin, self.model
        # The caller's X and metadata still have the dropped rows, so their row numbers differ.
        caller_rows = origin.kept(np.arange(origin.total))[fold.rows]
        X, y = _rows_of(self.X, caller_rows), data.y[fold.rows]
        metadata = {
            name: _rows_of(value, caller_rows) if np.shape(value)[:1] == (origin.total,) else value
            for name, value in self.metadata.items()
        }
        weighted = self.weighted and data.weights is not None
        weights = {"sample_weight": data.weights[fold.rows]} if weighted else {}
        losses = []
        for alpha, theta, delta, scale in zip(
            alphas, fold.thetas.T, fold.deltas, fold.scales, strict=True
        ):
            model.alpha = float(alpha)
            model._set_theta(theta, origin.encoding, level_weights(self.problem))
            model._set_scales(delta, scale, self.problem.floored(0.0, theta))
            try:
                losses.append(-float(self.scorer(model, X, y, **metadata, **weights)))
            except TypeError as error:
                if not weights or "sample_weight" not in str(error):
                    raise
                options.warn("scoring takes no sample_weight, so held-out rows count equally")
                losses.append(-float(self.scorer(model, X, y, **metadata)))
        return losses


# The estimator
# -------------

# These options are not passed on to the final `FastHuberRegressor`.
_CV_ONLY_OPTIONS = ("alphas", "cv", "scoring", "verbose")
# Folds need only rank the penalties. So unless Newton's method has a Gram matrix, which makes steps
# cheap, a fold stops once its objective is estimated to be within this many times `tol` of optimal.
_FOLD_LOOSENING = 1000
# That loosening stops at this tolerance, which is far below the differences between penalties.
_FOLD_TOL = 1e-3
# If the grid's last step lowers the held-out loss by more than this share, the fall is taken to be
# more than noise, and `fit` warns that the grid ended too soon.
_STILL_FALLING = 0.02


@options.public
class FastHuberRegressorCV(ScaledResiduals, TableModel):
    """Fit `FastHuberRegressor` with `alpha` chosen by cross-validation.

    Each fold fits a warm-started path, with the held-out rows at weight zero, so X is not copied.
    Folds run on `n_jobs` threads. The other arguments are those of `FastHuberRegressor`, and its
    fitted attributes are repeated here.

    Parameters
    ----------
    alphas : int or array-like
        The penalties, or how many to take from the data, as in `huber_path`. A ridge on wide sparse
        data takes them nearer to its likely best, and stops once the held-out loss plainly rises.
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

    __metadata_request__fit = {"groups": UNUSED}  # Only the splitter may ask for them.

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
        categorical_features: Any = "from_dtype",
        missing: str = "raise",
        solver: str = "auto",
        tol: float = 1e-6,
        max_iter: int = 1000,
        n_jobs: int | None = None,
        random_state: Any = 0,
        verbose: bool = False,
    ) -> None:
        self.alphas = alphas
        self.l1_ratio = l1_ratio
        self.cv = cv
        self.scoring = scoring
        self.delta = delta
        self.epsilon = epsilon
        self.positive = positive
        self.fit_intercept = fit_intercept
        self.categorical_features = categorical_features
        self.missing = missing
        self.solver = solver
        self.tol = tol
        self.max_iter = max_iter
        self.n_jobs = n_jobs
        self.random_state = random_state
        self.verbose = verbose

    @property
    def penalty(self) -> str:
        """One of "l1", "l2" and "elasticnet". scikit-learn's `SelectFromModel` reads it."""
        return penalty_name(self.l1_ratio)

    def get_metadata_routing(self) -> Any:
        """Tell scikit-learn what `fit` passes to the splitter and the scorer."""
        router = MetadataRouter(type(self).__name__).add_self_request(self)
        if hasattr(self.cv, "split"):  # `check_cv` would use up a generator of folds.
            router.add(
                splitter=self.cv, method_mapping=MethodMapping().add(caller="fit", callee="split")
            )
        if self.scoring is not None:
            router.add(
                scorer=self._scorer(),
                method_mapping=MethodMapping().add(caller="fit", callee="score"),
            )
        return router

    def _scorer(self) -> Any:
        """Return scikit-learn's scorer for `scoring`, or None for the default Huber loss."""
        if not (self.scoring is None or isinstance(self.scoring, str) or callable(self.scoring)):
            raise TypeError(f"scoring must be one name or one callable, got {self.scoring!r}")
        return self.scoring and check_scoring(FastHuberRegressor(), self.scoring)

    def fit(
        self, X: Any, y: Any, sample_weight: Any = None, groups: Any = None, **params: Any
    ) -> Self:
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
        **params
            With scikit-learn's metadata routing, what the splitter and the scorer ask for.
        """
        task = checked_task({**vars(self), "alpha": 1.0})  # The paths multiply that penalty.
        scorer = self._scorer()
        shared = {k: v for k, v in self.get_params(False).items() if k not in _CV_ONLY_OPTIONS}
        best = FastHuberRegressor(**shared)
        for_splitter, for_scorer, weighted = route(self, scorer, groups, params)
        with self._pool() as pool:
            table = as_table(X)
            check_indexes(X=table, y=y, groups=groups)
            given, origin = self._reader().learn(table, y, sample_weight, pool)
            require_rows(origin)
            data, origin = compacted(given, origin, pool)
            problem = Problem(LocalBlocks(data, pool, origin), bool(self.fit_intercept))
            draft = self._draft(table, y, origin.encoding.width)
            model = best._draft(table, None, origin.encoding.width)  # With y, it might warn again.
            splits = splits_of(self.cv, given, origin, for_splitter)
            scoring = Scoring(scorer, copy.copy(model), X, problem, for_scorer, weighted)
            alphas, losses, chosen, failure = self._compare(problem, task, splits, scoring)
            best.alpha = model.alpha = float(alphas[chosen])
            best = best._fit_draft(model, problem, checked_task(vars(best)))
        if failure:
            options.warn(failure, ConvergenceWarning)
        is_at_grid_end = len(alphas) > 2 and chosen == len(alphas) - 1
        if np.ndim(self.alphas) == 0 and is_at_grid_end and best.scale_:
            _warn_if_falling(losses.mean(axis=0), alphas)
        # Repeat the fitted attributes of the best estimator on this one.
        fitted = {
            k: v
            for k, v in vars(best).items()
            if k.endswith("_") or k in ("_least_scale", "_names", "_levels", "_means", "_gaps")
        }
        draft.__dict__.update(
            fitted, alpha_=best.alpha, alphas_=alphas, loss_path_=losses.T, best_estimator_=best
        )
        return self._adopt(draft)

    def _compare(
        self, problem: Problem, task: Task, splits: list[tuple[Array, Array]], scoring: Scoring
    ) -> tuple[Array, Array, int, str]:
        """Return the alphas, each fold's losses, the best alpha's place, and any fold's warning."""
        problem.blocks.check()
        # Faint ridges on wide data are slow, so each fold stops once it has passed its best.
        may_stop = np.ndim(self.alphas) == 0 and is_sparse_ridge(problem, task)
        grid = choose_alphas(self.alphas, problem, task, len(splits), near_best=may_stop)[0]
        for stops in (True, False) if may_stop else (False,):
            with progress_bar(self.verbose, total=len(grid) * len(splits), unit="fit") as bar:
                fit_fold = partial(_fit_fold, problem, task, grid, bool(scoring.scorer), stops, bar)
                folds, failures = zip(*problem.blocks.pool.map(fit_fold, splits), strict=True)
            # Compare the penalties that all folds have fitted.
            alphas = grid[: min(len(fold.deltas) for fold in folds)]
            common = [fold.first(len(alphas)) for fold in folds]
            if scoring.scorer:
                losses = criteria = np.array([scoring.losses(fold, alphas) for fold in common])
            else:
                losses, criteria = _huber_losses(problem, task.rule, common)
            if np.isnan(criteria).any(axis=0).all():
                raise ValueError("scoring gave NaN for every alpha")
            chosen = int(np.nanargmin(criteria.mean(axis=0)))
            # If the last of them is best, some fold has stopped too soon.
            if chosen < len(alphas) - 1 or len(alphas) == len(grid):
                break
        return alphas, losses, chosen, next(filter(None, failures), "")


def _fit_fold(
    whole: Problem,
    task: Task,
    alphas: Array,
    with_scales: bool,
    stops: bool,
    bar: Any,
    split: tuple[Array, Array],
) -> tuple[Fold, str]:
    """Fit a path on the training rows. Return it, and any warning that it didn't converge."""
    data, (train, held_out) = whole.local, split
    # Held-out rows get a weight of 0, so that X is not copied.
    weights = frozen(np.bincount(train, minlength=data.X.n) * data.weights_or_ones)
    blocks = LocalBlocks(data._replace(weights=weights), Pool(1, whole.blocks.pool))
    problem = Problem(blocks, whole.fit_intercept)
    if not uses_gram(problem, task):
        tol = max(task.tol, min(_FOLD_LOOSENING * task.tol, _FOLD_TOL))
        task = task._replace(tol=tol, certified=False)
    path = follow_path(problem, task, alphas, None)
    path = until_past_best(path, held_out, data.weights) if stops else path
    fits = collect(path, alphas, bar, with_scales)
    if factors := data.X.factors:  # A level with no training rows gets its column's mean effect.
        for theta in fits.thetas:
            theta[:] = with_mean_effects(theta, factors, problem.level_weights)
    return Fold(held_out, fits.thetas.T.copy(), fits.deltas, fits.scales), fits.failure


def _huber_losses(problem: Problem, rule: ScaleRule, folds: list[Fold]) -> tuple[Array, Array]:
    """Return the held-out Huber losses, and their differences from that of the weakest penalty.

    Both have a row for each fold and a column for each alpha, and all use one threshold. The
    differences choose alpha, because they are taken row by row, and so a gross outlier can't round
    them away.
    """
    theta = folds[0].thetas[:, -1]
    # `ratio` is the threshold over the median absolute residual. It is 0 if the user gave `delta`,
    # and `rule.first` then returns that threshold.
    tied_scales = [scale for fold in folds for scale in fold.scales if scale]
    scale = min(tied_scales) if tied_scales else shared_scale(problem, folds)
    delta = (rule.ratio or 0.0) * GAUSSIAN_MAD * scale
    loss = rule.loss(rule.first(problem, theta, problem.floored(delta, theta)))
    both = list(problem.blocks.pool.map(lambda fold: held_out_loss(problem, fold, loss), folds))
    losses, differences = np.swapaxes(both, 0, 1)
    return losses, differences


def _warn_if_falling(losses: Array, alphas: Array) -> None:
    if losses[-2] - losses[-1] > _STILL_FALLING * abs(losses[-1]):
        options.warn(
            f"The held-out loss was still falling at the grid's least alpha, {alphas[-1]:.3g}: "
            "give alphas that go lower"
        )
