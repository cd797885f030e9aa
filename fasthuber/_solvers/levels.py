"""What categorical columns mean for a fit: reference levels, lone rows and unseen levels."""

from typing import Any, NamedTuple

import numpy as np

from .._data.blocks import Block, Blocks
from .._data.design import frozen
from .._data.inputs import Data
from .._kernels import singletons as kernels
from .._kernels.jit import Array
from .numerics import dot
from .problem import Problem


def count_parameters(problem: Problem) -> int:
    """Of a fit with no penalty, if no columns are collinear but the factors' own."""
    factors = problem.shape.factors
    idle = sum(int((problem.level_weights[f.start : f.stop] == 0).sum()) + 1 for f in factors)
    return problem.d - idle + (problem.fit_intercept or bool(factors))


def level_weights(problem: Problem) -> Array:
    """For each column, the weight of the rows that store it. Empty where there are no factors."""
    return problem.level_weights * problem.weight if problem.shape.factors else np.empty(0)


def references(factors: tuple[range, ...], weights: Array, intercept: bool) -> Array:
    """Each factor's first level that has weight. With no intercept, the first factor has none."""
    firsts = [f.start + np.argmax(weights[f.start : f.stop] > 0) for f in factors[not intercept :]]
    return np.array(firsts, np.intp)


def with_references(
    theta: Array, factors: tuple[range, ...], weights: Array, intercept: bool
) -> Array:
    """The same fit, with 0 for the reference levels."""
    theta = theta.copy()
    for factor, first in zip(
        factors[not intercept :], references(factors, weights, intercept), strict=True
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


class Singletons(NamedTuple):
    """Without a penalty, a row that is alone in a level fits exactly and says nothing else."""

    rows: Array  # in the order in which they came to be alone
    levels: Array
    everything: bool = False  # no other row has weight

    @classmethod
    def of(cls, blocks: Blocks) -> "Singletons":
        counts = blocks.sum(_count) if blocks.shape.factors else np.empty(0)
        if not (counts == 1).any():
            return cls(np.empty(0, np.intp), np.empty(0, np.intp))
        rows, codes = map(np.concatenate, zip(*blocks.sum(_gather), strict=True))
        codes, sums = frozen(codes.astype(np.int32)), np.zeros(len(counts), np.int64)
        for column in codes.T:
            np.add.at(sums, column, np.arange(len(codes)))
        queue, found = np.empty(len(counts) + 1, np.int64), np.empty((len(counts), 2), np.int64)
        places, levels = found[: kernels.peel(codes, counts, sums, queue, found)].T
        return cls(rows[places], levels.copy(), len(places) == len(rows))

    def left_out(self, blocks: Blocks) -> Blocks:
        """The blocks, with no weight on these rows."""
        return blocks.derive(_without, np.sort(self.rows)) if len(self.rows) else blocks

    def fitted(self, blocks: Blocks, theta: Array) -> Array:
        """`theta`, with their levels set to fit them."""
        if not len(self.rows):
            return theta
        order = np.argsort(self.rows)
        X, y, _ = blocks.take(self.rows[order]).take(np.argsort(order))
        codes, theta = frozen(X.codes().astype(np.int32)), theta.copy()
        rests = y - X.matvec(theta[:-1], theta[-1]) + theta[codes].sum(axis=1)
        kernels.fit_exactly(codes, self.levels, rests, theta)
        return theta
