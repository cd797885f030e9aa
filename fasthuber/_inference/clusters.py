"""Sum the rows' influence within clusters, which may share noise (Liang and Zeger, 1986).

Each cluster gets a record, which is a row of an array: its number of rows, its whitened scores, its
direct influence on the threshold, and its share γ in each coefficient's variance. A record is
squared as soon as it is complete, so memory is needed only for clusters that span several blocks.
"""

from typing import Any, NamedTuple

import numpy as np
import scipy.sparse as sp

from .._data.blocks import Block, RowState, add
from .._data.design import Design
from .._data.labels import as_labels
from .._data.table import columns_of
from .._kernels.arrays import Array
from .._solvers.problem import Problem
from .basis import Basis
from .deciders import Responses
from .influence import Influence, Terms
from .model import Model, unit_shares

# A cluster with this many rows in a block repays the Python calls of summing it by itself.
_LONG_ROWS = 1500
# With many columns, such a cluster also needs a row for this many entries of its Gram matrix.
_GRAM_ENTRIES_PER_ROW = 8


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
    """Give a code to each pair of labels that occurs."""
    return np.unique(
        first.astype(np.int64) * (int(second.max()) + 1) + second, return_inverse=True
    )[1]


class _Sums(NamedTuple):
    """Clusters that are complete have been squared, and the others wait for their other rows."""

    gram: Array
    concentration: Array  # `Σγ²`
    waiting: list[tuple[Array, Array]]  # the codes and the records of incomplete clusters

    def __add__(self, other: Any) -> Any:
        waiting = self.waiting + other.waiting
        return _Sums(
            self.gram + other.gram,
            self.concentration + other.concentration,
            [_merged(waiting)] if waiting else [],
        )


def _runs(codes: Array) -> Array:
    """Find the start of each run of equal codes, and the end of the last."""
    return np.flatnonzero(np.concatenate([[True], codes[1:] != codes[:-1], [True]]))


def _sum_runs(edges: Array, weights: Array, records: Array) -> Array:
    """Sum the records within each run, with weights."""
    members = sp.csr_array(
        (weights, np.arange(len(records)), edges), (len(edges) - 1, len(records))
    )
    return members @ records


def _merged(waiting: list[tuple[Array, Array]]) -> tuple[Array, Array]:
    codes, records = map(np.concatenate, zip(*waiting, strict=True))
    order = np.argsort(codes, kind="stable")
    edges = _runs(codes[order])
    return codes[order[edges[:-1]]], _sum_runs(edges, np.ones(len(codes)), records[order])


def _squared(records: Array, width: int) -> tuple[Array, Array]:
    scores, shares = records[:, 1 : width + 1], records[:, width + 1 :]
    return scores.T @ scores, np.einsum("ij,ij->j", shares, shares)


class _Summing(NamedTuple):
    """What a pass needs. It travels to Dask's workers."""

    counts: Array  # see `Clustering`
    basis: Array
    responses: Responses
    size: float
    is_survey: bool
    long_rows: float  # From this many rows in a block on, a cluster is summed by `_long_sums`.


class _Weights(NamedTuple):
    """For each row of a block, the factors of its whitened values and of its squared responses."""

    scores: Array
    shares: Array


def _short_sums(
    X: Design, rows: Array, edges: Array, weights: _Weights, given: _Summing
) -> tuple[Array, Array]:
    """Sum the scores and the shares of several clusters, from a product for each of their rows."""
    chosen = X.take(rows)
    squares = chosen.matmat(given.responses.vectors)
    squares *= squares
    scores = _sum_runs(edges, weights.scores[rows], chosen.matmat(given.basis))
    return scores, _sum_runs(edges, weights.shares[rows], squares)


def _long_sums(
    X: Design, rows: Array, edges: Array, weights: _Weights, given: _Summing
) -> tuple[Array, Array]:
    """Sum the scores and the shares of one cluster, from its rows' sum and Gram matrix."""
    chosen = X.take(rows)
    scores = chosen.rmatvec(weights.scores[rows]) @ given.basis
    shares = given.responses.total_shares(chosen, weights.shares[rows])
    return scores[None], shares[None]


def _pieces(X: Design, codes: Array, rows: Array, given: _Summing) -> list[tuple[Array, Any]]:
    """Sort the `rows` by cluster, and cut them into pieces, each with the function that sums it."""
    narrow_codes = codes.astype(np.min_scalar_type(len(given.counts)))  # These sort quicker.
    rows = rows.take(np.argsort(narrow_codes.take(rows), kind="stable"))
    edges = _runs(narrow_codes.take(rows))
    lengths = np.diff(edges)
    is_long = lengths >= given.long_rows
    pieces = [(rows[edges[k] : edges[k + 1]], _long_sums) for k in np.flatnonzero(is_long)]
    short, width = rows[np.repeat(~is_long, lengths)], given.basis.shape[1] + 1
    chunks = [short[part] for part in X.chunks(width, width**2)]
    return pieces + [(chunk, _short_sums) for chunk in chunks if len(chunk)]


def _sum_block(block: Block, state: tuple[Terms, Array], given: _Summing) -> _Sums:
    """Square the records of the clusters that lie wholly in one piece of this block.

    The other clusters' partial records are returned, to be completed by other pieces and blocks.
    """
    (terms, codes), width = state, given.basis.shape[1] + 1
    gram, concentration = np.zeros((width, width)), np.zeros(given.responses.vectors.shape[1])
    if not len(counted := np.flatnonzero(block.weights > 0)):
        return _Sums(gram, concentration, [])
    threshold_scores = terms.threshold_scores
    direct = block.weights * (0.0 if threshold_scores is None else threshold_scores)
    units = unit_shares(block, given.size, given.is_survey)
    weights = _Weights(block.weights * terms.scores, block.weights * terms.expected_h * units)
    waiting = []
    for rows, sums_of in _pieces(block.X, codes, counted, given):
        # Build a record for each cluster that is present in the piece.
        edges = _runs(codes[rows])
        present = codes[rows[edges[:-1]]]
        whitened, shares = sums_of(block.X, rows, edges, weights, given)
        on_threshold = np.add.reduceat(direct[rows], edges[:-1])
        records = np.column_stack([np.diff(edges), whitened, on_threshold, shares])
        # A record is complete if it has counted all the rows of its cluster.
        complete = records[:, 0] == given.counts[present]
        gram, concentration = add((gram, concentration), _squared(records[complete], width))
        if not complete.all():
            waiting.append((present[~complete], records[~complete]))
    return _Sums(gram, concentration, waiting)


def cluster_sums(
    model: Model, influence: Influence, clustering: Clustering, basis: Basis, responses: Responses
) -> tuple[Array, Array]:
    """Return the Gram matrix of the clusters' whitened scores, with their direct influence on the
    threshold as a last column; and `Σγ²` over the clusters, for each of the `responses`.
    """
    # A Gram matrix of the columns as they stand keeps enough digits only if the basis allows it.
    long_rows = max(_LONG_ROWS, len(basis.vectors) ** 2 // _GRAM_ENTRIES_PER_ROW)
    given = _Summing(
        clustering.counts,
        np.ascontiguousarray(basis.vectors),
        responses,
        model.size,
        model.is_survey,
        long_rows if basis.is_well_conditioned else np.inf,
    )
    state = list(zip(influence.terms, clustering.codes, strict=True))
    gram, concentration, waiting = model.problem.scan(_sum_block, given, state=state)
    if not waiting:
        return gram, concentration
    return add((gram, concentration), _squared(_merged(waiting)[1], len(gram)))


def read_groups(groups: Any, total: int) -> list[Array]:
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
