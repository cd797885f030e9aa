"""Estimate the sampling covariance of an unpenalised fit, and its degrees of freedom.

All sums are taken in the whitened basis of `basis.py`, where the Hessian is the identity, and
`influence.py` has each row's terms. The plain sandwich (Huber and Ronchetti, 2009, section 7.6)
adds up the squared scores of the independent units, which are rows or clusters. It fails where few
units decide a coefficient, in two ways, and both are corrected by the units' leverages:

- The fit bends towards such a unit, so its score is too small. A row's squared score is divided by
  1 − leverage (HC2). A cluster's score is the one that it has in the fit without it (CR3), and the
  sum is then rescaled to be unbiased under equal noise (Hansen, 2022).
- The estimate is noisy. So each coefficient gets Satterthwaite's degrees of freedom, from the
  units' shares in its variance (Bell and McCaffrey, 2002).

In a direction with a leverage of 1 the fit follows the unit wholly, and the noise is not seen.

Below, `own` is one observation's weight in the Hessian, and `free` is 1 − leverage. A unit is heavy
if its leverage is high enough to need its own correction, and light otherwise. A way is one column
of cluster labels. `u` and `v` couple the coefficients to the threshold, as in `influence.py`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
import scipy.sparse as sp

from .._data.blocks import Block, Blocks, RowState, add
from .._data.design import Design
from .._data.problem import Problem
from .._kernels.arrays import Array, dot, symmetric
from .._kernels.small import LEAST_FEEDBACK, LEAST_SEEN, NORMAL_DF, UNSEEN, satterthwaite
from .._linalg.hessian import WeightedRows, row_products
from .._models.levels import factor_ranks
from .basis import Basis, basis_of, left_out_columns, without_columns
from .influence import Influence, Terms

# A local minimum has a curvature near 1 in the whitened basis. It is taken to be at least this.
_LEAST_CURVATURE = 0.05
# A two-way variance is a difference of estimates. One that falls below this share of the mean
# one-way variance is mostly noise, and that mean is used in its place.
_LEAST_TWO_WAY_SHARE = 0.2
_NO_VARIANCE = 1e-12  # A variance below this share of a typical one is 0 but for rounding.
# A variance this many times what the largest scores could give rests on rows without curvature.
_ON_OUTLIERS = 1e4
_LEAST_DF = 0.5  # With fewer, as for a quantile beyond the data, there is no error.
_FEW_LEVELS = 20  # With fewer levels, the noise in their means adds little to other errors.
# A cluster with less leverage than this is corrected as an average one is, which is far quicker.
_HEAVY_CLUSTER = 0.03
_BATCH_VALUES = 1 << 22  # Heavy clusters are gathered in batches of 32 MB.


class Covariance(NamedTuple):
    """The variance of a combination `v` of whitened coefficients is `vᵀ matrix v / bias`, where
    `bias = vᵀ expected v / vᵀv`. It has at least `vᵀv / vᵀ concentration v` degrees of freedom.
    """

    matrix: Array
    expected: Array | None = None  # None stands for the identity,
    concentration: Array | None = None  # and here for 0.

    def bias(self, vectors: Array) -> Array:
        """For each row of `vectors`. It is NaN where too much of the noise is not seen."""
        if self.expected is None:
            return np.ones(len(vectors))
        bias = _relative_forms(vectors, self.expected)
        return np.where(bias >= LEAST_SEEN, bias, np.nan)

    def variances(self, vectors: Array) -> Array:
        return _forms(vectors, self.matrix) / self.bias(vectors)

    def least_df(self, vectors: Array) -> Array:
        if self.concentration is None:
            return np.full(len(vectors), np.inf)
        return 1 / _relative_forms(vectors, self.concentration).clip(1e-12, 1.0)


def _forms(vectors: Array, matrix: Array) -> Array:
    return np.einsum("ij,ij->i", vectors @ matrix, vectors)


def _relative_forms(vectors: Array, matrix: Array) -> Array:
    squares = np.einsum("ij,ij->i", vectors, vectors)
    return np.divide(_forms(vectors, matrix), squares, out=np.ones(len(squares)), where=squares > 0)


class Errors(NamedTuple):
    theta: Array  # the same fit, with 0 for the columns that are left out
    left_out: Array  # the columns that are combinations of earlier ones
    basis: Array
    covariance: Covariance  # in that basis, and in the influence's unit squared
    df: Array  # for each entry of theta; NaN where it has no error
    excess: float  # Newton's estimate of how far the objective is above its minimum
    parameters: int


@dataclass(frozen=True)
class Clustering:
    codes: RowState  # the cluster codes of each block's rows
    counts: Array  # the number of each cluster's rows that have weight

    @classmethod
    def of(cls, problem: Problem, given: Blocks, codes: Array) -> "Clustering":
        """`codes` are those of all rows that were `given`, with the dropped ones."""
        state = given.distribute(codes)
        return cls(state, problem.sum(_count_rows, state, int(codes.max()) + 1))

    @property
    def number(self) -> int:
        return int(np.count_nonzero(self.counts))


def _count_rows(block: Block, codes: Array, number: int) -> Array:
    return np.bincount(codes[block.weights > 0], minlength=number)


def sample_size(problem: Problem, is_survey: bool) -> float:
    """A row is one observation in a survey, and otherwise as many as its weight."""
    return problem.count if is_survey else problem.weight


def errors_of(
    problem: Problem,
    whole: Problem,
    theta: Array,
    influence: Influence,
    reported: Array,
    absorbed: Array,
    clusters: list[Clustering] | None,
    is_survey: bool,
) -> Errors:
    """Compute the covariance of the coefficients `theta`.

    `whole` is `problem` with the rows that are alone in a level. `reported` is a mask for theta,
    and `absorbed` one for the columns. None for `clusters` asks for the classic estimate, and an
    empty list for independent rows. Two ways of clustering have their intersection as a third.
    """
    size, reported = sample_size(problem, is_survey), reported.copy()
    rows = (
        WeightedRows.equal(problem) if clusters is None else WeightedRows(problem, influence.terms)
    )
    basis, left_out = basis_of(rows, reported[:-1], absorbed), np.empty(0, np.intp)
    # The Hessian is singular if columns are collinear, but also if only rows with no weight in it
    # tell them apart. Columns are left out only if they are collinear in all rows.
    if basis.null.size:
        design = basis_of(WeightedRows.equal(whole), reported[:-1], absorbed)
        left_out = left_out_columns(design)
    if len(left_out):
        theta, reported[left_out] = without_columns(theta, design, left_out), False
        basis = basis_of(rows, reported[:-1], absorbed)
    ranks, shared_rank = _absorbed_ranks(problem, absorbed, (clusters or [])[:2])
    p = basis.rank + sum(ranks.values())
    if size <= basis.rank + shared_rank:
        raise ValueError(f"The sample size is {size:g}: it must exceed p = {p}")

    df = np.full(len(theta), np.inf)
    if clusters is None:
        covariance, excess, df[:] = _classic(problem, influence, basis.vectors, size, p)
    else:
        sandwich = _Sandwich(problem, influence, basis, reported, ranks, is_survey)
        covariance, excess, df[reported] = sandwich.estimate(clusters, shared_rank)
    df[basis.undetermined()] = np.nan
    return Errors(theta, left_out, basis.vectors, covariance, df, excess, p)


def _absorbed_ranks(
    problem: Problem, absorbed: Array, clusters: list[Clustering]
) -> tuple[dict[int, int], int]:
    """Return the absorbed `factor_ranks`, and the rank of those that aren't nested in clusters."""
    chosen = [k for k, factor in enumerate(problem.shape.factors) if absorbed[factor.start]]
    ranks = factor_ranks(problem, chosen, precision=1e-3)
    if not (chosen and clusters):
        return ranks, sum(ranks.values())
    X, _, weights, _ = problem.local
    live = slice(None) if weights is None else weights > 0
    codes, groups = X.codes()[live].T, [np.concatenate(way.codes)[live] for way in clusters]
    shared = [k for k in ranks if not any(_is_nested(codes[k], group) for group in groups)]
    return ranks, sum(ranks[k] for k in shared)


def _is_nested(inner: Array, outer: Array) -> bool:
    """Whether each code of `inner` occurs with only one of `outer`."""
    last = np.empty(int(inner.max()) + 1, outer.dtype)
    last[inner] = outer
    return bool((last[inner] == outer).all())


class _ScoreSums(NamedTuple):
    gradient: Array
    variance: float  # the mean of the scores' variances
    slack: float  # the most that the unscored rows could add to the whitened gradient's length

    def excess(self, vectors: Array) -> float:
        length = float(np.linalg.norm(self.gradient @ vectors))
        return max(length - self.slack, 0.0) ** 2 / (self.variance or 1.0)


def _score_sums(block: Block, terms: Terms, scores: Array, vectors: Array) -> _ScoreSums:
    unscored, slack = terms.unscored, 0.0
    if len(unscored):
        lengths = np.sqrt(block.X.take(unscored).projected_norms(vectors))
        slack = dot(block.weights[unscored], lengths)
    variance = dot(block.weights, terms.variances(scores))
    return _ScoreSums(block.X.rmatvec(block.weights * scores), variance, slack)


def _classic_sums(block: Block, terms: Terms, vectors: Array) -> tuple[_ScoreSums, Array]:
    curvatures = terms.curvatures
    moments = block.weights @ np.column_stack([curvatures, curvatures**2, curvatures > 0])
    return _score_sums(block, terms, terms.scores, vectors), moments


def _classic(
    problem: Problem, influence: Influence, vectors: Array, size: float, p: int
) -> tuple[Covariance, float, float]:
    """Return Huber's estimate for equal noise, the excess and the degrees of freedom.

    `vectors` is the basis of least squares. As in statsmodels, the law is normal, unless most rows
    are outliers, so that few show the curvature.
    """
    sums, (mean, square, inliers) = problem.scan(_classic_sums, influence.terms, vectors)
    mean = max(mean, 1 / size)
    correction = 1 + p / size * (square / mean**2 - 1)
    variance = (correction / mean) ** 2 * sums.variance / (size - p)
    df = max(inliers * size - p, 1.0) if inliers < 0.5 else np.inf
    return Covariance(variance * np.eye(vectors.shape[1])), sums.excess(vectors), df


# Independent rows
# ----------------


@dataclass(frozen=True)
class _Whitened:
    """What a pass needs to know of the whitened rows `z = [x, 1] @ vectors`."""

    vectors: Array
    centre: Array | None  # If given, a Gram matrix about it keeps enough digits to whiten it later.
    size: float
    is_survey: bool

    def units(self, block: Block) -> Array | float:
        """Return the share of the whole weight that one observation of each row has."""
        return block.weights if self.is_survey else 1 / self.size

    def gram_part(self, X: Design, weights: Array) -> Array:
        """Return some rows' part of `Σ weights · z zᵀ`. Add up the parts, and call `finished`."""
        if self.centre is not None:
            return X.weighted_gram(self.centre, weights)
        total = np.zeros((self.vectors.shape[1],) * 2)
        for part in X.chunks(len(total), total.size):
            if weights[part].any():
                rows = X[part].matmat(self.vectors)
                total += rows.T @ (rows * weights[part, None])
        return total

    def finished(self, gram: Array) -> Array:
        return gram if self.centre is None else self._centred.T @ symmetric(gram) @ self._centred

    @cached_property
    def _centred(self) -> Array:
        return np.vstack([self.vectors[:-1], self.vectors[-1] + self.centre @ self.vectors[:-1]])

    def norms(self, X: Design, negligible: float) -> Array:
        """Return each row's `|z|²`, or the mean of all where a quick bound shows it negligible.

        That saves a third of the time of a summary of millions of rows.
        """
        width = self.vectors.shape[1]
        if self.centre is None or negligible < width * X.longest_row:
            return X.projected_norms(self.vectors)
        # By Cauchy and Schwarz, a square of a sum is at most its length times the sum of squares.
        scales = np.einsum("jk,jk->j", self._centred, self._centred)
        limit = negligible / (X.longest_row + 1) - scales[-1]
        rows = np.flatnonzero(X.squared_norms(self.centre, scales) > limit)
        norms = np.full(X.n, float(width))
        if len(rows):
            norms[rows] = X.take(rows).projected_norms(self.vectors)
        return norms


class _Levels(NamedTuple):
    """What the factors add to a row's leverage, from sums over each level's rows."""

    weights: Array  # each level's weight in the Hessian
    squares: Array  # each level's sum of its observations' squared weights
    total: float  # the weight of all rows in the Hessian
    absorbed: dict[int, float]  # for each absorbed factor, finest first, the share that counts
    finest: int | None  # the factor with the most levels, if it has many

    def adjust(self, X: Design, own: Array, free: Array) -> tuple[Array, Array | float]:
        """Return 1 − leverage with the absorbed effects, and what to add to it in a variance.

        `own` is an observation's weight in the Hessian. The leverage is exact for one factor.
        """
        codes, others = X.codes().T, 0.0
        for place, (k, share) in enumerate(self.absorbed.items()):
            leverage = share * own / self.weights.take(codes[k])
            if place:
                others = others + leverage
            else:  # The basis has the constant too, which must not count twice.
                free = free - leverage + own / self.total
        free = free * (1 - np.minimum(others, 0.9))
        if self.finest is None:
            return free, 0.0
        # A column's mean in a level is that of the inliers. So an outlier lies farther from it than
        # a typical row does, just as an inlier lies nearer.
        level = codes[self.finest]
        weights, squares = self.weights.take(level), self.squares.take(level)
        return free, (squares / weights - own) / weights


def _level_sums(block: Block, terms: Terms, z: _Whitened) -> Array:
    weights = block.weights * terms.h
    return np.array([block.X.presence(w) for w in (weights, weights * z.units(block) * terms.h)])


def _gram(block: Block, terms: Terms, z: _Whitened, name: str, power: int = 1) -> Array:
    """Sum the Gram matrix that is weighted by the terms of that `name`."""
    return z.gram_part(block.X, block.weights**power * getattr(terms, name))


class _RowPass(NamedTuple):
    z: _Whitened
    levels: _Levels | None
    responses: Array  # A whitened row times this, squared, is its share in each variance.
    least_share: float  # Rows with smaller shares leave the law normal.
    bends: bool  # whether leverage shrinks the scores; a quantile's are only signs
    clustered: bool

    def leverage(self, X: Design, own: Array, norms: Array) -> tuple[Array, Array | float]:
        """Return each row's 1 − leverage, and what to add to it in a variance."""
        if not self.bends:
            return np.ones(X.n), 0.0
        free = 1 - own * norms
        return self.levels.adjust(X, own, free) if self.levels else (free, 0.0)


class _ThresholdSums(NamedTuple):
    """The threshold's terms of `influence.py`. The last two are 0 if rows are clustered."""

    u: Array
    v: Array
    cross: Array  # the covariance of the scores with the rows' direct influence on the threshold
    variance: float  # that of the direct influence


class _RowSums(NamedTuple):
    scores: _ScoreSums
    gram: Array | None  # the scores' Gram matrix, unless rows are clustered
    threshold: _ThresholdSums | None  # None unless the threshold is estimated
    shares: Array | None  # `_share_sums`, if any row is heavy


def _row_sums(block: Block, terms: Terms, given: _RowPass) -> tuple[_RowSums, Array | None]:
    """Return the block's sums, and each whitened row's squared length if that was needed."""
    X, z, scores = block.X, given.z, terms.scores
    gram = threshold = shares = norms = None
    # A cluster's leverage includes its rows', but not a survey's weights or a quantile's density.
    if not given.clustered or z.is_survey or not given.bends:
        units = z.units(block)
        own = units * terms.expected_h
        scales = own * units
        norms = z.norms(X, given.least_share / max(scales.max(), 1e-300))
        free, extra = given.leverage(X, own, norms)
        heavy = np.flatnonzero((scales * norms > given.least_share) & (block.weights > 0))
        shares = _share_sums(block, heavy, given, own, free) if len(heavy) else None
    if not given.clustered:
        inflation = 1 / np.where(free > UNSEEN, free + extra, np.inf)
        weights = block.weights * units * inflation
        gram = z.gram_part(X, weights * terms.variances(scores))
    if (direct := terms.threshold_scores) is not None:
        u, v = terms.threshold_slopes(block, scores)
        threshold = _ThresholdSums(u, v, np.zeros_like(u), 0.0)
        if not given.clustered:
            weights *= direct
            threshold = _ThresholdSums(u, v, X.rmatvec(weights * scores), dot(weights, direct))
    return _RowSums(_score_sums(block, terms, scores, z.vectors), gram, threshold, shares), norms


def _share_sums(block: Block, rows: Array, given: _RowPass, own: Array, free: Array) -> Array:
    """For each coefficient, sum what `_degrees_of_freedom` needs over some rows."""
    X, units = block.X.take(rows), np.broadcast_to(given.z.units(block), len(own))[rows]
    counts, scales = block.weights[rows] / units, units * own[rows]
    inflation = 1 / np.where(free[rows] > UNSEEN, free[rows], np.inf)
    sums = np.zeros((4, given.responses.shape[1]))
    for part in X.chunks(len(given.responses), given.responses.size):
        shares = np.square(X[part].matmat(given.z.vectors) @ given.responses) * scales[part, None]
        inflated = shares * inflation[part, None]
        squares = inflated * inflated
        sums += [counts[part] @ terms for terms in (shares, inflated, squares, squares * squares)]
    return sums


def _degrees_of_freedom(sums: Array, other_units: float) -> Array:
    """`sums` are over the heavy units: of their shares in each variance, and of those shares over
    1 − leverage, to the powers 1, 2 and 4. The other units share the rest equally.
    """
    rest = np.maximum(1 - sums[0], 0.0)
    squares = sums[2] + rest**2 / max(other_units, 1.0)
    return satterthwaite(sums[1] + rest, np.maximum(squares, 1e-300), sums[3])


def _leverage_grams(
    block: Block, terms: Terms, norms: Array, given: _RowPass
) -> tuple[Array, Array | None]:
    """Sum the rows' `concentration`, and the Hessian of the rows whose noise is not seen."""
    z = given.z
    own, weights = z.units(block) * terms.expected_h, block.weights * terms.expected_h
    free = given.leverage(block.X, own, norms)[0]
    concentration = z.gram_part(block.X, weights * own * norms / np.where(free > UNSEEN, free, 1.0))
    unseen = weights * (free <= UNSEEN)
    return concentration, z.gram_part(block.X, unseen) if unseen.any() else None


# Clusters
# --------


def _traces(block: Block, terms: Terms, codes: Array, vectors: Array, number: int) -> Array:
    """Sum each cluster's leverage over all directions."""
    live = block.weights > 0
    leverages = block.weights * terms.h * block.X.projected_norms(vectors)
    return np.bincount(codes[live], leverages[live], number)


def _weighted_scores(block: Block, terms: Terms, rows: Array) -> tuple[Array, Array]:
    """Return some rows' weighted scores, and their weighted pulls on the threshold."""
    direct = terms.threshold_scores
    direct = np.zeros(len(rows)) if direct is None else (block.weights * direct)[rows]
    return (block.weights * terms.scores)[rows], direct


class _Scores(NamedTuple):
    """The whitened scores of some clusters, summed over some of their rows."""

    codes: Array
    counts: Array  # the number of those rows
    sums: Array

    @classmethod
    def of(cls, whitened: Array, scores: Array, direct: Array, codes: Array, u: Array) -> Self:
        present, places = np.unique(codes, return_inverse=True)
        members = sp.csc_array((scores, places, np.arange(len(places) + 1)))
        sums = members @ whitened + np.outer(np.bincount(places, direct), u)
        return cls(present, np.bincount(places), sums)

    @classmethod
    def merged(cls, pieces: list[Self]) -> Self:
        codes, places = np.unique(np.concatenate([p.codes for p in pieces]), return_inverse=True)
        counts = np.bincount(places, np.concatenate([p.counts for p in pieces]))
        sums, start = np.zeros((len(codes), pieces[0].sums.shape[1])), 0
        for piece in pieces:
            sums[places[start : start + len(piece.codes)]] += piece.sums
            start += len(piece.codes)
        return cls(codes, counts, sums)


@dataclass
class _Waiting:
    """The scores of clusters whose other rows lie elsewhere.

    They are merged only when most are repeats, which keeps the time linear in any order of rows.
    """

    pieces: list[_Scores]
    clusters: int

    def __add__(self, other: "_Waiting") -> "_Waiting":
        pieces = self.pieces + other.pieces
        if sum(len(piece.codes) for piece in pieces) > 2 * self.clusters:
            pieces = [_Scores.merged(pieces)]
        return _Waiting(pieces, self.clusters)


def _light_sums(
    block: Block, terms: Terms, codes: Array, counts: Array, z: _Whitened, u: Array
) -> tuple[Array, _Waiting]:
    """Square the scores of the clusters that are complete. `counts` is 0 for those to skip."""
    gram, waiting = np.zeros((len(u), len(u))), _Waiting([], len(counts))
    rows = np.flatnonzero((block.weights > 0) & (counts.take(codes) > 0))
    if not len(rows):
        return gram, waiting
    X = block.X if len(rows) == block.X.n else block.X.take(rows)
    scores, direct = _weighted_scores(block, terms, rows)
    for part in X.chunks(len(u), len(u) ** 2):
        found = _Scores.of(
            X[part].matmat(z.vectors), scores[part], direct[part], codes[rows[part]], u
        )
        complete = found.counts == counts[found.codes]
        sums = found.sums[complete]
        gram += sums.T @ sums
        waiting.pieces.append(_Scores(*(field[~complete] for field in found)))
    return gram, waiting


def _longest_run(width: int) -> int:
    """Past this many rows of a cluster in one block, their Gram matrix is the cheaper summary."""
    return 4 * width + 100


def _heavy_sums(
    block: Block, terms: Terms, codes: Array, chosen: Array, z: _Whitened, u: Array
) -> tuple[list[_Scores], list[tuple[Array, Array]]]:
    """Return the `chosen` clusters' scores, and coded rows whose Gram matrix is their Hessian."""
    rows = np.flatnonzero((block.weights > 0) & chosen.take(codes))
    if not len(rows):
        return [], []
    rows = rows[np.argsort(codes[rows].astype(np.min_scalar_type(len(chosen))), kind="stable")]
    X, weights, labels = block.X.take(rows), (block.weights * terms.h)[rows], codes[rows]
    starts = np.flatnonzero(np.diff(labels, prepend=-1))
    lengths = np.diff(starts, append=len(rows))
    # A long run of a cluster's rows is summed first, and stands as the root of its Gram matrix.
    is_long = lengths > _longest_run(len(u))
    scores, direct = _weighted_scores(block, terms, rows)
    pieces, roots = [], []
    for start, length in zip(starts[is_long], lengths[is_long], strict=True):
        run = slice(start, start + length)
        score = X[run].rmatvec(scores[run]) @ z.vectors + direct[run].sum() * u
        pieces.append(_Scores(labels[run][:1], np.array([length]), score[None]))
        values, axes = np.linalg.eigh(z.finished(z.gram_part(X[run], weights[run])))
        roots.append((np.full(len(u), labels[start]), (axes * np.sqrt(values.clip(0))).T))
    if len(short := np.flatnonzero(np.repeat(~is_long, lengths))):
        whitened = X.take(short).matmat(z.vectors)
        pieces.append(_Scores.of(whitened, scores[short], direct[short], labels[short], u))
        roots.append((labels[short], whitened * np.sqrt(weights[short, None])))
    return pieces, roots


def _level_products(block: Block, terms: Terms, codes: Array, code: int, thetas: Array) -> Array:
    """Multiply one cluster's Hessian by `thetas`."""
    rows = np.flatnonzero(codes == code)
    if not len(rows):
        return np.zeros(thetas.shape)
    return row_products(block.X.take(rows), (block.weights * terms.h)[rows], thetas)[0]


def _leverages(root: Array) -> tuple[Array, Array]:
    """Return the eigenvalues of `rootᵀ root` that are not 0, and their axes as rows."""
    is_wide = len(root) < root.shape[1]
    values, axes = np.linalg.eigh(root @ root.T if is_wide else root.T @ root)
    values, axes = values[values > 1e-10], axes.T[values > 1e-10]
    return values, axes @ root / np.sqrt(values[:, None]) if is_wide else axes


class _Jackknife:
    """Adds up the clusters' scores, each as it is in the fit without that cluster."""

    def __init__(self, directions: Array, absorbed: Callable[[int, Array], Array] | None) -> None:
        """`directions` has a row of length 1 for each reported coefficient. `absorbed` gives how
        much of a cluster's Hessian along some axes the absorbed effects can explain.
        """
        self._directions, self._absorbed, width = directions, absorbed, directions.shape[1]
        self.gram = np.zeros((width, width))
        # These are sums over the heavy clusters.
        self._hessian, self._unseen, self._concentration = np.zeros((3, width, width))
        self._shares, self._heavy = np.zeros((4, len(directions))), 0

    def add(self, pieces: list[_Scores], roots: list[tuple[Array, Array]]) -> None:
        """Add whole clusters, as `_heavy_sums` gives them."""
        scores = _Scores.merged(pieces).sums
        labels, rows = map(np.concatenate, zip(*roots, strict=True))
        order = np.argsort(labels, kind="stable")
        found = []
        for k, own in enumerate(np.split(order, np.flatnonzero(np.diff(labels[order])) + 1)):
            root = rows[own]
            if np.einsum("ij,ij->j", root, root).max() > _HEAVY_CLUSTER:
                values, axes = _leverages(root)
                seen, high = values < 1 - UNSEEN, (values > 0.3) & (values < 1 - UNSEEN)
                if self._absorbed and high.any():  # Their leverage is approximate, hence a margin.
                    more = self._absorbed(labels[own[0]], axes[high]) / values[high]
                    seen[high] = values[high] + 1.25 * more < 1
                odds = values / np.where(seen, 1 - values, np.inf)
                scores[k] += (np.where(seen, odds, -1.0) * (axes @ scores[k])) @ axes
                found.append((values, odds, axes))
        self.gram += scores.T @ scores
        if not found:
            return
        starts = np.cumsum([0] + [len(values) for values, _, _ in found[:-1]])
        values, odds, axes = map(np.concatenate, zip(*found, strict=True))
        self._hessian += axes.T * values @ axes
        self._unseen += axes[odds == 0].T @ axes[odds == 0]
        self._concentration += axes.T * (values * odds) @ axes
        squares = np.square(axes @ self._directions.T)
        inflated = np.add.reduceat(squares * odds[:, None], starts)
        self._shares += [values @ squares, *((inflated**power).sum(axis=0) for power in (1, 2, 4))]
        self._heavy += len(found)

    def result(self, clusters: int, size: float) -> tuple[Covariance, Array]:
        """Return the scores' covariance, and each coefficient's degrees of freedom."""
        light = np.eye(len(self.gram)) - self._hessian
        # The fit takes this much from an average cluster's variance, as Stata and fixest assume.
        p = len(light) - np.trace(self._unseen)
        kept = (1 - 1 / clusters) * (size - p) / (size - 1)
        expected = kept * light + self._hessian - self._unseen + self._concentration
        concentration = self._concentration + light / (clusters - 1)
        df = _degrees_of_freedom(self._shares, clusters - self._heavy).clip(1, clusters - 1)
        df = df if self._heavy else np.full(len(df), clusters - 1.0)
        return Covariance(self.gram / kept, expected / kept, concentration), df


def _two_way(one_way: Array, two_way: Array) -> Array:
    """Replace the two-way estimate by the one-way one along directions where it is too small."""
    values, axes = np.linalg.eigh(one_way)
    seen = values > _NO_VARIANCE * values.max(initial=0.0)
    roots, axes = np.sqrt(values[seen]), axes[:, seen]
    shares, directions = np.linalg.eigh((axes / roots).T @ two_way @ (axes / roots))
    directions = axes * roots @ directions
    return directions * np.where(shares < _LEAST_TWO_WAY_SHARE, 1.0, shares) @ directions.T


# The sandwich
# ------------


class _Sandwich:
    def __init__(
        self,
        problem: Problem,
        influence: Influence,
        basis: Basis,
        reported: Array,
        ranks: dict[int, int],
        is_survey: bool,
    ) -> None:
        self._problem, self._influence, self._ranks = problem, influence, ranks
        self._size, self._rank = sample_size(problem, is_survey), basis.rank
        centre = problem.centre if basis.is_well_conditioned else None
        self._z = _Whitened(basis.vectors, centre, self._size, is_survey)
        self._reported = basis.vectors[reported]

    def _gram(self, name: str, power: int = 1) -> Array:
        gram = self._problem.scan(_gram, self._influence.terms, self._z, name, power)
        return self._z.finished(gram)

    @cached_property
    def _levels(self) -> _Levels | None:
        problem, factors = self._problem, self._problem.shape.factors
        counts = [np.count_nonzero(problem.level_weights[f.start : f.stop]) for f in factors]
        finest = int(np.argmax(counts)) if max(counts, default=0) >= _FEW_LEVELS else None
        if finest is None and not self._ranks:
            return None
        weights, squares = problem.sum(_level_sums, self._influence.terms, self._z)
        # The later factors act on what the finest leaves of each row.
        left = max(1 - max(self._ranks.values(), default=0) / self._size, UNSEEN)
        absorbed = {
            k: rank / counts[k] / left if place else 1.0
            for place, (k, rank) in enumerate(self._ranks.items())
        }
        total = weights[factors[0].start : factors[0].stop].sum()
        return _Levels(np.where(weights > 0, weights, 1.0), squares, total, absorbed, finest)

    def _row_pass(self, clustered: bool) -> _RowPass:
        """Find how each coefficient responds to a row, in a design with the expected curvature."""
        influence, responses = self._influence, self._reported
        bends = influence.smooth
        if not bends:
            responses = responses @ np.linalg.pinv(self._gram("expected_h"), hermitian=True)
        variances, unit = np.einsum("jk,jk->j", responses, self._reported), 1 / self._size
        if self._z.is_survey:
            gram = self._gram("expected_h", 2)
            variances, unit = _forms(responses, gram), np.trace(gram) / len(gram)
        else:
            variances *= unit
        responses = responses.T / np.sqrt(np.where(variances > 0, variances, np.inf))
        least_share = unit * influence.df_per_row / NORMAL_DF
        levels = self._levels if bends and not clustered else None
        return _RowPass(self._z, levels, responses, least_share, bends, clustered)

    def estimate(
        self, clusters: list[Clustering], shared_rank: int
    ) -> tuple[Covariance, float, Array]:
        """Return the covariance, the excess and the reported coefficients' degrees of freedom."""
        z, given = self._z, self._row_pass(bool(clusters))
        sums, norms = self._problem.scan_map(_row_sums, self._influence.terms, given)
        zeros = np.zeros(len(z.vectors))
        threshold = sums.threshold or _ThresholdSums(zeros, zeros, zeros, 0.0)
        u, v, cross = np.array([threshold.u, threshold.v, threshold.cross]) @ z.vectors

        # Few rows may decide a coefficient, whether or not they are clustered.
        df, expected, concentration = np.full(len(self._reported), np.inf), None, None
        if sums.shares is not None:
            df = self._rows_df(sums.shares)
            gram, unseen = self._problem.scan(_leverage_grams, self._influence.terms, norms, given)
            concentration = z.finished(gram) / self._influence.df_per_row
            expected = None if unseen is None else np.eye(len(u)) - z.finished(unseen)

        # The meat is the covariance of the scores, with their pull through the threshold.
        if sums.gram is not None:
            meat = z.finished(sums.gram) + np.outer(u, cross) + np.outer(cross, u)
            meat += np.outer(u, u) * threshold.variance
        else:
            of_clusters, clusters_df = self._all_ways(clusters, u)
            meat = of_clusters.matrix * self._size / (self._size - shared_rank)
            expected, df = of_clusters.expected, np.minimum(df, clusters_df)
            concentration = add(concentration, of_clusters.concentration)
        bread = self._bread(u, v)
        covariance = Covariance(bread @ meat @ bread.T, expected, concentration)

        variances = covariance.variances(self._reported) * self._size
        squares = np.einsum("jk,jk->j", self._reported, self._reported)
        is_seen = variances > _NO_VARIANCE * sums.scores.variance * squares
        if not clusters:
            is_seen &= variances < _ON_OUTLIERS * self._influence.largest_score**2 * squares
        return covariance, sums.scores.excess(z.vectors), np.where(is_seen, df, np.nan)

    def _rows_df(self, shares: Array) -> Array:
        spare = max(self._size - self._rank - sum(self._ranks.values()), 1.0)
        df = _degrees_of_freedom(shares, self._size).clip(1, spare) * self._influence.df_per_row
        return np.where(df < _LEAST_DF, np.nan, np.where(df < NORMAL_DF, df.clip(1), np.inf))

    def _bread(self, u: Array, v: Array) -> Array:
        """Return `(H + u vᵀ)⁻¹`, by the formula of Sherman and Morrison."""
        bread = np.eye(len(u)) - np.outer(u, v) / max(1 + dot(u, v), LEAST_FEEDBACK)
        if self._influence.convex or not len(u):  # Then H is the identity.
            return bread
        values, axes = np.linalg.eigh(self._gram("curvatures"))
        return (axes / np.maximum(values, _LEAST_CURVATURE)) @ axes.T @ bread

    def _all_ways(self, clusters: list[Clustering], u: Array) -> tuple[Covariance, Array]:
        """Combine two ways and their intersection as Cameron, Gelbach and Miller (2011) do."""
        if len(clusters) == 1:
            return self._one_way(clusters[0], u)
        (first, first_df), (second, second_df), (both, _) = (self._one_way(c, u) for c in clusters)
        total = add(first, second)
        matrix = _two_way(total.matrix / 2, total.matrix - both.matrix)
        combined = Covariance(matrix, total.expected - both.expected, total.concentration)
        return combined, np.minimum(first_df, second_df)

    def _one_way(self, way: Clustering, u: Array) -> tuple[Covariance, Array]:
        """Return the scores' covariance and the degrees of freedom, for one column of clusters."""
        problem, z, counts = self._problem, self._z, way.counts
        state = self._influence.terms, way.codes
        lengths = np.linalg.norm(self._reported, axis=1, keepdims=True)

        def absorbed(code: int, axes: Array) -> Array:
            assert levels
            products = problem.sum(_level_products, *state, code, z.vectors @ axes.T)
            explained = np.square(products[:-1]) / levels.weights[:, None]
            factors = ((problem.shape.factors[k], share) for k, share in levels.absorbed.items())
            return np.sum(
                [share * explained[f.start : f.stop].sum(axis=0) for f, share in factors], 0
            )

        levels = self._levels if self._ranks else None
        directions = self._reported / np.where(lengths > 0, lengths, 1.0)
        jackknife = _Jackknife(directions, absorbed if levels else None)
        may_be_heavy = counts > 0
        if way.number * _HEAVY_CLUSTER > 1:
            traces = problem.scan(_traces, *state, z.vectors, len(counts))
            may_be_heavy = traces > _HEAVY_CLUSTER
        if counts[~may_be_heavy].any():
            gram, waiting = problem.scan(_light_sums, *state, counts * ~may_be_heavy, z, u)
            scores = _Scores.merged(waiting.pieces).sums
            jackknife.gram += gram + scores.T @ scores
        # A block gives at most a few rows for each coefficient and cluster.
        kept_rows = np.minimum(counts, len(way.codes) * _longest_run(len(u))) * may_be_heavy
        batches = np.cumsum(kept_rows * len(u)) // _BATCH_VALUES
        for batch in np.unique(batches[may_be_heavy]):
            chosen = may_be_heavy & (batches == batch)
            jackknife.add(*problem.scan(_heavy_sums, *state, chosen, z, u))
        return jackknife.result(way.number, self._size)
