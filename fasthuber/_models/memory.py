"""Hold what a stream remembers of its earlier rows.

Most rows are settled: they survive only in the surrogate, and in a histogram of their absolute
residuals. The others are kept whole in the reserve.
"""

from dataclasses import dataclass, replace
from statistics import NormalDist
from typing import Any, NamedTuple, Self, cast

import numpy as np
import scipy.sparse as sp
from scipy.linalg import eigh

from .._data.blocks import Block, join, outside
from .._data.design import Design
from .._data.encoding import Encoding
from .._data.layouts import dense_design, trusted_csr
from .._data.problem import Problem
from .._kernels.arrays import Array, Weighted, dot, frozen, symmetric
from .._kernels.loss import Loss
from .._linalg.hessian import DiagonalHessian, FullHessian, Hessian, StoredHessian
from .._solvers.loop import Fit
from .._solvers.state import Surrogate
from .fit import tied_share

# A Hessian for many levels
# -------------------------
# The numeric columns are few, and their columns of the scatter, the border, are stored whole. Two
# levels have a product only if some row has both, so the levels' block is sparse until it is
# centred.
#
# Those products tell which labels occur together. So a pickle leaves them out, as does a stream in
# which they grow too many. This coarse form takes the factors to be independent of each other.

_MOST_BORDER_VALUES = 1 << 24  # A border may take 128 MB.
_MOST_PAIRS = 4_000_000  # The products of different levels may take 48 MB.
_MOST_EXPLAINED = 0.999  # In the coarse form, levels explain at most this share of a number.


def border_columns(d: int, factors: tuple[range, ...]) -> Array:
    """Return the numeric columns of a table, or none if it has no factors or too many numbers."""
    columns = np.flatnonzero(outside(factors, d) & bool(factors))
    return columns if d * len(columns) <= _MOST_BORDER_VALUES else columns[:0]


def border_sums(X: Design, centre: Array, weights: Array, columns: Array) -> Array:
    """Sum the products of all centred columns with the numeric `columns`."""
    levels = np.delete(np.arange(X.d), columns)
    gram, cross = X.border(centre, weights, columns, levels)
    sums = np.empty((X.d, len(columns)))
    sums[columns], sums[levels] = symmetric(gram)[:-1, :-1], cross[:, :-1]
    return sums


def level_products(X: Design, weights: Array, columns: Array) -> sp.csr_array:
    """Sum the products of all levels, as a sparse matrix with zeros for the numeric `columns`."""
    levels = X.array() @ sp.diags_array(_is_level(X.d, columns))
    return sp.csr_array(levels.T @ (sp.diags_array(weights) @ levels))


def _is_level(d: int, columns: Array) -> Array:
    return np.where(np.isin(np.arange(d), columns), 0.0, 1.0)


def _columns_of(hessian: Hessian, columns: Array) -> Array:
    units = np.zeros((len(hessian.mean), len(columns)))
    units[columns, np.arange(len(columns))] = 1.0
    return hessian.scatter_times(units)


@dataclass(frozen=True)
class BorderedHessian(DiagonalHessian):
    """The levels' block of the scatter is `pairs + loose · looseᵀ − total · mean · meanᵀ`."""

    columns: Array  # the numeric columns
    border: Array
    pairs: sp.csr_array
    loose: Array  # the mean of the rows that are in the coarse form, times the root of their weight

    @classmethod
    def coarse(cls, hessian: Hessian, columns: Array, border: Array) -> Self:
        """Keep only a Hessian's diagonal and its `border`."""
        is_level = _is_level(len(border), columns)
        products = sp.diags_array(hessian.diagonal * is_level, format="csr")
        loose = hessian.total**0.5 * hessian.mean * is_level
        return cls(hessian.total, hessian.mean, hessian.diagonal, columns, border, products, loose)

    def coarsened(self) -> Self:
        """Drop the products of different levels, and shrink the border to stay semidefinite.

        Factors that go together explain the same variance, which would now be counted twice.
        """
        columns, border = self.columns, self.border.copy()
        own = border[columns]
        units = np.sqrt(np.where(own.diagonal() > 0, own.diagonal(), 1.0))
        border[columns] = 0.0
        scaled = border / units / np.sqrt(np.where(self.diagonal > 0, self.diagonal, 1.0))[:, None]
        correlations = own / units / units[:, None] + 1e-10 * np.eye(len(own))
        shares, axes = eigh(scaled.T @ scaled, correlations)
        factors = np.sqrt(_MOST_EXPLAINED / np.maximum(shares, _MOST_EXPLAINED))
        border = border / units @ (axes * factors) @ (axes.T @ correlations) * units
        border[columns] = own
        return self.coarse(self, columns, border)

    @classmethod
    def around(cls, hessian: Hessian, columns: Array) -> "BorderedHessian":
        """Turn any stored Hessian into this form."""
        if isinstance(hessian, BorderedHessian):
            return hessian
        coarse = cls.coarse(hessian, columns, _columns_of(hessian, columns))
        if not isinstance(hessian, FullHessian):
            return coarse
        is_level, sums = _is_level(len(hessian.mean), columns), hessian.total * hessian.mean
        products = (hessian.scatter + np.outer(sums, hessian.mean)) * is_level * is_level[:, None]
        # Levels that share no row are left with only the rounding error of their centring.
        products[np.abs(products) <= 1e-9 * np.outer(sums, hessian.mean)] = 0.0
        return replace(coarse, pairs=sp.csr_array(products), loose=0 * coarse.loose)

    def scatter_times(self, w: Array) -> Array:
        levels = w.copy()
        levels[self.columns] = 0.0
        out = self.pairs @ levels + self.border @ w[self.columns]
        out += np.multiply.outer(self.loose, self.loose @ levels)
        out -= np.multiply.outer(self.total * self.mean, self.mean @ levels)
        out[self.columns] = self.border.T @ w
        return out

    def restrict(self, columns: Array) -> FullHessian:
        scatter = _columns_of(self, columns)[columns]
        return FullHessian(self.total, self.mean[columns], scatter.diagonal(), scatter)

    def __add__(self, other: Hessian) -> Self:
        """At most one of the two may have rows in the coarse form."""
        other = self.around(other, self.columns)
        total, mean, between = self.pooled(other)
        both = type(self)(
            total,
            mean,
            self.diagonal + other.diagonal + between**2,
            self.columns,
            self.border + other.border + np.outer(between, between[self.columns]),
            self.pairs + other.pairs,
            self.loose + other.loose,
        )
        return both.coarsened() if both.pairs.nnz > _MOST_PAIRS + len(mean) else both

    def scaled(self, factor: float) -> Self:
        return replace(
            self,
            total=self.total * factor,
            diagonal=self.diagonal * factor,
            border=self.border * factor,
            pairs=self.pairs * factor,
            loose=self.loose * factor**0.5,
        )


# The memory
# ----------

# Up to this many columns a stream keeps a whole Hessian, which then takes 8 MB.
GRAM_COLUMNS = 1024
FEW_ROWS = 5  # The sums of a column that fewer rows share would give those rows away.
_BIN_SHIFT = 45  # Dropping this many bits of a residual leaves 128 bins for each doubling.
_NEGLIGIBLE = 1e-30  # A weight that has faded to this share is forgotten.
# This many equally weighted quantiles of a Gaussian's absolute value stand for a fit's residuals.
_QUANTILES = 255
_GAUSSIAN = np.array(
    [NormalDist().inv_cdf(0.5 + (k + 0.5) / 2 / _QUANTILES) for k in range(_QUANTILES)]
)
_EQUAL = np.full(_QUANTILES, 1 / _QUANTILES)
# Outliers keep this share of their IRLS weight, so that no column is left with no curvature.
_LEAST_OUTLIER_CURVATURE = 1e-6


def form_for(d: int) -> type[StoredHessian]:
    """Return the kind of Hessian that a stream of `d` columns keeps."""
    return FullHessian if d <= GRAM_COLUMNS else DiagonalHessian


def stored_form(hessian: Hessian) -> StoredHessian:
    """Keep as much of a Hessian as a stream of its width does."""
    is_bordered = isinstance(hessian, BorderedHessian)
    return (
        cast(StoredHessian, hessian) if is_bordered else form_for(len(hessian.mean)).like(hessian)
    )


def _surrogate_sums(
    block: Block,
    theta: Array,
    loss: Loss,
    outlier_curvature: float,
    form: type[StoredHessian],
    centre: Array,
    bordered: Array,
    with_pairs: bool,
) -> tuple[Array, Array, Any, Any]:
    r = block.residuals(theta)
    psi, h = loss.derivative(r), loss.curvature(r)
    # Huber's curvature `h` is 1 for an inlier and 0 for an outlier. ψ(r) / r is the IRLS weight.
    h += (1 - h) * outlier_curvature * np.divide(psi, r, out=np.ones(len(r)), where=r != 0)
    gradient = block.X.rmatvec(block.weights * psi)
    weights = block.weights * np.abs(h)
    border = border_sums(block.X, centre, weights, bordered) if len(bordered) else None
    pairs = level_products(block.X, weights, bordered) if len(bordered) and with_pairs else None
    return gradient, form.sums(block.X, centre, weights), border, pairs


def surrogate_of(
    problem: Problem,
    theta: Array,
    loss: Loss,
    outlier_curvature: float = _LEAST_OUTLIER_CURVATURE,
    coarse: bool = False,
) -> Surrogate:
    """Approximate the rows' loss by a quadratic about `theta`.

    Outliers keep the share `outlier_curvature` of the curvature of a quadratic bound on their loss.
    A table of many levels gets the `coarse` form of its bordered Hessian, or else the exact one.
    """
    form, centre = form_for(problem.d), problem.centre
    columns = border_columns(problem.d, () if form.complete else problem.shape.factors)
    arguments = theta, loss, outlier_curvature, form, centre, columns, not coarse
    gradient, sums, border, pairs = problem.scan(_surrogate_sums, *arguments)
    hessian = form.of(sums, centre)
    if len(columns):
        total, shift = hessian.total, hessian.mean - centre
        border -= total * np.outer(shift, shift[columns])
        table = BorderedHessian.coarse(hessian, columns, border)
        hessian = table.coarsened() if coarse else replace(table, pairs=pairs, loose=0 * shift)
    return Surrogate(theta, gradient, hessian)


def _count_inliers(block: Block, r: Array, loss: Loss, columns: Array | None) -> Array:
    X = block.X if columns is None else block.X.columns(columns)
    return count_nonzeros(X, (loss.curvature(r) > 0) & (block.weights > 0))


def count_nonzeros(X: Design, chosen: Array) -> Array:
    """Count the `chosen` rows in which each column is not 0."""
    counts = np.zeros(X.d)
    for part in X.chunks(0):
        counts += X[part].count(lambda values: values != 0, 0, chosen[part])
    return counts


def _largest_share(block: Block) -> list[float]:
    return [float(block.weights.max())]


def _rows_of_columns(fit: Fit, hessian: Hessian) -> Array:
    """Bound from below how many inliers each column is not 0 in. Under `FEW_ROWS`, be exact.

    A few typical rows and the Hessian settle nearly all columns, so X is seldom read.
    """
    problem, rows = fit.problem, fit.problem.typical_rows
    counts = count_nonzeros(rows, np.ones(rows.n, bool))
    if counts.min() >= FEW_ROWS:
        return counts
    # By Cauchy and Schwarz, the rows where a column is not 0 hold this share of the weight.
    sums = hessian.total * hessian.mean
    squares = hessian.diagonal + sums * hessian.mean
    shares = np.divide(sums**2, squares, out=np.zeros(len(sums)), where=squares > 0)
    counts = np.maximum(counts, np.rint(shares / max(problem.sum(_largest_share))))
    for factor in problem.shape.factors:  # For a level that bound is close enough.
        squares[factor.start : factor.stop] = 0.0
    if len(unsure := np.flatnonzero((counts < FEW_ROWS) & (squares > 0))):
        counts[unsure] = fit.point.sum(_count_inliers, fit.objective.loss, unsure)
    return counts


class Tie(NamedTuple):
    """What sets the scale where most targets tie."""

    value: float
    share: float  # the share of the settled rows' weight that ties
    abs_residuals: Weighted  # the other settled rows' distances from the value

    def including(self, data: Block, weight: float) -> "Tie":
        """Add the targets of `data` to those of earlier rows, which have this total `weight`."""
        weights, is_tied = data.weights_or_ones, data.y == self.value
        total = weight + weights.sum()
        new = Weighted(np.abs(data.y - self.value), weights * ~is_tied / total)
        share = (self.share * weight + dot(weights, is_tied)) / total
        return Tie(self.value, share, binned(self.abs_residuals.scaled(weight / total), new))


@dataclass(frozen=True)
class Memory:
    """The rows so far: the settled ones as weighted means, and the reserve as it is."""

    weight: float  # the weight of the settled rows
    rows: float  # their number
    past: Surrogate  # their loss, about the current fit
    drift: float  # the curvature-weighted square of how far their residuals have since moved
    drift_gradient: Array  # half of the drift's gradient
    abs_residuals: Weighted  # their absolute residuals, rounded to bins
    seen: Array  # for each column, at least how many settled inliers it is not 0 in
    reserve: Block | None = None  # the rows that haven't settled
    lag: float = 0.0  # for wide data, the share of late chunks' ψ² that their updates removed
    discounted: bool = False  # whether a drift of the fit has ever discounted earlier rows
    tie: Tie | None = None

    @classmethod
    def empty(cls, d: int) -> "Memory":
        zeros = np.zeros(d + 1)
        nothing = np.empty(0)
        past = Surrogate(zeros, zeros, DiagonalHessian(0.0, zeros[1:], zeros[1:]))
        return cls(0.0, 0.0, past, 0.0, zeros, Weighted(nothing, nothing), np.zeros(d))

    @classmethod
    def of_fit(cls, fit: Fit, scale: float) -> "Memory":
        """Start a memory from a whole fit, whose residuals are taken to be Gaussian at `scale`."""
        problem = fit.problem
        form = form_for(problem.d)
        past = fit.model
        # Reuse the solver's quadratic, unless it has none or lacks entries that are needed.
        is_diagonal = not (form.complete or problem.shape.factors)
        if past is None or not (is_diagonal or (form.complete and past.hessian.complete)):
            past = surrogate_of(problem, fit.theta, fit.objective.loss, coarse=True)
        past = Surrogate(fit.coefficients, past.gradient, stored_form(past.hessian))
        seen = (
            np.sign(past.hessian.diagonal) if is_diagonal else _rows_of_columns(fit, past.hessian)
        )
        abs_residuals = Weighted(_GAUSSIAN * scale, _EQUAL)
        no_drift = np.zeros(problem.d + 1)
        memory = cls(problem.weight, float(problem.count), past, 0.0, no_drift, abs_residuals, seen)
        if fit.tied_scale:
            share = tied_share(problem)
            others = abs_residuals.scaled(1 - share)
            memory = replace(memory, tie=Tie(problem.median_target, share, others))
        return memory

    def faded(self, factor: float) -> "Memory":
        """Multiply the weight of the settled rows."""
        return replace(
            self, weight=self.weight * factor, rows=self.rows * factor, seen=self.seen * factor
        )

    def decayed(self, factor: float) -> "Memory":
        """Multiply the weight of all rows, those in the reserve too."""
        reserve = self.reserve if factor else None
        if reserve and factor != 1:
            weights = reserve.weights_or_ones
            reserve = reserve._replace(weights=frozen(weights * factor))
        return replace(self.faded(factor), reserve=reserve)

    def beside(self, weight: float) -> "Memory":
        """Forget the settled rows if they count for nothing beside so much new weight."""
        if self.weight > _NEGLIGIBLE * weight:
            return self
        return replace(
            Memory.empty(len(self.seen)),
            reserve=self.reserve,
            discounted=self.discounted,
            tie=self.tie,
        )

    def to_state(self) -> dict[str, Any]:
        """Return the memory as built-in and NumPy values, which are part of the pickle format."""
        theta, gradient, hessian = self.past
        assert isinstance(hessian, StoredHessian)
        past = {"theta": theta, "gradient": gradient, "total": hessian.total, "mean": hessian.mean}
        border = None
        if isinstance(hessian, BorderedHessian):
            pairs = hessian.pairs.data, hessian.pairs.indices, hessian.pairs.indptr
            border = hessian.columns, hessian.border, pairs, hessian.loose
        reserve = self.reserve and _reserve_state(self.reserve)
        return {
            "weight": self.weight,
            "rows": self.rows,
            "past": {**past, "scatter": hessian.entries, "border": border},
            "drift": self.drift,
            "drift_gradient": self.drift_gradient,
            "sizes": tuple(self.abs_residuals),
            "seen": self.seen,
            "reserve": reserve,
            "lag": self.lag,
            "discounted": self.discounted,
            "tie": self.tie and (self.tie.value, self.tie.share, tuple(self.tie.abs_residuals)),
        }

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> "Memory":
        past, reserve = state["past"], state["reserve"]
        total, mean, scatter = past["total"], past["mean"], past["scatter"]
        hessian: StoredHessian = DiagonalHessian(total, mean, scatter)
        if scatter.ndim == 2:
            hessian = FullHessian(total, mean, scatter.diagonal(), scatter)
        elif past["border"]:
            columns, border, arrays, loose = past["border"]
            pairs = sp.csr_array(arrays, (len(mean), len(mean)))
            hessian = BorderedHessian(total, mean, scatter, columns, border, pairs, loose)
        past = Surrogate(past["theta"], past["gradient"], hessian)
        reserve = reserve and _reserve_of(reserve, len(mean))
        tie = None
        if state["tie"]:
            value, share, others = state["tie"]
            tie = Tie(value, share, Weighted(*others))
        plain = ("weight", "rows", "drift", "drift_gradient", "seen", "lag", "discounted")
        return cls(
            past=past,
            abs_residuals=Weighted(*state["sizes"]),
            reserve=reserve,
            tie=tie,
            **{name: state[name] for name in plain},
        )


def _reserve_state(reserve: Block) -> dict[str, Any]:
    X = reserve.X.array()
    arrays = (X.data, X.indices, X.indptr) if sp.issparse(X) else (X,)
    weights = None if reserve.weights is None else np.array(reserve.weights)
    return {"X": tuple(map(np.array, arrays)), "y": np.array(reserve.y), "weights": weights}


def _reserve_of(state: dict[str, Any], d: int) -> Block:
    arrays, y, weights = state["X"], state["y"], state["weights"]
    X = (
        dense_design(*arrays)
        if len(arrays) == 1
        else trusted_csr(sp.csr_array(arrays, (len(y), d)))
    )
    return Block(X, frozen(y), None if weights is None else frozen(weights))


def binned(*parts: Weighted) -> Weighted:
    """Merge absolute residuals into bins, and return each bin's middle and weight.

    The bits of floats that aren't negative sort as their values do, so the leading bits name a bin.
    """
    values, weights = map(np.concatenate, zip(*parts, strict=True))
    keep = weights > _NEGLIGIBLE
    bins, places = np.unique(values[keep].view(np.int64) >> _BIN_SHIFT, return_inverse=True)
    # The lowest bin is represented by 0 and not by its middle, so that exact fits stay exact.
    middles = (bins << _BIN_SHIFT) + (bins > 0) * (1 << _BIN_SHIFT - 1)
    return Weighted(middles.view(np.float64), np.bincount(places, weights[keep]).astype(np.float64))


# New levels and columns
# ----------------------


def with_columns(
    memory: Memory, old: Array, new: Array, d: int, factors: tuple[range, ...]
) -> Memory:
    """Move the memory's columns `old` to the places `new`, among `d` columns.

    The other old columns must be empty, and so are the other new ones.
    """
    if len(memory.seen) == d == len(old) and np.array_equal(old, new):
        return memory

    def moved(values: Array) -> Array:
        """Move rows to their new places. One beyond the columns' is the intercept's."""
        out = np.zeros((d + len(values) - len(memory.seen), *values.shape[1:]))
        out[new], out[d:] = values[old], values[len(memory.seen) :]
        return out

    theta, gradient, before = memory.past
    fields = before.total, moved(before.mean), moved(before.diagonal)
    hessian: StoredHessian = DiagonalHessian(*fields)
    if form_for(d).complete:
        hessian = FullHessian(*fields, moved(moved(FullHessian.like(before).scatter).T))
    elif len(columns := border_columns(d, factors)):
        table = BorderedHessian.around(before, old[np.isin(new, columns)])
        move = sp.csr_array((np.ones(len(old)), (new, old)), (d, len(memory.seen)))
        pairs = sp.csr_array(move @ table.pairs @ move.T)
        hessian = BorderedHessian(*fields, columns, moved(table.border), pairs, moved(table.loose))
    reserve = memory.reserve
    if reserve:
        X = sp.csr_array(reserve.X.array())[:, old]
        X = sp.csr_array((X.data, new[X.indices], X.indptr), (X.shape[0], d))
        reserve = reserve._replace(X=trusted_csr(X))
    return replace(
        memory,
        past=Surrogate(moved(theta), moved(gradient), hessian),
        drift_gradient=moved(memory.drift_gradient),
        seen=moved(memory.seen),
        reserve=reserve,
    )


def _with_lone_levels(memory: Memory, factors: tuple[range, ...], weights: Array) -> Memory:
    """Restore the levels that have `weights`, but of which the memory has no trace.

    `fit` sets aside the rows that are alone in a level, and stores no rows. So each such level gets
    a stand-in: a row of means that lies on the fit, or in a wide stream that row's curvature.
    """
    theta, _, hessian = memory.past
    reserve = memory.reserve

    # A level is lost if neither the Hessian nor the rows kept in reserve have seen it.
    is_lost = (weights > 0) & (hessian.diagonal == 0) & (hessian.mean == 0)
    if reserve:
        is_lost &= reserve.X.count(lambda values: values != 0, 0) == 0
    lost = [
        (j, factor)
        for factor in factors
        for j in factor.start + np.flatnonzero(is_lost[factor.start : factor.stop])
    ]
    if not (lost and memory.weight):
        return memory
    levels = np.array([j for j, _ in lost])

    # A wide stream stores only the Hessian's diagonal.
    if not form_for(len(weights)).complete:
        curvatures = np.bincount(levels, weights[levels] / memory.weight, len(weights))
        return replace(
            memory,
            past=memory.past._replace(
                hessian=hessian + DiagonalHessian(0.0, hessian.mean, curvatures)
            ),
        )

    # A stand-in has the mean of every column, except that within its factor it has the lost level.
    rows = np.tile(hessian.mean, (len(lost), 1))
    for row, (j, factor) in zip(rows, lost, strict=True):
        row[factor.start : factor.stop] = 0.0
        row[j] = 1.0
    stand_ins = Block(
        dense_design(rows), frozen(rows @ theta[:-1] + theta[-1]), frozen(weights[levels])
    )
    return replace(memory, reserve=join([reserve, stand_ins]) if reserve else stand_ins)


def carried_over(
    memory: Memory, weights: Array, old: Encoding, new: Encoding, is_penalised: bool
) -> tuple[Memory, Array]:
    """Make room for the levels, or the sparse columns, that a chunk is the first to use.

    Return the memory and the levels' `weights` in the `new` encoding.
    """
    if not new.levels:
        if old.used is not None:
            places = old.used if new.used is None else new.used.searchsorted(old.used)
            memory = with_columns(memory, np.arange(old.d), places, new.d, ())
        return memory, np.zeros(new.d)
    if not is_penalised:
        memory = _with_lone_levels(memory, old.factors, weights)
    places = np.arange(new.d) if new.levels == old.levels else new.places_of_coefficients(old)
    memory = with_columns(memory, np.arange(old.d), places, new.d, new.factors)
    return memory, np.bincount(places, weights, new.d)
