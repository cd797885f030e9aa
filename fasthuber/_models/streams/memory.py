"""Hold what a stream keeps of its rows, and convert that for pickling.

Most rows are settled: they survive only in the surrogate, a quadratic approximation of their loss,
and in a histogram of their absolute residuals. The others are kept whole in the reserve. ψ is the
derivative of the loss.
"""

from dataclasses import dataclass, replace
from statistics import NormalDist
from typing import Any

import numpy as np
import scipy.sparse as sp

from ..._data.blocks import Block
from ..._data.inputs import Data
from ..._data.layouts.csr import trusted_csr
from ..._data.layouts.dense import dense_design
from ..._kernels.arrays import Array, frozen
from ..._kernels.loss import Loss
from ..._linalg.hessian import DiagonalHessian, FullHessian, StoredHessian
from ..._solvers.objective import Surrogate
from ..._solvers.point import Sizes
from ..._solvers.problem import Problem
from ..fit import Fit

# Up to this many columns a stream keeps a whole Hessian, which then takes 8 MB.
GRAM_COLUMNS = 1024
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


def _summarise(
    block: Block,
    _state: Any,
    theta: Array,
    loss: Loss,
    outlier_curvature: float,
    form: type[StoredHessian],
    centre: Array,
) -> Any:
    r = block.residuals(theta)
    psi, h = loss.derivative(r), loss.curvature(r)
    # Huber's curvature `h` is 1 for an inlier and 0 for an outlier. ψ(r) / r is the IRLS weight.
    h += (1 - h) * outlier_curvature * np.divide(psi, r, out=np.ones(len(r)), where=r != 0)
    gradient = block.X.rmatvec(block.weights * psi)
    return gradient, form.sums(block.X, centre, block.weights * np.abs(h))


def summarise(
    problem: Problem, theta: Array, loss: Loss, outlier_curvature: float = _LEAST_OUTLIER_CURVATURE
) -> Surrogate:
    """Approximate the rows' loss by a quadratic about `theta`.

    Outliers keep the share `outlier_curvature` of the curvature of a quadratic bound on their loss.
    """
    form = form_for(problem.d)
    gradient, sums = problem.scan(_summarise, theta, loss, outlier_curvature, form, problem.centre)
    return Surrogate(theta, gradient, form.of(sums, problem.centre))


@dataclass(frozen=True)
class Memory:
    """Holds the rows so far: the settled ones as weighted means, and the reserve as it is."""

    weight: float  # the weight of the settled rows
    rows: float  # their number
    past: Surrogate  # their loss, about the current fit
    drift: float  # the curvature-weighted square of how far their residuals have since moved
    drift_gradient: Array  # half of the drift's gradient
    sizes: Sizes  # their absolute residuals, rounded to bins
    seen: Array  # for wide data, how many rows have stored each column
    reserve: Data | None = None  # the rows that haven't settled
    lag: float = 0.0  # for wide data, the share of late chunks' ψ² that their updates removed

    @classmethod
    def empty(cls, d: int) -> "Memory":
        zeros = np.zeros(d + 1)
        nothing = np.empty(0)
        past = Surrogate(zeros, zeros, DiagonalHessian(0.0, zeros[1:], zeros[1:]))
        return cls(
            0.0, 0.0, past, 0.0, zeros, (nothing, nothing), np.zeros(d if d > GRAM_COLUMNS else 0)
        )

    @classmethod
    def of_fit(cls, fit: Fit, scale: float) -> "Memory":
        """Start a memory from a whole fit, whose residuals are taken to be Gaussian at `scale`."""
        problem, state = fit.task.problem, fit.state
        form = form_for(problem.d)
        past = state.model
        # Reuse the solver's quadratic, unless it has none or lacks the whole Hessian that is
        # needed.
        if past is None or form.complete > past.hessian.complete:
            past = summarise(problem, state.point.theta, state.objective.loss)
        past = Surrogate(fit.theta, past.gradient, form.like(past.hessian))
        seen = np.empty(0) if form.complete else np.sign(past.hessian.diagonal)
        sizes = (_GAUSSIAN * scale, _EQUAL)
        no_drift = np.zeros(problem.d + 1)
        return cls(problem.weight, float(problem.count), past, 0.0, no_drift, sizes, seen)

    def faded(self, factor: float) -> "Memory":
        """Multiply the weight of the settled rows."""
        return replace(self, weight=self.weight * factor, rows=self.rows * factor)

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
        return replace(Memory.empty(len(self.past.theta) - 1), seen=self.seen, reserve=self.reserve)

    def to_state(self) -> dict[str, Any]:
        """Return the memory as built-in and NumPy values, which are part of the pickle format."""
        theta, gradient, hessian = self.past
        assert isinstance(hessian, StoredHessian)
        past = {"theta": theta, "gradient": gradient, "total": hessian.total, "mean": hessian.mean}
        reserve = self.reserve and _reserve_state(self.reserve)
        return {
            "weight": self.weight,
            "rows": self.rows,
            "past": {**past, "scatter": hessian.entries},
            "drift": self.drift,
            "drift_gradient": self.drift_gradient,
            "sizes": self.sizes,
            "seen": self.seen,
            "reserve": reserve,
            "lag": self.lag,
        }

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> "Memory":
        past, reserve = state["past"], state["reserve"]
        total, mean, scatter = past["total"], past["mean"], past["scatter"]
        hessian: StoredHessian = DiagonalHessian(total, mean, scatter)
        if scatter.ndim == 2:
            hessian = FullHessian(total, mean, scatter.diagonal(), scatter)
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
