"""The sampling covariance of an unpenalised fit, in one pass over the rows.

Both kinds are in Huber and Ronchetti, Robust Statistics, section 7.6. Matrices here are over
`[X − centre, 1]`, which keeps the digits of a column such as a timestamp.
"""

from collections import defaultdict
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse as sp

from .._data.blocks import add
from .._data.inputs import Data
from .._kernels.jit import Array

MOST_COLUMNS = 5000
_FLAT = 1e-12  # a combination of scaled columns with less variance than this is constant


class Inseparable(Exception):
    """Its arguments are the columns that can't be told apart; `d` is the intercept."""


class Covariance(NamedTuple):
    matrix: Array  # in units of delta²
    inliers: float
    excess: float  # of the fit on these rows, by Newton's estimate
    groups: int


def centred(rows: Any, centre: Array) -> Any:
    """`[rows − centre, 1]`. A sparse column's centre must be 0 unless every row stores it."""
    ones = np.ones((rows.shape[0], 1))
    if not sp.issparse(rows):
        return np.hstack([rows - centre, ones])
    arrays = rows.data - centre[rows.indices], rows.indices, rows.indptr
    return sp.hstack([sp.csr_array(arrays, rows.shape), sp.csr_array(ones)], format="csr")


def _dense(product: Any) -> Array:
    return product.toarray() if sp.issparse(product) else product


def _gram(A: Any, weights: Array | None = None) -> Array:
    scaled = A if weights is None else sp.diags_array(np.sqrt(weights)) @ A
    return _dense(scaled.T @ scaled)


def _inverse(gram: Array, intercept: bool) -> Array:
    """Of the whole matrix, or without the intercept's row and column, which are then 0."""
    p = len(gram) - (not intercept)
    size = np.sqrt(np.diagonal(gram)[:p])
    size = np.where(size > 0, size, 1.0)
    values, vectors = np.linalg.eigh(gram[:p, :p] / size / size[:, None])
    flat = vectors[:, values <= _FLAT * values[-1]]
    if flat.size:
        raise Inseparable(*np.flatnonzero(np.square(flat).sum(axis=1) > 1e-10).tolist())
    root, inverse = vectors / np.sqrt(values) / size[:, None], np.zeros_like(gram)
    inverse[:p, :p] = root @ root.T
    return inverse


def covariance(
    data: Data,
    theta: Array,
    delta: float,
    centre: Array,
    intercept: bool,
    sandwich: bool,
    codes: Array | None,
) -> Covariance:
    """`codes` number the rows' groups. Rows are then read group by group."""
    X, y, weights = data
    order = np.arange(X.n) if weights is None else np.flatnonzero(weights)
    order = order if codes is None else order[np.argsort(codes[order], kind="stable")]
    at_centre = np.append(theta[:-1], theta[-1] + centre @ theta[:-1])
    size = max(1 << 18, 4 * X.d**2) // (X.stored // X.n + 1)

    def run(start: int) -> Any:
        rows = order[start : start + size]
        A, s = (
            centred(X.take(rows), centre),
            np.ones(len(rows)) if weights is None else weights[rows],
        )
        r = A @ at_centre - y[rows]
        psi = np.clip(r, -delta, delta) / delta
        inside = s * (np.abs(r) <= delta)
        meat, ends = None, []
        if codes is not None:  # the first and the last group may go on in other batches
            names, local = np.unique(codes[rows], return_inverse=True)
            scores = sp.csr_array((s * psi, (local, np.arange(len(rows))))) @ A
            meat = _gram(scores[1:-1])
            ends = [(names[k], _dense(scores[[k]])[0]) for k in {0, len(names) - 1}]
        elif sandwich:
            meat = _gram(A, s * psi**2)
        sums = np.array([s.sum(), inside.sum(), (s * psi**2).sum()])
        return sums, A.T @ (s * psi), _gram(A, inside if sandwich else s), meat, ends

    total = reduce(add, map(run, range(0, len(order), size)))  # BLAS has the threads here
    (S, inliers, squares), gradient, gram, meat, ends = total
    inverse, p, groups = _inverse(gram, intercept), X.d + intercept, 0
    excess = float(gradient @ inverse @ gradient / squares) if squares else 0.0
    if not sandwich:
        share = max(inliers / S, 1 / S)
        correction = 1 + p / S * (1 - share) / share
        return Covariance(
            inverse * (correction / share) ** 2 * squares / (S - p), inliers, excess, 0
        )
    factor = S / (S - p)
    if codes is not None:
        joined: dict[int, Any] = defaultdict(float)
        for name, score in ends:
            joined[name] = joined[name] + score
        meat, groups = meat + _gram(np.array(list(joined.values()))), len(np.unique(codes[order]))
        factor = groups / max(groups - 1, 1) * (S - 1) / (S - p)
    return Covariance(inverse @ meat @ inverse * factor, inliers, excess, groups)
