"""Estimate the sampling covariance of an unpenalised fit, by sums over row blocks.

The sandwich and the classic estimate are in Huber and Ronchetti (2009), section 7.6, and two-way
clusters in Cameron, Gelbach and Miller (2011). `influence.py` has the terms. All sums are taken in
the whitened basis of `basis.py`, with the threshold as one more coordinate.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from .._data.blocks import Block
from .._kernels.arrays import Array, dot
from .._kernels.row_variance import LEAST_FEEDBACK, missing_variance
from .basis import Basis
from .clusters import Clustering, cluster_sums
from .deciders import FEW_CLUSTERS, FEW_ROWS, NO_DECIDERS, Responses
from .influence import Influence, Terms
from .model import Model, gram_part, unit_shares, whiten

# A local minimum has a curvature near 1 in the whitened basis. Rows other than the fit's may have
# none, and so much is then assumed, which gives a large error.
_LEAST_CURVATURE = 0.05
# A two-way variance is a difference of estimates. One that falls below this share of the mean
# one-way variance is mostly noise, and that mean is used in its place.
_LEAST_TWO_WAY_SHARE = 0.2
_NO_VARIANCE = 1e-12  # A variance below this share of a typical one is 0 but for rounding.


class Covariance(NamedTuple):
    basis: Array
    matrix: Array  # the covariance in that basis, and in the influence's unit squared
    undetermined: Array  # a flag for each coefficient, and the intercept
    too_few_rows: Array  # likewise
    too_few_clusters: Array
    excess: float  # Newton's estimate of how far the objective is above its minimum


def _score_sums(block: Block, terms: Terms, scores: Array, vectors: Array) -> Any:
    """Sum the gradient, the scores' variances, and the most that the unscored rows could add to the
    length of the whitened gradient.
    """
    unscored, slack = terms.unscored, 0.0
    if len(unscored):
        slack = dot(
            block.weights[unscored], np.sqrt(block.X.take(unscored).projected_norms(vectors))
        )
    return (
        block.X.rmatvec(block.weights * scores),
        dot(block.weights, terms.variances(scores)),
        slack,
    )


def _excess(vectors: Array, gradient: Array, variance: float, slack: float) -> float:
    """Estimate how far the objective is above its minimum, relative to the scores' variance."""
    return max(float(np.linalg.norm(gradient @ vectors)) - slack, 0.0) ** 2 / (variance or 1.0)


def _classic_sums(block: Block, terms: Terms, vectors: Array) -> Any:
    curvatures = terms.curvatures
    moments = block.weights @ np.column_stack([curvatures, curvatures**2, curvatures > 0])
    return _score_sums(block, terms, terms.scores, vectors), moments


def classic_covariance(model: Model, influence: Influence, basis: Basis, p: int) -> Covariance:
    """`basis` is that of least squares, and `p` the number of parameters."""
    size, vectors = model.size, basis.vectors
    sums, (mean, square, inliers) = model.problem.scan(
        _classic_sums, vectors, state=influence.terms
    )
    mean = max(mean, 1 / size)
    correction = 1 + p / size * (square / mean**2 - 1)
    variance = (correction / mean) ** 2 * sums[1] / (size - p)
    # All coefficients share one estimate of the curvature, so the inliers decide them all.
    too_few = model.reported & (inliers * size < min(p + FEW_ROWS, size / 2))
    matrix, never = variance * np.eye(vectors.shape[1]), np.zeros_like(too_few)
    return Covariance(
        vectors, matrix, basis.undetermined(), too_few, never, _excess(vectors, *sums)
    )


class _Sandwich(NamedTuple):
    """What a pass needs. It travels to Dask's workers."""

    basis: Basis
    responses: Responses
    size: float
    is_survey: bool
    typical: float
    inflation: float  # the correction for the degrees of freedom
    by_rows: bool  # whether rows are independent, and not clustered


def _sandwich_sums(block: Block, terms: Terms, given: _Sandwich) -> Any:
    """Sum four things over a block: `_score_sums`; the Gram matrix of the scores; `u`, `v` and the
    threshold's part of that matrix; and each coefficient's `Σγ²`, as in `deciders.py`.
    """
    X, scores = block.X, terms.scores
    units = unit_shares(block, given.size, given.is_survey)
    variances = terms.variances(scores) * given.inflation if given.by_rows else np.zeros(X.n)
    rows, shares, concentration = given.responses.row_shares(block, terms, units)
    variances[rows] += missing_variance(variances[rows], given.typical, shares)
    weights, gram = block.weights * units, None
    if given.by_rows or variances.any():
        gram = gram_part(X, given.basis, given.responses.centre, weights * variances)
    threshold_sums = None
    if (direct := terms.threshold_scores) is not None:
        u, v = terms.threshold_slopes(block, scores)
        threshold_sums = u, v, np.zeros_like(u), 0.0
        if given.by_rows:
            weighted = weights * direct
            weighted *= given.inflation
            threshold_sums = u, v, X.rmatvec(weighted * scores), dot(weighted, direct)
    return (
        _score_sums(block, terms, scores, given.basis.vectors),
        gram,
        threshold_sums,
        concentration,
    )


def _curvature_gram(block: Block, terms: Terms, basis: Basis, centre: Array) -> Array:
    return gram_part(block.X, basis, centre, block.weights * terms.curvatures)


def _expected_gram(block: Block, terms: Terms, basis: Basis, centre: Array, power: int) -> Array:
    return gram_part(block.X, basis, centre, block.weights**power * terms.expected_h)


def sandwich_covariance(
    model: Model, influence: Influence, basis: Basis, p: int, clusters: list[Clustering]
) -> Covariance:
    """`basis` is that of the terms' `h`. Two-way `clusters` have their intersection as a third."""
    problem, size, vectors, width = model.problem, model.size, basis.vectors, basis.vectors.shape[1]

    def gram_of(function: Callable[..., Array], *arguments: Any) -> Array:
        gram = problem.scan(function, basis, problem.centre, *arguments, state=influence.terms)
        return whiten(gram, basis, problem.centre)

    hessian = gram_of(_expected_gram, 1) if influence.has_noise_model else None
    survey_gram = gram_of(_expected_gram, 2) if model.is_survey else None
    responses = Responses.of(model, basis, hessian, survey_gram)
    given = _Sandwich(
        basis, responses, size, model.is_survey, influence.typical, size / (size - p), not clusters
    )
    sums, gram, threshold_sums, by_rows = problem.scan(_sandwich_sums, given, state=influence.terms)

    # The meat is the covariance of the whitened scores, with the threshold's as a last coordinate.
    meat = np.zeros((width + 1, width + 1))
    u, v = np.zeros((2, width))
    if gram is not None:
        meat[:-1, :-1] = whiten(gram, basis, problem.centre)
    if threshold_sums:
        u, v, cross = np.array(threshold_sums[:3]) @ vectors
        meat[-1] = meat[:, -1] = np.append(cross, threshold_sums[3])

    # The bread is `(I + u vᵀ)⁻¹ [I, u]`, by the formula of Sherman and Morrison.
    bread = np.column_stack([np.eye(width), np.zeros(width)])
    feedback = max(1 + dot(u, v), LEAST_FEEDBACK)
    bread += np.outer(u / feedback, np.append(-v, 1.0))
    if not influence.convex and width:
        values, axes = np.linalg.eigh(gram_of(_curvature_gram))
        bread = (axes / np.maximum(values, _LEAST_CURVATURE)) @ axes.T @ bread
    matrix, by_clusters = bread @ meat @ bread.T, np.zeros(len(by_rows))
    if clusters:
        clustered, by_clusters = _clustered(model, influence, clusters, basis, responses, bread)
        matrix += clustered * (size - 1) / (size - p)

    def mask(of_reported: Array) -> Array:
        whole = np.zeros(len(model.reported), bool)
        whole[model.reported] = of_reported
        return whole

    reported = vectors[model.reported]
    variances = np.einsum("jk,jk->j", reported @ matrix, reported)
    typical_variances = influence.typical / size * np.einsum("jk,jk->j", reported, reported)
    shows_nothing = variances <= _NO_VARIANCE * typical_variances
    undetermined = basis.undetermined() | mask(shows_nothing | (by_rows > 1 / NO_DECIDERS))
    too_few = mask(by_rows > 1 / FEW_ROWS), mask(by_clusters > 1 / FEW_CLUSTERS)
    return Covariance(vectors, matrix, undetermined, *too_few, _excess(vectors, *sums))


def _clustered(
    model: Model,
    influence: Influence,
    clusters: list[Clustering],
    basis: Basis,
    responses: Responses,
    bread: Array,
) -> tuple[Array, Array]:
    """Return the covariance, and each coefficient's largest `Σγ²` over the ways of clustering."""
    count = min(way.number for way in clusters[:2])
    # With this few clusters, even equal shares would be too few, so the shares aren't needed.
    wanted = responses.none() if count < FEW_CLUSTERS else responses
    ways = [cluster_sums(model, influence, way, basis, wanted) for way in clusters[:2]]
    matrix = bread @ sum(gram for gram, _ in ways) @ bread.T
    if len(ways) == 2:
        both = cluster_sums(model, influence, clusters[2], basis, responses.none())[0]
        matrix = _two_way(matrix / 2, matrix - bread @ both @ bread.T)
    concentration = np.full(responses.vectors.shape[1], 1 / count)
    if wanted is responses:
        concentration = np.max([of_way for _, of_way in ways], axis=0)
    return matrix * count / (count - 1), concentration


def _two_way(one_way: Array, two_way: Array) -> Array:
    """Replace the two-way estimate by the one-way one along directions where it is too small."""
    values, axes = np.linalg.eigh(one_way)
    seen = values > _NO_VARIANCE * values.max(initial=0.0)
    roots, axes = np.sqrt(values[seen]), axes[:, seen]
    shares, directions = np.linalg.eigh((axes / roots).T @ two_way @ (axes / roots))
    directions = axes * roots @ directions
    return directions * np.where(shares < _LEAST_TWO_WAY_SHARE, 1.0, shares) @ directions.T
