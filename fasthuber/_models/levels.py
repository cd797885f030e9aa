"""Handle the reference levels, lone rows and unseen levels of factors (categorical columns).

A factor is given as the range of its dummy columns, one for each level. A row's code in a factor is
the index of the column of its level. `weights` holds the weight of each column's rows.
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp
from scipy.sparse.csgraph import connected_components

from .._data.blocks import Block, Blocks
from .._data.problem import Problem
from .._kernels.arrays import Array, dot, frozen


def factor_ranks(problem: Problem, chosen: Iterable[int], precision: float) -> dict[int, int]:
    """Return the rank that each chosen factor adds to the finer ones, by its number, finest first.

    A factor loses a level for each part into which it falls with a finer one. That is exact for two
    factors (Abowd, Creecy and Kramarz, 2002), and for more it may overstate the rank. Parts are not
    sought in a factor whose levels are under `precision` times the rows to spare.
    """
    factors, ranks = problem.shape.factors, dict[int, int]()
    levels = {
        k: int(np.count_nonzero(problem.level_weights[factors[k].start : factors[k].stop]))
        for k in chosen
    }
    spare_rows = problem.count - sum(levels.values())
    for k in sorted(levels, key=lambda k: -levels[k]):
        parts = [1] * len(ranks)
        if ranks and levels[k] > precision * spare_rows:
            used = np.array(factors[k])[problem.level_weights[factors[k]] > 0]
            parts = [len(np.unique(connected_parts(problem, finer, k)[used])) for finer in ranks]
        ranks[k] = levels[k] - max(parts, default=0)
    return ranks


def _links(block: Block, finer: int, coarser: int) -> sp.csr_array:
    """Return a graph on the levels that has the same connected parts as the rows' pairs."""
    codes, factor = _live_codes(block), block.X.factors[coarser]
    fine, coarse = codes[:, finer], codes[:, coarser].astype(np.intp) - factor.start
    # Each fine level is joined to one of its coarse levels, and that one to the others.
    anchors = np.full(block.X.d, -1)
    anchors[fine] = coarse
    pairs = anchors[fine] * len(factor) + coarse
    if len(factor) ** 2 <= 4 * len(pairs):  # Drop the repeats, where that needs no sort.
        pairs = np.flatnonzero(np.bincount(pairs))
    first, second = np.divmod(pairs, len(factor))
    present = np.flatnonzero(anchors >= 0)
    ends = np.r_[present, first + factor.start], np.r_[anchors[present], second] + factor.start
    return sp.csr_array((np.ones(len(ends[0]), bool), ends), (block.X.d, block.X.d))


def connected_parts(problem: Problem, finer: int, coarser: int) -> Array:
    """Number the parts into which two factors' levels fall, if each row joins its two levels."""
    return connected_components(problem.blocks.sum(_links, finer, coarser), directed=False)[1]


def count_parameters(problem: Problem) -> int:
    """Count an unpenalised fit's parameters, assuming that only the factors are collinear."""
    factors = problem.shape.factors
    if not factors:
        used = (
            int(np.count_nonzero(problem.level_weights)) if problem.shape.is_sparse else problem.d
        )
        return used + problem.fit_intercept
    # A factor's dummies sum to 1, so the constant is a parameter even without an intercept.
    ranks = factor_ranks(problem, range(len(factors)), precision=0.1)
    return problem.d - sum(map(len, factors)) + sum(ranks.values())


def level_weights(problem: Problem) -> Array:
    """Return the weight of the rows that store each column, or nothing if there are no factors."""
    return problem.level_weights * problem.weight if problem.shape.factors else np.empty(0)


def references(factors: tuple[range, ...], weights: Array, intercept: bool) -> Array:
    """Return each factor's reference level, which is its first level that has weight.

    Without an intercept, the first factor has no reference level.
    """
    levels = [
        f.start + np.argmax(weights[f.start : f.stop] > 0)
        for f in (factors if intercept else factors[1:])
    ]
    return np.array(levels, np.intp)


def with_references(
    theta: Array, factors: tuple[range, ...], weights: Array, intercept: bool
) -> Array:
    """Return a theta with the same fitted values, and 0 for the reference levels.

    Each factor's shift goes to the intercept, or without one, to all levels of the first factor.
    """
    theta = theta.copy()
    if factors and not intercept:
        theta[factors[0].start : factors[0].stop] += theta[-1]
        theta[-1] = 0.0
    for factor, reference in zip(
        (factors if intercept else factors[1:]),
        references(factors, weights, intercept),
        strict=True,
    ):
        shift = theta[reference]
        theta[factor.start : factor.stop] -= shift
        theta[-1 if intercept else slice(factors[0].start, factors[0].stop)] += shift
    return theta


def with_mean_effects(theta: Array, factors: tuple[range, ...], weights: Array) -> Array:
    """Give the levels that have no weight the weighted mean effect of their factor."""
    theta = theta.copy()
    for factor in factors:
        effects, shares = theta[factor.start : factor.stop], weights[factor.start : factor.stop]
        effects[shares == 0] = dot(effects, shares) / shares.sum()
    return theta


def _live_codes(block: Block) -> Array:
    """Return the codes of the rows that have weight."""
    return block.X.codes() if block.weights is None else block.X.codes()[block.weights > 0]


def _count(block: Block) -> Array:
    return np.bincount(_live_codes(block).ravel(), minlength=block.X.d)


def _gather(block: Block) -> list[tuple[Array, Array]]:
    """List the positions in the whole data, and the codes, of the rows that have weight."""
    live = np.arange(len(block.y)) if block.weights is None else np.flatnonzero(block.weights)
    return [(live + block.start, _live_codes(block))]


def _without(block: Block, rows: Array) -> Block:
    """Give no weight to these `rows`."""
    weights = block.weights_or_ones.copy()
    weights[block.local(rows)] = 0.0
    return Block(block.X, block.y, frozen(weights))


def _peel(codes: Array, counts: Array) -> Iterator[tuple[Array, Array]]:
    """Yield the rows that are alone in a level, and those levels, round by round.

    Removing one round's rows may leave others alone. `counts`, the number of rows in each level, is
    updated in place.
    """
    # Each level sums the indices of its rows. Once one row is left, the sum is that row's index.
    row_sums = np.zeros(len(counts), np.int64)
    for column in codes.T:
        np.add.at(row_sums, column, np.arange(len(codes)))
    levels = np.flatnonzero(counts == 1)
    while len(levels):
        # A row that is alone in several levels is assigned to the first of them.
        rows, firsts = np.unique(row_sums[levels], return_index=True)
        yield rows, levels[firsts]
        touched = codes[rows].ravel()
        np.subtract.at(counts, touched, 1)
        np.subtract.at(row_sums, touched, rows.repeat(codes.shape[1]))
        levels = touched[counts[touched] == 1]


class Singletons(NamedTuple):
    """Lists the rows that are alone in a level.

    Without a penalty, such a row is fitted exactly and says nothing about other coefficients.
    """

    rows: Array  # the rows, in the order in which they came to be alone
    rounds: list[Array]  # the levels in which they were alone, round by round
    everything: bool = False  # whether no other row has weight

    @classmethod
    def of(cls, blocks: Blocks) -> "Singletons":
        counts = blocks.sum(_count) if blocks.shape.factors else np.empty(0)
        if not (counts == 1).any():
            return cls(np.empty(0, np.intp), [])
        live_rows, codes = map(np.concatenate, zip(*blocks.sum(_gather), strict=True))
        places, rounds = zip(*_peel(codes, counts), strict=True)
        rows = live_rows[np.concatenate(places)]
        return cls(rows, list(rounds), len(rows) == len(live_rows))

    def left_out(self, blocks: Blocks) -> Blocks:
        """Return the blocks with no weight on these rows."""
        return blocks.derive(_without, np.sort(self.rows)) if len(self.rows) else blocks

    def fitted(self, blocks: Blocks, theta: Array) -> Array:
        """Return `theta` with the levels of these rows set so as to fit them exactly."""
        if not len(self.rows):
            return theta
        order = np.argsort(self.rows)
        X, y, _, _ = blocks.take(self.rows[order]).take(np.argsort(order))
        codes = X.codes()
        theta = theta.copy()
        stop = len(y)
        # This is what the effects of each row's levels must add up to.
        needed = y - X.predict(theta[:-1], theta[-1], blocks.pool) + theta[codes].sum(axis=1)
        # An early round's row may be in a later round's level, so the later rounds go first.
        for levels in reversed(self.rounds):
            part = slice(stop - len(levels), stop)
            theta[levels] += needed[part] - theta[codes[part]].sum(axis=1)
            stop = part.start
        return theta
