"""The sampling covariance of an unpenalised fit, in the whitened basis of `basis.py`.

The sandwich and the classic estimate are in Huber and Ronchetti, Robust Statistics, section 7.6,
and two-way clusters in Cameron, Gelbach and Miller (2011). The sandwich takes each row's variance
from its own residual. That fails where a few rows decide a coefficient, since the fit then bends
to them, so such rows are given at least the variance of a typical one.
"""

from typing import Any, NamedTuple

import numpy as np
import scipy.linalg

from .._data.design import Design
from .._kernels.arrays import Array, dot
from .._kernels.loss import Loss
from .._kernels.row_variance import DECIDES_SOME, row_variance, typical_variance
from .._linalg.leverage import leverages
from .._solvers.problem import Problem
from .basis import Basis, basis_of
from .clusters import Clustering, is_nested

_LEAST_CURVATURE = 1e-7  # lets a level with no inlier be partialled out, and changes nothing else
_MOST_SUMS = 1 << 20  # 8 MB
_WIDE = 200  # coefficients, past which a sparse Gram matrix costs less than whitened rows


class Influence(NamedTuple):
    """What an estimator's equations make of each row."""

    scores: Array  # ψ, over `unit`
    variances: Array  # of the scores, before a correction for the degrees of freedom
    curvatures: Array  # ψ′
    unit: float
    typical: float  # the variance of a score that few rows would show, had the fit not bent to them
    unscored: Array = np.empty(0, np.intp)  # rows whose score may be anything up to 1 in size


def influence_of(loss: Loss, r: Array, weights: Array, unit: float) -> Influence:
    """For a smooth loss."""
    scores = loss.derivative(r) / unit
    seconds = loss.curvature(r)
    shares, squares = weights / weights.sum(), scores**2
    typical = typical_variance(dot(shares, squares), dot(shares, seconds))
    return Influence(scores, squares, seconds, unit, typical)


class Model(NamedTuple):
    """Rows with the weights that count, and the columns to report."""

    problem: Problem
    X: Design
    weights: Array
    reported: Array  # a mask, with the intercept last
    absorbed: tuple[int, ...]  # places among the factors


class Covariance(NamedTuple):
    basis: Array
    matrix: Array  # in that basis, and in the influence's unit squared
    undetermined: Array  # for each coefficient, and the intercept
    excess: float  # of the fit on these rows, by Newton's estimate


def covariance(
    model: Model, influence: Influence, sandwich: bool, clusters: list[Clustering]
) -> Covariance:
    problem, X, weights = model[:3]
    size, shares = problem.weight, weights / problem.weight
    scores, variances, curvatures = influence[:3]
    absorbed = np.zeros(X.d, bool)
    for k in model.absorbed:
        absorbed[X.factors[k].start : X.factors[k].stop] = True
    h = np.where(curvatures == 0, _LEAST_CURVATURE, curvatures) if sandwich else np.ones(X.n)
    basis = basis_of(problem, h, model.reported[:-1], absorbed)
    squares, gradient = dot(shares, variances), X.rmatvec(shares * scores) @ basis.vectors
    p = basis.rank + _absorbed_rank(model, clusters)
    if size <= p:
        raise ValueError(f"The sample size (the weights' sum) is {size:g}: it must exceed p = {p}")
    slope, few = dot(gradient, gradient) ** 0.5, influence.unscored
    if len(few):
        slope -= dot(shares[few], np.sqrt(leverages(X.take(few), basis.vectors)))
    excess, undetermined = max(slope, 0.0) ** 2 / (squares or 1.0), basis.undetermined
    if not sandwich:
        mean = max(dot(shares, curvatures), 1 / size)
        correction = 1 + p / size * dot(shares, (curvatures / mean - 1) ** 2)
        variance = (correction / mean) ** 2 * squares / (size - p)
        return Covariance(basis.vectors, variance * np.eye(len(gradient)), undetermined, excess)
    decides, hopeless = _decisive(model, basis, curvatures)
    if clusters:
        matrix = (
            _clustered(model, basis.vectors, shares * scores, clusters) * (size - 1) / (size - p)
        )
        matrix += _gram(
            X, basis.vectors, shares * row_variance(0.0, influence.typical, decides) / size
        )
    else:
        variances = row_variance(variances * size / (size - p), influence.typical, decides)
        matrix = _gram(X, basis.vectors, shares * variances / size)
    return Covariance(basis.vectors, matrix, undetermined | hopeless, excess)


def _absorbed_rank(model: Model, clusters: list[Clustering]) -> int:
    """Levels within clusters cost those nothing, nor does a factor that a finer one contains."""
    if not model.absorbed:
        return 0
    codes, live = model.X.codes(), model.weights > 0
    factors = sorted((codes[:, k][live].astype(np.intp) for k in model.absorbed), key=np.ptp)
    rank = 1
    for k, factor in enumerate(factors):
        free = any(is_nested(finer, factor) for finer in factors[k + 1 :])
        free = free or any(is_nested(factor, c.codes[live]) for c in clusters)
        rank += 0 if free else int(np.count_nonzero(np.bincount(factor))) - 1
    return rank


def _decisive(model: Model, basis: Basis, curvatures: Array) -> tuple[Array, Array]:
    """Each row's largest share in a coefficient's variance; and the coefficients that rows of
    no curvature decide, which the data does not determine.
    """
    X, size, own = model.X, model.problem.weight, basis.vectors[model.reported]
    decides, hopeless = np.zeros(X.n), np.zeros(len(model.reported))
    rows = np.flatnonzero(leverages(X, basis.vectors) > DECIDES_SOME * size)
    rows = rows[model.weights[rows] > 0]
    if len(rows):
        norms = np.linalg.norm(own, axis=1) * size**0.5
        responses, few = basis.vectors @ own.T / np.where(norms > 0, norms, 1.0), X.take(rows)
        for part in few.chunks(len(own)):
            shares, places = few[part].matmat(responses) ** 2, rows[part]
            decides[places] = shares.max(axis=1)
            idle = model.weights[places] * (curvatures[places] == 0) * _LEAST_CURVATURE
            hopeless[model.reported] += idle @ shares
    return decides, hopeless > 0.5


def _gram(X: Design, basis: Array, weights: Array) -> Array:
    """Of the whitened rows."""
    width = basis.shape[1]
    if X.gram_cost < _WIDE / 4 and _WIDE < width >= X.d / 2:
        upper = np.triu(X.sandwich(np.zeros(X.d), weights))
        return basis.T @ (upper + np.triu(upper, 1).T) @ basis
    rows, total = np.flatnonzero(weights), np.zeros((width, width))
    for part in X.chunks(width):
        if part.start < len(rows):
            whitened = (X[part] if len(rows) == X.n else X.take(rows[part])).matmat(basis)
            whitened *= np.sqrt(weights[rows[part]])[:, None]
            total += whitened.T @ whitened
    return total


def _clustered(model: Model, basis: Array, scores: Array, clusters: list[Clustering]) -> Array:
    count = min(clustering.number for clustering in clusters)
    matrix: Any = sum(_cluster_gram(model.X, basis, scores, c.codes) for c in clusters)
    if len(clusters) == 2 and basis.shape[1]:
        both = clusters[0].crossed(clusters[1], model.weights)
        matrix -= _cluster_gram(model.X, basis, scores, both.codes)
        values, vectors = scipy.linalg.eigh(matrix, driver="ev")  # the others may not converge
        matrix = (vectors * np.maximum(values, 0.0)) @ vectors.T
    return matrix * count / (count - 1)


def _cluster_gram(X: Design, basis: Array, scores: Array, codes: Array) -> Array:
    """Of the clusters' summed scores: whitened after summing where the sums take little room, and
    else before, cluster by cluster.
    """
    if (int(codes.max()) + 1) * (X.d + 1) <= min(X.stored, _MOST_SUMS):
        sums = X.group_sums(scores, codes) @ basis
        return sums.T @ sums
    width, narrow = basis.shape[1], codes.astype(np.min_scalar_type(codes.max()))
    order = np.argsort(narrow, kind="stable")
    total, carried, last = np.zeros((width, width)), np.zeros(width), codes[order[0]]
    for part in X.chunks(width):
        rows = order[part]
        whitened = X.take(rows).matmat(basis) * scores[rows, None]
        labels = np.append(last, codes[rows])
        starts = np.flatnonzero(np.append(True, labels[1:] != labels[:-1]))
        sums = np.add.reduceat(np.vstack([carried, whitened]), starts)
        total += sums[:-1].T @ sums[:-1]
        carried, last = sums[-1], labels[-1]  # that cluster may go on in the next chunk
    return total + np.outer(carried, carried)
