"""`summary`: its checks, the choice of what to report, and its warnings."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from .._data import options
from .._data.blocks import LocalBlocks
from .._data.encoding import Encoding, distinct
from .._data.inputs import warn_of_indexes
from .._data.pool import Pool
from .._data.reader import Rows, positions
from .._inference.clusters import FEW, Clustering, read_groups
from .._inference.covariance import Influence, Model, covariance
from .._inference.summary import Summary
from .._kernels.arrays import Array
from .._models.levels import Singletons, count_parameters, references
from .._solvers.problem import Problem
from .messages import warn_of_leverage
from .plan import Plan

MOST_COLUMNS = 5000  # their Hessian takes 200 MB
_MOST_REPORTED_LEVELS = 100
_ENOUGH_INLIERS = 30  # besides one for each parameter
_ESTIMATE_ERROR = 100  # Newton's estimate of a converged fit's excess may be this many times tol
_HARMLESS_EXCESS = 1e-3
_LISTED = 20  # names in a warning


class Request(NamedTuple):
    plan: Plan
    title: str  # with a place for the sample size
    allowed_excess: float  # of these rows, by Newton's estimate
    few_inliers: str  # what to do about them
    resists_leverage: bool = False
    cov: Any = "sandwich"
    groups: Any = None
    absorb: Any = "auto"
    names: Any = None


def allowed_excess(plan: Plan) -> float:
    return max(_ESTIMATE_ERROR * plan.settings.tol, _HARMLESS_EXCESS)


def _check(request: Request, theta: Array) -> bool:
    """Returns whether the errors are the sandwich's."""
    plan = request.plan
    if theta[-1] and not plan.fit_intercept:
        raise ValueError("fit_intercept has changed since the fit: fit again")
    if plan.alpha or plan.positive:
        kind = "a penalised fit (alpha > 0)" if plan.alpha else "a constrained fit (positive=True)"
        raise ValueError(
            f"Standard errors don't apply to {kind}, whose estimates are biased: fit without it"
        )
    sandwich = options.choice("cov", request.cov, ("sandwich", "classic")) == "sandwich"
    if request.groups is not None and not sandwich:
        raise ValueError("groups needs cov='sandwich'")
    return sandwich


def _renamed(encoding: Encoding, given: Any) -> Encoding:
    if given is None:
        return encoding
    if isinstance(given, str):
        raise TypeError("feature_names must be a sequence of names, not one string")
    names = [str(name) for name in given]
    if len(names) != encoding.width:
        raise ValueError(
            f"feature_names has {len(names)} names, but X has {encoding.width} columns"
        )
    return replace(encoding, names=names)


def _absorbed(absorb: Any, fitted: Encoding) -> set[int]:
    """Positions in the table."""
    if isinstance(absorb, str) and absorb == "auto":
        return {j for j, levels in fitted.levels.items() if len(levels) > _MOST_REPORTED_LEVELS}
    chosen = positions(
        options.columns("absorb", absorb, "auto"), fitted.names, fitted.width, "absorb"
    )
    for j in sorted(chosen - set(fitted.levels)):
        name = j if fitted.names is None else fitted.names[j]
        raise ValueError(f"absorb has {name!r}, which is numeric: list it in categorical_features")
    return chosen


def _counted(rows: Rows, pool: Pool, intercept: bool) -> tuple[Problem, Array]:
    """The rows that count, which lone ones don't, and their weights."""
    blocks: Any = LocalBlocks(rows.data, pool, rows.origin)
    blocks.check()
    alone = Singletons.of(blocks)
    if alone.everything:
        raise ValueError("Every row is alone in a level, so none is left to show the noise")
    blocks = alone.left_out(blocks)
    weights = blocks.local.weights
    return Problem(blocks, intercept), np.ones(blocks.shape.n) if weights is None else weights


def summarise(
    X: Any,
    rows: Rows,
    theta: Array,
    level_weights: Array,
    influence_of: Callable[[Array, Array, int], Influence],
    request: Request,
    pool: Pool,
) -> Summary:
    sandwich = _check(request, theta)
    intercept = request.plan.fit_intercept
    encoding = rows.origin.encoding
    absorbed = _absorbed(request.absorb, encoding.only(level_weights > 0))
    reported = (level_weights > 0) & ~np.isin(encoding.sources(), list(absorbed))
    firsts = references(encoding.factors, level_weights, intercept)
    reported[firsts] = False
    if reported.sum() > MOST_COLUMNS:
        raise ValueError(
            f"summary needs a d × d matrix, so it takes at most {MOST_COLUMNS} columns; the model "
            f"has {reported.sum()}. Those of categorical columns don't count if absorb lists them"
        )
    names = _renamed(encoding, request.names).only(reported).coefficient_names()
    warn_of_indexes(X=X, groups=request.groups)
    codes = [] if request.groups is None else read_groups(request.groups, rows)
    rows.require_some()
    data, (problem, weights) = rows.data, _counted(rows, pool, intercept)
    clusters = [Clustering.of(column, weights) for column in codes]
    if any(clustering.number == 1 for clustering in clusters):
        raise ValueError("groups must name at least 2 groups that have weight")

    places, p = np.flatnonzero(reported), int(reported.sum()) + intercept
    if intercept and not absorbed:
        places, names = np.append(-1, places), distinct(["intercept", *names])
    r = data.X.predict(theta[:-1], theta[-1], pool) - data.y
    influence = influence_of(r, weights, count_parameters(problem))
    which = tuple(k for k, j in enumerate(encoding.levels) if j in absorbed)
    model = Model(problem, data.X, weights, np.append(reported, intercept and not absorbed), which)
    found = covariance(model, influence, sandwich, clusters)

    _warn_of_sample(request, weights, influence, clusters, found.excess, p)
    if found.undetermined[places].any():
        unknown = np.array(names, object)[found.undetermined[places]]
        lone = np.intersect1d(firsts, np.flatnonzero(problem.level_weights == 0))
        lone = lone[~np.isin(encoding.sources()[lone], list(absorbed))]
        _warn_of_undetermined(
            list(unknown), encoding.coefficient_names()[lone[0]] if len(lone) else ""
        )
    if not request.resists_leverage:
        warn_of_leverage(problem, rows.origin)

    counts = " and ".join(str(clustering.number) for clustering in clusters)
    errors = f"clustered in {counts} groups" if clusters else request.cov
    title = f"{request.title.format(f'{problem.weight:.15g}')}, errors {errors}"
    reading = {"width": encoding.width, "names": encoding.names, "levels": encoding.levels}
    if rows.dropped:
        title += f"\nDropped: {rows.dropped} rows with missing values{rows.origin.gaps}"
    if absorbed:
        labels = (
            repr(j if encoding.names is None else encoding.names[j]) for j in sorted(absorbed)
        )
        title += f"\nAbsorbed: {', '.join(labels)}"
    freedom = min((clustering.number - 1 for clustering in clusters), default=np.inf)
    reading = None if absorbed else {**reading, "drop": rows.dropping}  # type: ignore[assignment]
    return Summary(theta, found, places, names, influence.unit, freedom, title, reading)


def _warn_of_undetermined(names: list[str], lone_reference: str) -> None:
    more = f" and {len(names) - _LISTED} more" * (len(names) > _LISTED)
    cause = (
        "they are constant, can't be told apart from other columns, have only outliers, or are "
        "levels with one row"
    )
    if lone_reference:
        cause = (
            f"the reference level {lone_reference!r} has only one row. Put a larger level "
            "first in that column's categories, or absorb the column"
        )
    listed = ", ".join(map(repr, names[:_LISTED]))
    options.warn(f"The data can't determine {listed}{more}, so their errors are NaN: {cause}")


def _warn_of_sample(
    request: Request,
    weights: Array,
    influence: Influence,
    clusters: list[Clustering],
    excess: float,
    p: int,
) -> None:
    size, inliers = weights.sum(), weights[influence.curvatures > 0].sum()
    if (weights != np.rint(weights)).any():
        options.warn(f"sample_weight isn't all integers; its sum, {size:g}, is the sample size")
    if excess > request.allowed_excess:
        options.warn(
            f"The model is not at the optimum of these rows (an excess of about {excess:.1g}): "
            "give summary the X, y and sample_weight of a converged fit"
        )
    if inliers < min(p + _ENOUGH_INLIERS, size / 2) and request.few_inliers:
        options.warn(
            f"Only {inliers:g} rows lie near the fit, too few for standard errors, which come out "
            f"too small: {request.few_inliers}"
        )
    for clustering in clusters:
        if clustering.effective < FEW - 0.5:
            options.warn(
                f"groups has {clustering.number} clusters, which by their sizes count as "
                f"{clustering.effective:.1f} equal ones. With fewer than {FEW}, errors are "
                "unreliable and mostly too small: use finer groups"
            )
