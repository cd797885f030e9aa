"""Compute the covariance of a fit's reported coefficients, by the classic or sandwich estimate.

The estimator supplies its `Influence`, with each row's derivatives of the loss. Columns that are
combinations of earlier ones are left out first. Absorbed effects, which are those of categorical
columns (factors) that are fitted but not reported, count against the degrees of freedom.
"""

from typing import NamedTuple

import numpy as np

from .._kernels.arrays import Array
from .._linalg.matrix_free import WeightedRows
from .._solvers.problem import Problem
from .basis import basis_of, left_out_columns, without_columns
from .clusters import Clustering
from .covariance import Covariance, classic_covariance, sandwich_covariance
from .influence import Influence
from .model import Model


class Errors(NamedTuple):
    theta: Array  # the same fit, with 0 for the columns that are left out
    left_out: Array  # the columns that are combinations of earlier ones
    covariance: Covariance


def errors_of(
    model: Model,
    whole: Problem,
    theta: Array,
    influence: Influence,
    clusters: list[Clustering] | None,
) -> Errors:
    """Compute the covariance of the coefficients `theta`.

    `whole` is the model's problem together with the rows that are alone in a level of a factor.
    None for `clusters` asks for the classic estimate, and an empty list for the sandwich estimate
    with independent rows.
    """
    problem = model.problem
    left_out = np.empty(0, np.intp)
    rows = (
        WeightedRows.equal(problem) if clusters is None else WeightedRows(problem, influence.terms)
    )
    basis = basis_of(rows, model.reported[:-1], model.absorbed)
    # The Hessian is singular if columns are collinear, but also if only rows with no weight in it
    # tell them apart. Columns are left out only if they are collinear in all rows.
    if basis.null.size:
        design = basis_of(WeightedRows.equal(whole), model.reported[:-1], model.absorbed)
        left_out = left_out_columns(design)
    if len(left_out):
        theta = without_columns(theta, design, left_out)
        reported = model.reported.copy()
        reported[left_out] = False
        model = model._replace(reported=reported)
        basis = basis_of(rows, reported[:-1], model.absorbed)
    # Count the parameters. The first two clusterings are those of the columns of `groups`.
    p = basis.rank + _absorbed_rank(model, (clusters or [])[:2])
    if model.size <= p:
        raise ValueError(
            f"The sample size (the weights' sum) is {model.size:g}: it must exceed p = {p}"
        )
    if clusters is None:
        return Errors(theta, left_out, classic_covariance(model, influence, basis, p))
    return Errors(theta, left_out, sandwich_covariance(model, influence, basis, p, clusters))


def _absorbed_rank(model: Model, clusters: list[Clustering]) -> int:
    """Count the degrees of freedom that the absorbed effects use, with the intercept.

    A factor uses one for each level but the first. It uses none if its levels are nested in
    clusters, or if a finer factor is nested in it.
    """
    if not model.absorbed.any():
        return 0
    assert model.problem.blocks.local
    X, _, weights = model.problem.blocks.local
    live = slice(None) if weights is None else weights > 0
    columns = [
        codes
        for codes, factor in zip(X.codes().T, X.factors, strict=True)
        if model.absorbed[factor.start]
    ]
    factors = sorted((codes[live].astype(np.intp) for codes in columns), key=np.ptp)
    groups = [np.concatenate(clustering.codes)[live] for clustering in clusters]
    rank = 1
    for k, factor in enumerate(factors):
        has_finer = any(_is_nested(finer, factor) for finer in factors[k + 1 :])
        if not (has_finer or any(_is_nested(factor, codes) for codes in groups)):
            rank += int(np.count_nonzero(np.bincount(factor))) - 1
    return rank


def _is_nested(inner: Array, outer: Array) -> bool:
    """Whether each code of `inner` occurs with only one of `outer`."""
    last = np.empty(int(inner.max()) + 1, outer.dtype)
    last[inner] = outer
    return bool((last[inner] == outer).all())
