"""Build the `Summary` that an estimator's `summary` returns.

This file checks the request, chooses the rows that count and the coefficients to report, and warns.
`covariance.py` computes the errors.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from .._data import options
from .._data.blocks import Block, Blocks
from .._data.encoding import Encoding, distinct
from .._data.inputs import Origin
from .._data.labels import as_labels
from .._data.problem import Problem
from .._data.reader import positions
from .._data.table import columns_of
from .._inference.covariance import Clustering, errors_of, sample_size
from .._inference.influence import Influence
from .._inference.summary import Summary
from .._kernels.arrays import Array
from .._linalg.penalty import NO_PENALTY
from .._models.levels import Singletons, references
from .._solvers.task import Task
from .leverage import warn_of_leverage

_MOST_REPORTED = 5000  # The Hessian of this many coefficients takes 200 MB.
# A factor with more levels is absorbed by default, since nobody reads so long a table.
_MOST_REPORTED_LEVELS = 100
# `summary` estimates the excess from one Newton step. That is rough, so a converged fit is allowed
# this many times `tol`.
_EXCESS_PER_TOL = 100
# A smaller excess moves a coefficient by a small share of its standard error, unless n is huge.
_HARMLESS_EXCESS = 1e-3
_KINKED_EXCESS = 0.2  # For a loss with a kink the estimate is so rough that this much is allowed.
FEW_DF = 5  # With fewer degrees of freedom, an interval is very wide, and leans on normal noise.
_LISTED = 20  # A warning lists at most this many names.
WEIGHT_TYPES = ("frequency", "probability")
AMBIGUOUS_WEIGHTS = (
    "sample_weight holds whole numbers, which can be read in two ways. Give "
    "weight_type='frequency' if each is a count of identical rows, or 'probability' for a survey's "
    "weights or for means weighted by size"
)


class Request(NamedTuple):
    """The arguments of `summary`, and what a summary needs of the estimator's options."""

    cov: str
    groups: Any
    absorb: Any
    names: Any  # the caller's `feature_names`
    weight_type: str | None
    target: Any  # the name of y, if it has one
    missing: str
    tol: float


def check_request(task: Task, cov: Any, groups: Any, weight_type: Any) -> None:
    """Raise if the fit has no valid standard errors, or if the options conflict."""
    if task.penalty != NO_PENALTY:
        is_penalised = task.penalty.shrinks
        kind = (
            "a penalised fit (alpha > 0)" if is_penalised else "a constrained fit (positive=True)"
        )
        raise ValueError(
            f"Standard errors don't apply to {kind}, whose estimates are biased: fit without it"
        )
    if weight_type is not None:
        options.choice("weight_type", weight_type, WEIGHT_TYPES)
    if options.choice("cov", cov, ("sandwich", "classic")) == "classic" and groups is not None:
        raise ValueError("groups needs cov='sandwich'")


def _weight_kinds(block: Block) -> tuple[int, int]:
    """Count the weights that are not whole numbers, and those above 1."""
    weights = np.empty(0) if block.weights is None else block.weights
    return int(np.count_nonzero(weights % 1)), int(np.count_nonzero(weights > 1))


def _is_survey(request: Request, blocks: Blocks) -> bool:
    """Whether the weights are sampling weights, and not counts."""
    is_survey = request.weight_type == "probability"
    if request.weight_type is None:
        fractions, above_one = blocks.sum(_weight_kinds)
        is_survey = bool(fractions or above_one)
        if above_one and not fractions and request.groups is None:
            raise ValueError(AMBIGUOUS_WEIGHTS)
    if is_survey and request.cov == "classic":
        raise ValueError(
            "Sampling weights need cov='sandwich'. For counts, give weight_type='frequency'"
        )
    return is_survey


def _refuse_other_rows(symptom: str) -> None:
    raise ValueError(
        f"The model is not the fit of these rows and weights ({symptom}): give summary the X, y "
        "and sample_weight of a converged fit"
    )


def _read_groups(groups: Any, total: int) -> list[Array]:
    """Return the codes of each of its one or two columns, with −1 for a missing label."""
    columns = columns_of(groups, "groups")
    if len(columns) not in (1, 2):
        raise ValueError(f"groups must have one or two columns, got {len(columns)}")
    found = [as_labels(column, "groups").codes for column in columns]
    if len(found[0]) != total:
        raise ValueError(
            f"groups must have one label for each of {total} rows, got {len(found[0])}"
        )
    return found


def _renamed(encoding: Encoding, given: Any) -> Encoding:
    """Give the encoding the caller's names for the columns, if there are any."""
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
    """Return the positions in X of the factors to absorb. `weights` are those of the levels."""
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
    if numeric := chosen - set(fitted.levels):
        j = min(numeric)
        name = j if fitted.names is None else fitted.names[j]
        raise ValueError(f"absorb has {name!r}, which is numeric: list it in categorical_features")
    return chosen


def _first_unlabelled_row(block: Block, marks: Array) -> list[int]:
    """List the number of the block's first row with no group label, if it has such a row.

    `marks` is `-1 - i` for row `i` if that has no label, and 0 for every other row.
    """
    counts = marks < 0 if block.weights is None else (marks < 0) & (block.weights > 0)
    return (-1 - marks[counts][:1]).tolist()


def _clusterings(groups: Any, whole: Problem, problem: Problem) -> list[Clustering]:
    """Make a clustering for each column of `groups`, and one for the intersection of two."""
    columns = [] if groups is None else _read_groups(groups, whole.origin.total)
    if len(columns) == 2 and not whole.is_local:
        raise ValueError(
            "With Dask input, groups may have only one column: compute() the data for two"
        )
    for codes in columns:
        if codes.min() < 0:  # A missing label matters only in a row that has weight.
            marks = whole.blocks.distribute(np.where(codes < 0, -1 - np.arange(len(codes)), 0))
            # Summing the blocks' lists joins them, in the order of the rows.
            if unlabelled := whole.blocks.sum(_first_unlabelled_row, marks):
                raise ValueError(f"groups is missing at row {unlabelled[0]}")
    if len(columns) == 2:  # Adding 1 keeps the code of a missing label, -1, from being negative.
        first, second = (codes.astype(np.int64) + 1 for codes in columns)
        columns.append(np.unique(first * (second.max() + 1) + second, return_inverse=True)[1])
    clusters = [Clustering.of(problem, whole.blocks, codes) for codes in columns]
    if any(clustering.number == 1 for clustering in clusters):
        raise ValueError("groups must name at least 2 groups that have weight")
    return clusters


def _problems(given: Problem, intercept: bool) -> tuple[Problem, Problem]:
    """Return the problem of all rows, and the same without the rows that are alone in a level.

    Such a row is fitted exactly, so it says nothing about the noise.
    """
    blocks = given.blocks
    blocks.check()
    whole = Problem(blocks, intercept)
    alone = Singletons.of(blocks)
    if alone.everything:
        raise ValueError("Every row is alone in a level, so none is left to show the noise")
    return whole, Problem(alone.left_out(blocks), intercept) if len(alone.rows) else whole


def summarise(
    given: Problem,
    theta: Array,
    level_weights: Array,
    mean_target: float | None,
    influence_of: Callable[[Problem, Array, Array, float], Influence],
    request: Request,
) -> Summary:
    """Summarise the fit `theta` on the `given` rows.

    `level_weights` has the weight that each level had in the fit, and 1 for a numeric column.
    `mean_target` is that of the fit, if it is known.
    """
    encoding, intercept = given.origin.encoding, given.fit_intercept

    # Choose what to report: all but absorbed factors, levels without weight and reference levels.
    absorbed_columns = _absorbed(request.absorb, encoding, level_weights)
    if absorbed_columns and not given.is_local:
        raise ValueError(
            "With Dask input no effects can be absorbed: give absorb=[], or compute() the data"
        )
    absorbed = np.isin(encoding.sources(), list(absorbed_columns))
    reported = (level_weights > 0) & ~absorbed
    reference_levels = references(encoding.factors, level_weights, intercept)
    reported[reference_levels] = False
    if reported.sum() > _MOST_REPORTED:
        raise ValueError(
            f"summary needs a d × d matrix, so it takes at most {_MOST_REPORTED} columns; the "
            f"model has {reported.sum()}. Those of categorical columns don't count if absorb lists "
            "them"
        )
    named = _renamed(encoding, request.names)
    places = np.flatnonzero(reported)  # for each row of the summary, its index in theta
    names = named.only(reported).coefficient_names()
    shows_intercept = intercept and not absorbed_columns
    if shows_intercept:
        places = np.append(-1, places)
        names = distinct(["intercept", *names])

    # Compute the covariance. An absorbed factor's dummies sum to 1, so they imply an intercept.
    whole, problem = _problems(given, intercept or bool(absorbed_columns))
    if mean_target is not None:
        # This allows for targets that were rounded to float32 in between.
        excess = abs(whole.mean_target - mean_target) - 1e-7 * abs(mean_target)
        if excess > 0 and excess > 1e-6 * whole.target_spread:
            _refuse_other_rows("the weighted mean of y differs")
    is_survey = _is_survey(request, whole.blocks)
    size = sample_size(problem, is_survey)
    clusters = _clusterings(request.groups, whole, problem)
    influence = influence_of(problem, theta, reported, size)
    theta, left_out, basis, covariance, df, excess, parameters = errors_of(
        problem,
        whole,
        theta,
        influence,
        np.append(reported, shows_intercept),
        absorbed,
        clusters if request.cov == "sandwich" else None,
        is_survey,
    )
    # At `parameters / size`, a coefficient is about one standard error from its optimum.
    allowed = max(_EXCESS_PER_TOL * request.tol, _HARMLESS_EXCESS)
    if excess > max(allowed if influence.smooth else _KINKED_EXCESS, parameters / size):
        _refuse_other_rows(f"an excess of about {excess:.1g}")

    # A column is left out if it is a combination of earlier ones. A coefficient is undetermined if
    # it has an estimate but no standard error.
    is_left_out, df = np.isin(places, left_out), df[places]
    is_undetermined = np.isnan(df) & ~is_left_out
    # A reference level whose only row was set aside leaves coefficients undetermined.
    suspects = reference_levels.tolist() if is_undetermined.any() else []
    lone_references = [k for k in suspects if not absorbed[k] and not problem.level_weights[k]]
    _warn(
        _listed(names, is_left_out),
        _listed(names, is_undetermined),
        _listed(names, (df < FEW_DF) & ~is_left_out),
        encoding.coefficient_names()[lone_references[0]] if lone_references else "",
    )
    if influence.convex:  # Only a loss that is not convex resists leverage.
        warn_of_leverage(problem)

    # Assemble the table. `joint` has what tests of several coefficients need. A third clustering
    # is only the intersection of the first two, so it isn't counted.
    cluster_counts = tuple(clustering.number for clustering in clusters[:2])
    params = np.where(is_left_out, np.nan, theta[places])
    vectors = np.where((is_left_out | is_undetermined)[:, None], np.nan, basis[places])
    if encoding.used is not None and encoding.width <= _MOST_REPORTED:
        # Where all columns can be listed, the empty ones get NaN, so that rows line up with X.
        first = int(shows_intercept)
        shown = np.append(np.arange(first), encoding.used + first)
        places = np.arange(-first, encoding.width)
        params, vectors, df = (_among_nans(v, shown, len(places)) for v in (params, vectors, df))
        names = distinct(["intercept"] * first + replace(named, used=None).coefficient_names())
    joint = {
        "vectors": vectors,
        **covariance._asdict(),
        "unit": influence.unit,
        "nobs": size,
        "target": str(request.target or "y"),
        "absorbed": [_column_name(named, j) for j in sorted(absorbed_columns)],
        "n_clusters": cluster_counts,
        "terms": _terms(named, places),
    }
    errors = (
        f"clustered in {' and '.join(map(str, cluster_counts))} groups" if clusters else request.cov
    )
    errors += ", with sampling weights" if is_survey else ""
    title = _title(influence, size, errors, given.origin, absorbed_columns)
    summary = Summary(params, df, names, joint, title)
    if not absorbed_columns:
        # To give intervals for fitted values, the summary must read new rows as the fit did.
        kept = level_weights > 0  # A stored summary holds no label that had no weight.
        reading = {
            "width": encoding.width,
            "names": encoding.names,
            "levels": encoding.only(kept).levels,
            "missing": request.missing,
            "means": encoding.means,
            "gaps": encoding.gaps,
            "used": encoding.used,
        }
        summary._allow_fitted_intervals(
            reading, theta[np.append(kept, True)], basis[np.append(kept, True)]
        )
    return summary


def _among_nans(values: Array, rows: Array, count: int) -> Array:
    out = np.full((count, *values.shape[1:]), np.nan)
    out[rows] = values
    return out


def _listed(names: list[str], mask: Array) -> str:
    chosen = [repr(names[k]) for k in np.flatnonzero(mask)]
    more = f" and {len(chosen) - _LISTED} more" if len(chosen) > _LISTED else ""
    return ", ".join(chosen[:_LISTED]) + more


def _warn(left_out: str, undetermined: str, thin: str, lone_reference: str) -> None:
    """Each argument lists names, or is empty. The last is a reference level that has one row."""
    if left_out:
        options.warn(
            f"The data can't determine {left_out}, so their estimates and errors are NaN: they are "
            "constant, or combinations of earlier columns and absorbed effects. The other results "
            "are those of the fit without them"
        )
    if undetermined:
        cause = (
            "they rest on one row or one cluster, on outliers alone or on a quantile beyond the "
            "data, or they show no noise at all"
        )
        if lone_reference:
            cause = (
                f"the reference level {lone_reference!r} has only one row. Put a larger level "
                "first in that column's categories, or absorb the column"
            )
        options.warn(f"The data can't determine {undetermined}, so their errors are NaN: {cause}")
    if thin:
        options.warn(
            f"Fewer than {FEW_DF} degrees of freedom are left for {thin}, since very few rows or "
            "clusters decide them. Their intervals are widened to allow for that"
        )


def _column_name(encoding: Encoding, j: int) -> str:
    return f"x{j}" if encoding.names is None else str(encoding.names[j])


def _terms(encoding: Encoding, places: Array) -> dict[Any, list[int]]:
    """Map each factor's name to the rows of the summary that hold its levels.

    The key None maps to every row but the intercept's.
    """
    terms: dict[Any, list[int]] = {None: np.flatnonzero(places >= 0).tolist()}
    for j, factor in zip(encoding.levels, encoding.factors, strict=True):
        if levels := np.flatnonzero((factor.start <= places) & (places < factor.stop)).tolist():
            terms[_column_name(encoding, j)] = levels
    return terms


def _title(
    influence: Influence, size: float, errors: str, origin: Origin, absorbed: set[int]
) -> str:
    scale = f", scale = {influence.scale:.4g}" if influence.scale else ""
    lines = [f"{influence.name}: n = {size:.15g}{scale}, errors {errors}"]
    if origin.dropped:
        lines.append(f"Dropped: {origin.dropped} rows with missing values{origin.worst_gaps}")
    if absorbed:
        names = origin.encoding.names or range(origin.encoding.width)
        lines.append("Absorbed: " + ", ".join(repr(names[j]) for j in sorted(absorbed)))
    return "\n".join(lines)
