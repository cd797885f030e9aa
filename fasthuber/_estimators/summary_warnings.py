"""Warn where the standard errors of `summary` can't be taken at face value."""

from typing import Any

import numpy as np

from .._data import options
from .._data.blocks import Block
from .._inference.deciders import FEW_CLUSTERS, FEW_ROWS, FEW_TAIL_ROWS
from .._solvers.problem import Problem

_LISTED = 20  # A warning lists at most this many names.
# Weights that average more than this are more likely a survey's sampling weights than counts.
MOST_MEAN_COUNT = 10


def _listed(names: list[str]) -> str:
    listed = ", ".join(map(repr, names[:_LISTED]))
    return f"{listed} and {len(names) - _LISTED} more" if len(names) > _LISTED else listed


def _count_fractions(block: Block, _state: Any) -> int:
    """Count the block's weights that are not whole numbers."""
    return 0 if block.weights is None else int(np.count_nonzero(block.weights % 1))


def warn_of_weights(problem: Problem) -> None:
    """Warn if the weights, which are read as counts of rows, don't look like counts."""
    if problem.blocks.sum(_count_fractions):
        fault = "isn't all integers"
    elif problem.weight > MOST_MEAN_COUNT * problem.count:
        fault = f"averages {problem.weight / problem.count:.3g}"
    else:
        return
    options.warn(
        f"sample_weight {fault}, and is read as counts: its sum, {problem.weight:g}, is the sample "
        "size. Give weight_type='probability' for a survey's weights, or 'frequency' for counts"
    )


def warn_unless_optimal(excess: float, allowed: float) -> None:
    """Warn if `excess`, the objective's relative distance above its minimum, is too large."""
    if excess > allowed:
        options.warn(
            f"The model is not at the optimum of these rows (an excess of about {excess:.1g}): "
            "give summary the X, y and sample_weight of a converged fit"
        )


def warn_of_left_out(names: list[str]) -> None:
    """Warn of the columns that were left out as constant or collinear."""
    if names:
        options.warn(
            f"The data can't determine {_listed(names)}, so their estimates and errors are NaN: "
            "they are constant, or combinations of earlier columns and absorbed effects. The other "
            "results are those of the fit without them"
        )


def warn_of_undetermined(names: list[str], lone_reference: str) -> None:
    """Warn of the coefficients that have an estimate but no standard error.

    `lone_reference` names a reference level that has only one row, or is empty if none has.
    """
    cause = "they rest on outliers alone, or on a level with one row, or show no noise at all"
    if lone_reference:
        cause = (
            f"the reference level {lone_reference!r} has only one row. Put a larger level "
            "first in that column's categories, or absorb the column"
        )
    if names:
        options.warn(f"The data can't determine {_listed(names)}, so their errors are NaN: {cause}")


def warn_of_few_deciders(
    few_rows: list[str], few_clusters: list[str], thin_tail: list[str]
) -> None:
    """Warn of the coefficients that rest on too little data for their standard errors to hold.

    The lists name those that rest on too few rows, on too few clusters, and on too few rows beyond
    a quantile.
    """
    clustered = set(few_clusters)
    few_rows = [name for name in few_rows if name not in clustered]
    findings = []
    if few_clusters:
        findings.append(
            f"Fewer than {FEW_CLUSTERS} clusters effectively decide {_listed(few_clusters)}"
        )
    if few_rows:
        findings.append(
            f"Fewer than {FEW_ROWS} rows near the fit effectively decide {_listed(few_rows)}"
        )
    if thin_tail:
        findings.append(
            f"Fewer than {FEW_TAIL_ROWS} rows for each parameter lie beyond the quantile, which "
            f"affects {_listed(thin_tail)}"
        )
    if findings:
        options.warn(
            f"{'. '.join(findings)}. That is too few for standard errors, which mostly come out "
            "too small. Merge small levels, use finer groups, or fit with a larger threshold or a "
            "less extreme quantile"
        )
