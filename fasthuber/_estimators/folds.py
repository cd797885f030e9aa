"""Split and score the folds of a cross-validation with scikit-learn's splitters and scorers.

Metadata are the extra arguments, such as `groups`, that a splitter or a scorer asks for.
"""

from typing import Any, NamedTuple

import narwhals.stable.v2 as nw
import numpy as np
import sklearn
from sklearn.model_selection import check_cv
from sklearn.utils import _safe_indexing, indexable
from sklearn.utils.metadata_routing import get_routing_for_object, process_routing

from .._data import options
from .._data.labels import without_views
from .._data.reader import Rows
from .._kernels.arrays import Array
from .._models.held_out import Fold
from .._models.levels import level_weights
from .._solvers.problem import Problem
from .huber import FastHuberRegressor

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
    routed = process_routing(
        owner, "fit", **params, **({} if groups is None else {"groups": groups})
    )
    for_splitter = dict(routed.get("splitter", {}).get("split", {}))
    if not scorer:
        return for_splitter, {}, True
    # The scorer gets the weights unless it declines them (False) or asks for others by name.
    asked = get_routing_for_object(scorer).score.requests.get("sample_weight")
    return for_splitter, dict(routed.scorer.score), asked in (None, True)


def splits_of(cv: Any, rows: Rows, metadata: dict[str, Any]) -> list[tuple[Array, Array]]:
    """Return each fold's training and held-out rows, keeping only those of positive weight.

    A fold is skipped if either set is empty.
    """
    data = rows.data
    splits = []
    # This maps the caller's row numbers to those of the kept rows, with -1 for a dropped row.
    numbers = np.full(rows.total, -1, np.min_scalar_type(-rows.total - 1))
    numbers[rows.kept(np.arange(rows.total))] = np.arange(data.X.n)
    # If rows were dropped, the splitter gets placeholders of the original length.
    X, y = (
        (np.empty((rows.total, 0)), np.nan_to_num(rows.spread(data.y)))
        if rows.dropped
        else (data.X.array(), data.y)
    )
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
    """This holds what a scikit-learn scorer needs to judge the fits of each fold."""

    scorer: Any
    model: FastHuberRegressor  # Each fit is written into this model, which is then scored.
    X: Any  # as the caller gave it
    rows: Rows
    problem: Problem
    metadata: Metadata
    weighted: bool  # whether the scorer gets the fit's weights

    def losses(self, fold: Fold, alphas: Array) -> list[float]:
        """Return the negated held-out score for each alpha."""
        data, encoding, model = self.rows.data, self.rows.origin.encoding, self.model
        # The caller's X and metadata still have the dropped rows, so their row numbers differ.
        caller_rows = self.rows.kept(np.arange(self.rows.total))[fold.rows]
        X, y = _rows_of(self.X, caller_rows), data.y[fold.rows]
        metadata = {
            name: _rows_of(value, caller_rows)
            if np.shape(value)[:1] == (self.rows.total,)
            else value
            for name, value in self.metadata.items()
        }
        weighted = self.weighted and data.weights is not None
        weights = {"sample_weight": data.weights[fold.rows]} if weighted else {}  # type: ignore[index]
        losses = []
        for alpha, theta, delta, scale in zip(
            alphas, fold.thetas.T, fold.deltas, fold.scales, strict=True
        ):
            model.alpha = float(alpha)
            model._set_theta(theta, encoding, level_weights(self.problem))
            model._set_scales(delta, scale, self.problem.floored(0.0, theta))
            try:
                losses.append(-float(self.scorer(model, X, y, **metadata, **weights)))
            except TypeError as error:
                if not weights or "sample_weight" not in str(error):
                    raise
                options.warn("scoring takes no sample_weight, so held-out rows count equally")
                losses.append(-float(self.scorer(model, X, y, **metadata)))
        return losses
