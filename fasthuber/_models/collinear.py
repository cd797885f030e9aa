"""Choose among the coefficients that fit equally well, whatever the order of the columns.

Collinear columns leave an unpenalised fit open, and that matters for new rows. The choice here is:

1. From the finest factor to the coarsest, all of its effects that coarser factors and numeric
   columns can explain go to those. So an unseen level gets the effect of its parent.
2. Collinear numeric columns take the least sum of squares, each in units of its own spread.
3. The indicators of gaps that always come together share their effect evenly.

Each step moves the coefficients in a null direction, which changes no fitted value.
"""

import numpy as np
import scipy.sparse as sp
from scipy.sparse.linalg import lsmr

from .._data.blocks import Block, outside
from .._data.problem import Problem
from .._kernels.arrays import ROUNDING, Array, dot, symmetric
from .._linalg.direct import pivoted_cholesky, weak_directions
from .._linalg.hessian import FullHessian, Hessian, WeightedRows
from .._linalg.subproblem import MOST_GRAM_COLUMNS
from .levels import connected_parts

_SUSPECT = 1e-10  # A direction with less than this share of its columns' variance may be null.
_NULL = 1e-26  # It is, if the rows themselves show less than this share.
_MOST_SMALL_LEVELS = 100  # The levels of a larger factor are kept out of the dense matrices.


def _suspects(scatter: Array, variances: Array) -> Array:
    """Find the directions that have next to no variance, as columns."""
    units = np.sqrt(variances)[:, None]
    return weak_directions(*pivoted_cholesky(scatter / units.T / units, _SUSPECT)) / units


def is_determined(problem: Problem, hessian: Hessian | None) -> bool:
    """Whether a fit's own Hessian shows that only the factors' reference levels are open."""
    if not isinstance(hessian, FullHessian):
        return False
    hessian = hessian.of_model(problem.fit_intercept)
    varies = hessian.varies
    factors = [f for f in problem.shape.factors if varies[f.start : f.stop].any()]
    for factor in factors:
        varies[factor.start + np.argmax(varies[factor.start : factor.stop])] = False
    return not _suspects(hessian.scatter[varies][:, varies], hessian.diagonal[varies]).size


def _random_sums(block: Block) -> Array:
    return block.X.rmatvec(block.weights * np.random.default_rng(block.start).random(block.X.n))


class _Columns:
    """The sums that show null directions. The border is all columns but those of large factors."""

    def __init__(self, problem: Problem) -> None:
        self._problem, self._rows = problem, WeightedRows.equal(problem)
        self.factors, self._shares = problem.shape.factors, problem.level_weights
        self._is_numeric = outside(self.factors, problem.d)
        in_border = outside([f for f in self.factors if len(f) > _MOST_SMALL_LEVELS], problem.d)
        self._border, levels = np.flatnonzero(in_border), np.flatnonzero(~in_border)
        if len(levels):
            gram, cross = self._rows.border(self._border, levels)
        else:
            gram, cross = self._rows.sums(FullHessian), np.empty((0, problem.d + 1))
        hessian = FullHessian.of(gram, problem.centre[self._border])
        # Each level's mean of the border's columns, about their overall mean.
        sums = np.empty((problem.d, len(self._border) + 1))
        sums[self._border], sums[levels] = symmetric(gram)[:-1], cross
        counts = np.where(sums[:, -1:] > 0, sums[:, -1:], np.inf)
        self._means = sums[:, :-1] / counts - gram[:-1, -1] / gram[-1, -1]
        self._hessian = hessian.of_model(problem.fit_intercept)

    def _null(self, chosen: Array, levels: Array) -> Array:
        """Find the null directions of the `chosen` columns with the `levels` of one factor."""
        hessian, places = self._hessian, np.flatnonzero(chosen[self._border] & self._hessian.varies)
        means = self._means[levels][:, places]
        within = hessian.scatter[places][:, places] - means.T * self._shares[levels] @ means
        suspects = _suspects(within, hessian.diagonal[places])
        if not suspects.size:
            return np.empty((self._problem.d + 1, 0))
        units = np.sqrt(hessian.diagonal[places])[:, None]
        suspects = np.linalg.qr(suspects * units)[0] / units
        thetas = np.zeros((self._problem.d + 1, suspects.shape[1]))
        thetas[self._border[places]], thetas[levels] = suspects, -means @ suspects
        thetas[-1] = -hessian.mean[places] @ suspects
        # Sums of squares keep only half of the digits. Dummies are collinear or far from it, but
        # the rows must confirm a direction in which a number takes part.
        if np.abs(suspects * units)[self._is_numeric[self._border[places]]].sum() < _SUSPECT:
            return thetas
        variances, axes = np.linalg.eigh(self._rows.products(thetas)[1])
        rounding = (ROUNDING * np.abs(hessian.mean[places]) @ np.abs(suspects @ axes)) ** 2
        return thetas @ axes[:, variances <= _NULL + rounding + ROUNDING * variances.max()]

    def _parts(self, k: int, other: int) -> sp.csr_array:
        """Find null directions of two factors: one for each connected part of their levels."""
        d, fine, coarse = self._problem.d, self.factors[k], self.factors[other]
        parts = connected_parts(self._problem, k, other)
        levels = np.r_[fine.start : fine.stop, coarse.start : coarse.stop]
        signs = np.repeat([1.0, -1.0], [len(fine), len(coarse)])
        used = self._shares[levels] > 0
        numbers = np.unique(parts[levels[used]], return_inverse=True)[1]
        return sp.csr_array((signs[used], (levels[used], numbers)), (d + 1, numbers.max() + 1))

    def coarsened(self, theta: Array, order: list[int]) -> Array:
        """Move the effects of each factor in turn to the later ones and the numeric columns."""
        for done, k in enumerate(order):
            factor, later = self.factors[k], order[done + 1 :]
            levels = factor.start + np.flatnonzero(self._shares[factor.start : factor.stop])
            chosen = self._is_numeric.copy()
            for other in later:
                start, stop = self.factors[other].start, self.factors[other].stop
                chosen[start:stop] = True
                # The intercept stands for one level, which saves confirming a known direction.
                chosen[start + np.argmax(self._shares[start:stop])] = False
            constant = np.zeros((len(theta), 1))
            constant[levels], constant[-1] = 1.0, -1.0
            large = [other for other in later if len(self.factors[other]) > _MOST_SMALL_LEVELS]
            directions = [constant, self._null(chosen, levels), *(self._parts(k, o) for o in large)]
            null = sp.hstack([sp.csr_array(some) for some in directions], format="csr")
            roots = np.sqrt(self._shares[levels])
            theta = theta - null @ _least_squares(
                null[levels] * roots[:, None], theta[levels] * roots
            )
        return theta

    def shortest(self, theta: Array) -> Array:
        """Take the least sum of squares of the numeric columns' standardised coefficients."""
        null = self._null(self._is_numeric, np.empty(0, np.intp))
        units = np.sqrt(self._hessian.diagonal) * self._is_numeric[self._border]
        scaled = null[self._border] * units[:, None]
        return theta - null @ np.linalg.lstsq(scaled, theta[self._border] * units)[0]


def _least_squares(A: sp.csr_array, values: Array) -> Array:
    norms = np.sqrt((A * A).sum(axis=0))
    # A direction that doesn't concern these levels has only rounding error in them.
    scales = np.divide(1, norms, out=np.zeros(len(norms)), where=norms > 1e-7)
    return scales * lsmr(A * scales, values, atol=1e-12, btol=1e-12, conlim=1e7, maxiter=1000)[0]


def _shared_evenly(problem: Problem, theta: Array, indicators: Array) -> Array:
    """Level the effects of identical indicators. A level's effect is that beyond the others'."""
    theta, shares = theta.copy(), problem.level_weights
    sums = problem.scan(_random_sums)[indicators]
    effects = theta[indicators]
    for factor in problem.shape.factors:
        others = slice(factor.start, factor.stop - 1)
        if factor.stop - 1 in indicators and shares[others].any():
            effects[indicators == factor.stop - 1] -= (
                dot(theta[others], shares[others]) / shares[others].sum()
            )
    # Identical columns have the same sum of random numbers, but for its rounding.
    same = np.isclose(sums, sums[:, None], rtol=1e-12, atol=0) & (sums > 0)
    theta[indicators] += np.where(
        sums > 0, same @ effects / np.maximum(same.sum(axis=1), 1) - effects, 0
    )
    return theta


def canonical(problem: Problem, theta: Array) -> Array:
    """Return the chosen coefficients that have the fitted values of `theta`.

    With factors, the problem must have an intercept.
    """
    factors = problem.shape.factors
    if problem.d - sum(len(f) for f in factors if len(f) > _MOST_SMALL_LEVELS) > MOST_GRAM_COLUMNS:
        return theta
    columns = _Columns(problem)
    sizes = [-np.count_nonzero(problem.level_weights[f.start : f.stop]) for f in factors]
    forwards = sorted(range(len(factors)), key=sizes.__getitem__)
    backwards = sorted(reversed(range(len(factors))), key=sizes.__getitem__)
    # Factors with equally many levels take turns at going first.
    orders = [forwards] if forwards == backwards else [forwards, backwards]
    theta = columns.shortest(np.mean([columns.coarsened(theta, order) for order in orders], axis=0))
    origin = problem.blocks.origin
    indicators = origin.encoding.indicators() if origin else np.empty(0, np.intp)
    return _shared_evenly(problem, theta, indicators) if len(indicators) > 1 else theta
