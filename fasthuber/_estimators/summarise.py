"""`summary`: its checks, and the choice of the rows that count and the coefficients to report."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from .._data import options
from .._data.blocks import Block, Blocks
from .._data.encoding import Encoding, distinct
from .._data.reader import positions
from .._inference.clusters import Clustering, crossed, read_groups
from .._inference.deciders import FEW_TAIL_ROWS
from .._inference.errors import errors_of
from .._inference.influence import Influence
from .._inference.model import Model
from .._inference.summary import Summary
from .._kernels.arrays import Array
from .._models.levels import Singletons, references
from .._solvers.problem import Problem
from .messages import warn_of_leverage
from .plan import Plan
from .source import Source
from .summary_warnings import (
    warn_of_few_deciders,
    warn_of_left_out,
    warn_of_undetermined,
    warn_of_weights,
    warn_unless_optimal,
)

MOST_COLUMNS = 5000  # At most this many coefficients are reported. Their Hessian takes 200 MB.
# A factor with more levels is absorbed by default, since nobody reads so long a table.
_MOST_REPORTED_LEVELS = 100
_ESTIMATE_ERROR = 100  # Newton's estimate of a converged fit's excess may be this many times tol.
# An excess below this moves an estimate by a small share of its error, in all but huge data.
_HARMLESS_EXCESS = 1e-3


class SummaryRequest(NamedTuple):
    """The first fields come from the estimator, and the others from the caller."""

    plan: Plan
    title: str  # the heading, with a place for the sample size
    influence_of: Callable[[Model, Array], Influence]  # from the model and theta
    allowed_excess: float  # the allowed excess of these rows, by Newton's estimate
    resists_leverage: bool = False
    cov: Any = "sandwich"
    groups: Any = None
    absorb: Any = "auto"
    names: Any = None
    weight_type: Any = None
    table_names: Any = None  # those of X itself, which need not be text


def allowed_excess(plan: Plan) -> float:
    return max(_ESTIMATE_ERROR * plan.settings.tol, _HARMLESS_EXCESS)


def check_request(request: SummaryRequest, theta: Array) -> None:
    plan = request.plan
    if theta[-1] and not plan.fit_intercept:
        raise ValueError("fit_intercept has changed since the fit: fit again")
    if plan.alpha or plan.positive:
        kind = "a penalised fit (alpha > 0)" if plan.alpha else "a constrained fit (positive=True)"
        raise ValueError(
            f"Standard errors don't apply to {kind}, whose estimates are biased: fit without it"
        )
    if request.weight_type is not None:
        options.choice("weight_type", request.weight_type, ("frequency", "probability"))
    if options.choice("cov", request.cov, ("sandwich", "classic")) == "classic":
        if request.groups is not None:
            raise ValueError("groups needs cov='sandwich'")
        if request.weight_type == "probability":
            raise ValueError("weight_type='probability' needs cov='sandwich'")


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


def _absorbed(absorb: Any, fitted: Encoding, weights: Array) -> set[int]:
    """Positions in the table."""
    if isinstance(absorb, str) and absorb == "auto":
        counts = (np.count_nonzero(weights[f.start : f.stop]) for f in fitted.factors)
        return {
            j
            for j, count in zip(fitted.levels, counts, strict=True)
            if count > _MOST_REPORTED_LEVELS
        }
    chosen = positions(
        options.columns("absorb", absorb, "auto"), fitted.names, fitted.width, "absorb"
    )
    for j in sorted(chosen - set(fitted.levels)):
        name = j if fitted.names is None else fitted.names[j]
        raise ValueError(f"absorb has {name!r}, which is numeric: list it in categorical_features")
    return chosen


def _first_missing(block: Block, codes: Array) -> list[int]:
    return (-1 - codes[codes < 0][:1]).tolist()


def _clusterings(groups: Any, source: Source, problem: Problem) -> list[Clustering]:
    """Make a clustering for each column of `groups`, and one for the intersection of two."""
    columns, clusters = [] if groups is None else read_groups(groups, source.total), []
    if len(columns) == 2 and not source.blocks.local:
        raise ValueError(
            "With Dask input, groups may have only one column: compute() the data for two"
        )
    for codes in columns:
        if codes.min() < 0:  # A missing label matters only in a row that was kept.
            marked = source.blocks.distribute(np.where(codes < 0, -1 - np.arange(len(codes)), 0))
            for row in source.blocks.sum(_first_missing, state=marked)[:1]:
                raise ValueError(f"groups is missing at row {row}")
    for codes in (
        [*columns, crossed(columns[0] + 1, columns[1] + 1)] if len(columns) == 2 else columns
    ):
        clusters.append(
            Clustering.of(problem, source.blocks.distribute(codes), int(codes.max()) + 1)
        )
    if any(clustering.number == 1 for clustering in clusters):
        raise ValueError("groups must name at least 2 groups that have weight")
    return clusters


def _problems(blocks: Blocks, intercept: bool) -> tuple[Problem, Problem]:
    """Return the problem of all rows, and that without the rows that are alone in a level."""
    blocks.check()
    whole, alone = Problem(blocks, intercept), Singletons.of(blocks)
    if alone.everything:
        raise ValueError("Every row is alone in a level, so none is left to show the noise")
    return whole, Problem(alone.left_out(blocks), intercept) if len(alone.rows) else whole


def summarise(
    source: Source, theta: Array, level_weights: Array, request: SummaryRequest
) -> Summary:
    encoding, intercept = source.origin.encoding, request.plan.fit_intercept
    absorbed_columns = _absorbed(
        request.absorb,
        replace(encoding, names=request.table_names or encoding.names),
        level_weights,
    )
    if absorbed_columns and not source.blocks.local:
        raise ValueError(
            "With Dask input no effects can be absorbed: give absorb=[], or compute() the data"
        )
    absorbed = np.isin(encoding.sources(), list(absorbed_columns))
    reported = (level_weights > 0) & ~absorbed
    firsts = references(encoding.factors, level_weights, intercept)
    reported[firsts] = False
    if reported.sum() > MOST_COLUMNS:
        raise ValueError(
            f"summary needs a d × d matrix, so it takes at most {MOST_COLUMNS} columns; the model "
            f"has {reported.sum()}. Those of categorical columns don't count if absorb lists them"
        )
    named = _renamed(encoding, request.names)
    places = np.flatnonzero(reported)
    names = named.only(reported).coefficient_names()
    shows_intercept = intercept and not absorbed_columns
    if shows_intercept:
        places, names = np.append(-1, places), distinct(["intercept", *names])

    # Effects span the constant.
    whole, problem = _problems(source.blocks, intercept or bool(absorbed_columns))
    model = Model(
        problem,
        np.append(reported, shows_intercept),
        absorbed,
        request.weight_type == "probability",
    )
    clusters = _clusterings(request.groups, source, problem)
    influence = request.influence_of(model, theta)
    theta, left_out, found = errors_of(
        model, whole, theta, influence, clusters if request.cov == "sandwich" else None
    )

    is_left_out = np.isin(places, left_out)
    has_no_error = found.undetermined[places] & ~is_left_out
    lone = [k for k in firsts if not absorbed[k] and not problem.level_weights[k]]
    if request.weight_type is None:
        warn_of_weights(problem)
    warn_unless_optimal(found.excess, request.allowed_excess)
    warn_of_left_out(_chosen(names, is_left_out))
    warn_of_undetermined(
        _chosen(names, has_no_error), encoding.coefficient_names()[lone[0]] if lone else ""
    )
    warn_of_few_deciders(
        _chosen(names, found.too_few_rows[places] & ~has_no_error),
        _chosen(names, found.too_few_clusters[places] & ~has_no_error),
        _chosen(names, ~found.undetermined[places]) if influence.tail_rows < FEW_TAIL_ROWS else [],
    )
    if not request.resists_leverage:
        warn_of_leverage(problem, source.origin)

    counts = tuple(clustering.number for clustering in clusters[:2])
    joint = {
        "vectors": np.where((is_left_out | has_no_error)[:, None], np.nan, found.basis[places]),
        "matrix": found.matrix,
        "unit": influence.unit,
        "nobs": model.size,
        "n_clusters": counts,
        "terms": _terms(named, places),
    }
    title = _title(request, source, model.size, counts, absorbed_columns)
    summary = Summary(
        np.where(is_left_out, np.nan, theta[places]),
        names,
        joint,
        min(counts, default=np.inf) - 1,
        title,
    )
    if not absorbed_columns:
        reading = {
            "width": encoding.width,
            "names": encoding.names,
            "levels": encoding.levels,
            "missing": source.missing,
            "means": encoding.means,
            "gaps": encoding.gaps,
        }
        summary._allow_fitted_intervals(reading, theta, found.basis)
    return summary


def _chosen(names: list[str], mask: Array) -> list[str]:
    return [names[k] for k in np.flatnonzero(mask)]


def _terms(encoding: Encoding, places: Array) -> dict[Any, list[int]]:
    """Where in the table each categorical column's levels are. None has all but the intercept."""
    terms: dict[Any, list[int]] = {None: np.flatnonzero(places >= 0).tolist()}
    for j, factor in zip(encoding.levels, encoding.factors, strict=True):
        if levels := np.flatnonzero((factor.start <= places) & (places < factor.stop)).tolist():
            terms[f"x{j}" if encoding.names is None else str(encoding.names[j])] = levels
    return terms


def _title(
    request: SummaryRequest,
    source: Source,
    size: float,
    clusters: tuple[int, ...],
    absorbed: set[int],
) -> str:
    errors = f"clustered in {' and '.join(map(str, clusters))} groups" if clusters else request.cov
    title = f"{request.title.format(f'{size:.15g}')}, errors {errors}"
    names = source.origin.encoding.names
    if request.weight_type == "probability":
        title += ", with sampling weights"
    if source.dropped:
        title += f"\nDropped: {source.dropped} rows with missing values{source.origin.gaps}"
    if absorbed:
        title += "\nAbsorbed: " + ", ".join(
            repr(j if names is None else names[j]) for j in sorted(absorbed)
        )
    return title
