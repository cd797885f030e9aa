"""Hold what a stream keeps of its rows, and convert that for pickling.

Most rows are settled: they survive only in the surrogate, a quadratic approximation of their loss,
and in a histogram of their absolute residuals. The others are kept whole in the reserve. ψ is the
derivative of the loss.
"""

from dataclasses import dataclass, replace
from statistics import NormalDist
from typing import Any, NamedTuple, cast

import numpy as np
import scipy.sparse as sp

from ..._data.blocks import Block
from ..._data.design import Design
from ..._data.inputs import Data
from ..._data.layouts.csr import trusted_csr
from ..._data.layouts.dense import dense_design
from ..._kernels.arrays import Array, frozen
from ..._kernels.loss import Loss
from ..._linalg.hessian import DiagonalHessian, FullHessian, Hessian, StoredHessian
from ..._solvers.objective import Surrogate
from ..._solvers.point import Sizes
from ..._solvers.problem import Problem
from ..fit import Fit
from ..ties import tied_share
from .bordered import BorderedHessian, border_columns, border_sums, level_products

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


def _summarise(
    block: Block,
    _state: Any,
    theta: Array,
    loss: Loss,
    outlier_curvature: float,
    form: type[StoredHessian],
    centre: Array,
    bordered: Array,
    with_pairs: bool,
) -> Any:
    r = block.residuals(theta)
    psi, h = loss.derivative(r), loss.curvature(r)
    # Huber's curvature `h` is 1 for an inlier and 0 for an outlier. ψ(r) / r is the IRLS weight.
    h += (1 - h) * outlier_curvature * np.divide(psi, r, out=np.ones(len(r)), where=r != 0)
    gradient = block.X.rmatvec(block.weights * psi)
    weights = block.weights * np.abs(h)
    border = border_sums(block.X, centre, weights, bordered) if len(bordered) else None
    pairs = level_products(block.X, weights, bordered) if len(bordered) and with_pairs else None
    return gradient, form.sums(block.X, centre, weights), border, pairs


def summarise(
    problem: Problem,
    theta: Array,
    loss: Loss,
    outlier_curvature: float = _LEAST_OUTLIER_CURVATURE,
    coarse: bool = False,
) -> Surrogate:
    """Approximate the rows' loss by a quadratic about `theta`.

    Outliers keep the share `outlier_curvature` of the curvature of a quadratic bound on their loss.
    A table of many levels gets the `coarse` form of `bordered.py`, or else the exact one.
    """
    form, centre = form_for(problem.d), problem.centre
    columns = border_columns(problem.d, () if form.complete else problem.shape.factors)
    arguments = theta, loss, outlier_curvature, form, centre, columns, not coarse
    gradient, sums, border, pairs = problem.scan(_summarise, *arguments)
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


def _largest_share(block: Block, _state: Any) -> list[float]:
    return [float(block.weights.max())]


def _rows_of_columns(fit: Fit, hessian: Hessian) -> Array:
    """Bound from below how many inliers each column is not 0 in. Under `FEW_ROWS`, be exact.

    A few typical rows and the Hessian settle nearly all columns, so X is seldom read.
    """
    problem, rows = fit.task.problem, fit.task.problem.typical_rows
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
        counts[unsure] = fit.state.point.sum(_count_inliers, fit.state.objective.loss, unsure)
    return counts


class Tie(NamedTuple):
    """Where most targets tie, this is what sets the scale."""

    value: float
    share: float  # the share of the settled rows' weight that ties
    sizes: Sizes  # the other settled rows' distances from the value


@dataclass(frozen=True)
class Memory:
    """Holds the rows so far: the settled ones as weighted means, and the reserve as it is."""

    weight: float  # the weight of the settled rows
    rows: float  # their number
    past: Surrogate  # their loss, about the current fit
    drift: float  # the curvature-weighted square of how far their residuals have since moved
    drift_gradient: Array  # half of the drift's gradient
    sizes: Sizes  # their absolute residuals, rounded to bins
    seen: Array  # for each column, at least how many settled inliers it is not 0 in
    reserve: Data | None = None  # the rows that haven't settled
    lag: float = 0.0  # for wide data, the share of late chunks' ψ² that their updates removed
    discounted: bool = False  # whether a drift of the fit has ever discounted earlier rows
    tie: Tie | None = None

    @classmethod
    def empty(cls, d: int) -> "Memory":
        zeros = np.zeros(d + 1)
        nothing = np.empty(0)
        past = Surrogate(zeros, zeros, DiagonalHessian(0.0, zeros[1:], zeros[1:]))
        return cls(0.0, 0.0, past, 0.0, zeros, (nothing, nothing), np.zeros(d))

    @classmethod
    def of_fit(cls, fit: Fit, scale: float) -> "Memory":
        """Start a memory from a whole fit, whose residuals are taken to be Gaussian at `scale`."""
        problem, state = fit.task.problem, fit.state
        form = form_for(problem.d)
        past = state.model
        # Reuse the solver's quadratic, unless it has none or lacks entries that are needed.
        is_diagonal = not (form.complete or problem.shape.factors)
        if past is None or not (is_diagonal or (form.complete and past.hessian.complete)):
            past = summarise(problem, state.point.theta, state.objective.loss, coarse=True)
        past = Surrogate(fit.theta, past.gradient, stored_form(past.hessian))
        seen = (
            np.sign(past.hessian.diagonal) if is_diagonal else _rows_of_columns(fit, past.hessian)
        )
        sizes = (_GAUSSIAN * scale, _EQUAL)
        no_drift = np.zeros(problem.d + 1)
        memory = cls(problem.weight, float(problem.count), past, 0.0, no_drift, sizes, seen)
        if state.tied_scale:
            share = tied_share(problem)
            others = _GAUSSIAN * scale, _EQUAL * (1 - share)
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
            weights = np.ones(len(reserve.y)) if reserve.weights is None else reserve.weights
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
            "sizes": self.sizes,
            "seen": self.seen,
            "reserve": reserve,
            "lag": self.lag,
            "discounted": self.discounted,
            "tie": self.tie and tuple(self.tie),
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
        drift = state["drift"], state["drift_gradient"]
        return cls(
            state["weight"],
            state["rows"],
            past,
            *drift,
            state["sizes"],
            state["seen"],
            reserve,
            state["lag"],
            state["discounted"],
            state["tie"] and Tie(*state["tie"]),
        )


def _reserve_state(reserve: Data) -> dict[str, Any]:
    X = reserve.X.array()
    arrays = (X.data, X.indices, X.indptr) if sp.issparse(X) else (X,)
    weights = None if reserve.weights is None else np.array(reserve.weights)
    return {"X": tuple(map(np.array, arrays)), "y": np.array(reserve.y), "weights": weights}


def _reserve_of(state: dict[str, Any], d: int) -> Data:
    arrays, y, weights = state["X"], state["y"], state["weights"]
    X = (
        dense_design(*arrays)
        if len(arrays) == 1
        else trusted_csr(sp.csr_array(arrays, (len(y), d)))
    )
    return Data(X, frozen(y), None if weights is None else frozen(weights))


def binned(sizes: Array, weights: Array) -> Sizes:
    """Merge absolute residuals into bins, and return each bin's middle and weight.

    The bits of floats that aren't negative sort as their values do, so the leading bits name a bin.
    """
    keep = weights > _NEGLIGIBLE
    bins, places = np.unique(sizes[keep].view(np.int64) >> _BIN_SHIFT, return_inverse=True)
    # The lowest bin is represented by 0 and not by its middle, so that exact fits stay exact.
    middles = (bins << _BIN_SHIFT) + (bins > 0) * (1 << _BIN_SHIFT - 1)
    return middles.view(np.float64), np.bincount(places, weights[keep]).astype(np.float64)
