"""Groups of rows that may share noise, and the sums of their influence (Liang and Zeger, 1986)."""

from typing import Any, NamedTuple

import numpy as np
import scipy.sparse as sp

from .._data.blocks import Block, RowState, add
from .._data.labels import as_labels
from .._data.table import columns_of
from .._kernels.arrays import Array
from .._solvers.problem import Problem
from .influence import Influence, Terms
from .model import Model, unit_shares


class Clustering(NamedTuple):
    codes: RowState  # the cluster codes of each block's rows
    counts: Array  # the number of each cluster's rows that have weight

    @classmethod
    def of(cls, problem: Problem, codes: RowState, number: int) -> "Clustering":
        return cls(codes, problem.sum(_count_rows, number, state=codes))

    @property
    def number(self) -> int:
        return int(np.count_nonzero(self.counts))


def _count_rows(block: Block, codes: Array, number: int) -> Array:
    return np.bincount(codes[block.weights > 0], minlength=number)


def crossed(first: Array, second: Array) -> Array:
    """The codes of the pairs of labels that occur."""
    return np.unique(
        first.astype(np.int64) * (int(second.max()) + 1) + second, return_inverse=True
    )[1]


class _Sums(NamedTuple):
    """Clusters that are complete have been squared, and the others wait for their other rows."""

    gram: Array
    concentration: Array  # `Σγ²`
    waiting: list[tuple[Array, Array]]  # codes, and lines of a count of rows, scores and shares

    def __add__(self, other: Any) -> Any:
        waiting = self.waiting + other.waiting
        return _Sums(
            self.gram + other.gram,
            self.concentration + other.concentration,
            [_merged(waiting)] if waiting else [],
        )


def _runs(codes: Array) -> Array:
    """The start of each run of equal codes, and the end of the last."""
    return np.flatnonzero(np.concatenate([[True], codes[1:] != codes[:-1], [True]]))


def _sum_runs(edges: Array, weights: Array, lines: Array) -> Array:
    """The weighted sum of the lines of each run."""
    members = sp.csr_array((weights, np.arange(len(lines)), edges), (len(edges) - 1, len(lines)))
    return members @ lines


def _merged(waiting: list[tuple[Array, Array]]) -> tuple[Array, Array]:
    codes, lines = map(np.concatenate, zip(*waiting, strict=True))
    order = np.argsort(codes, kind="stable")
    edges = _runs(codes[order])
    return codes[order[edges[:-1]]], _sum_runs(edges, np.ones(len(codes)), lines[order])


def _squared(lines: Array, width: int) -> tuple[Array, Array]:
    scores, shares = lines[:, 1 : width + 1], lines[:, width + 1 :]
    return scores.T @ scores, np.einsum("ij,ij->j", shares, shares)


def _sum_block(
    block: Block,
    state: tuple[Terms, Array],
    counts: Array,
    basis: Array,
    responses: Array,
    size: float,
    is_survey: bool,
) -> _Sums:
    (terms, codes), width = state, basis.shape[1] + 1
    scores = terms.scores
    threshold_terms = terms.threshold_terms(scores)
    direct = block.weights * (threshold_terms[2] if threshold_terms else 0.0)
    scores = block.weights * scores
    share_weights = block.weights * terms.h * unit_shares(block, size, is_survey)
    order = np.flatnonzero(block.weights)
    order = order[np.argsort(codes[order].astype(np.min_scalar_type(len(counts))), kind="stable")]
    gram = np.zeros((width, width))
    concentration = np.zeros(responses.shape[1])
    waiting = []
    for part in block.X.chunks(width, gram.size):
        if not len(rows := order[part]):
            break
        X, edges = block.X.take(rows), _runs(codes[rows])
        present, squares = codes[rows[edges[:-1]]], X.matmat(responses)
        squares *= squares
        # Each cluster gets a line: its number of rows, its scores, its direct influence on the
        # threshold, and its share in each coefficient's variance.
        lines = np.column_stack(
            [
                np.diff(edges),
                _sum_runs(edges, scores[rows], X.matmat(basis)),
                np.add.reduceat(direct[rows], edges[:-1]),
                _sum_runs(edges, share_weights[rows], squares),
            ]
        )
        complete = lines[:, 0] == counts[present]
        gram, concentration = add((gram, concentration), _squared(lines[complete], width))
        if not complete.all():
            waiting.append((present[~complete], lines[~complete]))
    return _Sums(gram, concentration, waiting)


def cluster_sums(
    model: Model, influence: Influence, clustering: Clustering, basis: Array, responses: Array
) -> tuple[Array, Array]:
    """The Gram matrix of the clusters' whitened scores, with their direct influence on the
    threshold as a last column; and `Σγ²` over the clusters, for each of the `responses`.
    """
    state = list(zip(influence.terms, clustering.codes, strict=True))
    basis, responses = np.ascontiguousarray(basis), np.ascontiguousarray(responses)
    arguments = clustering.counts, basis, responses, model.size, model.is_survey
    gram, concentration, waiting = model.problem.scan(_sum_block, *arguments, state=state)
    if not waiting:
        return gram, concentration
    return add((gram, concentration), _squared(_merged(waiting)[1], len(gram)))


def read_groups(groups: Any, total: int) -> list[Array]:
    """The codes of each of its one or two columns, with −1 for a missing label."""
    columns = columns_of(groups, "groups")
    if len(columns) not in (1, 2):
        raise ValueError(f"groups must have one or two columns, got {len(columns)}")
    found = [as_labels(column, "groups").codes for column in columns]
    if len(found[0]) != total:
        raise ValueError(
            f"groups must have one label for each of {total} rows, got {len(found[0])}"
        )
    return found
