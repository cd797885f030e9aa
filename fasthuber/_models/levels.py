"""What categorical columns mean for a fit: reference levels, lone rows and unseen levels."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from .._data.blocks import Block, Blocks
from .._data.inputs import Data
from .._kernels.arrays import Array, dot, frozen
from .._solvers.problem import Problem


def count_parameters(problem: Problem) -> int:
    """Count the parameters of a fit with no penalty, if no columns are collinear but the factors'
    own.
    """
    factors = problem.shape.factors
    idle = sum(int((problem.level_weights[f.start : f.stop] == 0).sum()) + 1 for f in factors)
    return problem.d - idle + (problem.fit_intercept or bool(factors))


def level_weights(problem: Problem) -> Array:
    """For each column, the weight of the rows that store it. Empty where there are no factors."""
    return problem.level_weights * problem.weight if problem.shape.factors else np.empty(0)


def references(factors: tuple[range, ...], weights: Array, intercept: bool) -> Array:
    """Each factor's first level that has weight. With no intercept, the first factor has none."""
    firsts = [
        f.start + np.argmax(weights[f.start : f.stop] > 0)
        for f in (factors if intercept else factors[1:])
    ]
    return np.array(firsts, np.intp)


def with_references(
    theta: Array, factors: tuple[range, ...], weights: Array, intercept: bool
) -> Array:
    """The same fit, with 0 for the reference levels."""
    theta = theta.copy()
    if factors and not intercept:
        theta[factors[0].start : factors[0].stop] += theta[-1]
        theta[-1] = 0.0
    for factor, first in zip(
        (factors if intercept else factors[1:]),
        references(factors, weights, intercept),
        strict=True,
    ):
        shift = theta[first]
        theta[factor.start : factor.stop] -= shift
        theta[-1 if intercept else slice(factors[0].start, factors[0].stop)] += shift
    return theta


def with_mean_effects(theta: Array, factors: tuple[range, ...], weights: Array) -> Array:
    """Levels that have no weight get their factor's mean effect."""
    theta = theta.copy()
    for factor in factors:
        effects, shares = theta[factor.start : factor.stop], weights[factor.start : factor.stop]
        effects[shares == 0] = dot(effects, shares) / shares.sum()
    return theta


def _live_codes(block: Block) -> tuple[Array, Array]:
    live = np.arange(len(block.y)) if block.weights is None else np.flatnonzero(block.weights)
    return live + block.start, block.X.codes() if block.weights is None else block.X.codes()[live]


def _count(block: Block, _: Any) -> Array:
    return np.bincount(_live_codes(block)[1].ravel(), minlength=block.X.d)


def _gather(block: Block, _: Any) -> list[tuple[Array, Array]]:
    return [_live_codes(block)]


def _without(block: Block, rows: Array) -> Data:
    weights = np.ones(len(block.y)) if block.weights is None else block.weights.copy()
    weights[block.local(rows)] = 0.0
    return Data(block.X, block.y, frozen(weights))


def _peel(codes: Array, counts: Array) -> Iterator[tuple[Array, Array]]:
    """The rows that are alone in a level, and those levels. Removing them leaves others alone,
    which come in the next round.
    """
    row_sums = np.zeros(len(counts), np.int64)  # Where a level has one row left, this names it.
    for column in codes.T:
        np.add.at(row_sums, column, np.arange(len(codes)))
    levels = np.flatnonzero(counts == 1)
    while len(levels):
        rows, firsts = np.unique(row_sums[levels], return_index=True)
        yield rows, levels[firsts]
        touched = codes[rows].ravel()
        np.subtract.at(counts, touched, 1)
        np.subtract.at(row_sums, touched, rows.repeat(codes.shape[1]))
        levels = touched[counts[touched] == 1]


class Singletons(NamedTuple):
    """Without a penalty, a row that is alone in a level fits exactly and says nothing else."""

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
        """The blocks, with no weight on these rows."""
        return blocks.derive(_without, np.sort(self.rows)) if len(self.rows) else blocks

    def fitted(self, blocks: Blocks, theta: Array) -> Array:
        """`theta`, with their levels set to fit them."""
        if not len(self.rows):
            return theta
        order = np.argsort(self.rows)
        X, y, _ = blocks.take(self.rows[order]).take(np.argsort(order))
        codes, theta, stop = X.codes(), theta.copy(), len(y)
        needed = y - X.predict(theta[:-1], theta[-1], blocks.pool) + theta[codes].sum(axis=1)
        for levels in reversed(self.rounds):
            part = slice(stop - len(levels), stop)
            theta[levels] += needed[part] - theta[codes[part]].sum(axis=1)
            stop = part.start
        return theta
