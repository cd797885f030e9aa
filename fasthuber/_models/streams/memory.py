"""What a stream keeps of its rows, and how that is pickled."""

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
_QUANTILES = 255  # This many quantiles of a Gaussian's sizes stand for a fit's residuals.
_GAUSSIAN = np.array(
    [NormalDist().inv_cdf(0.5 + (k + 0.5) / 2 / _QUANTILES) for k in range(_QUANTILES)]
)
_EQUAL = np.full(_QUANTILES, 1 / _QUANTILES)
# Outliers keep this share of their IRLS weight, so that no column is left with no curvature.
_LEAST_OUTLIER_CURVATURE = 1e-6


def form_for(d: int) -> type[StoredHessian]:
    return FullHessian if d <= GRAM_COLUMNS else DiagonalHessian


def _summarise(
    block: Block,
    _: Any,
    theta: Array,
    loss: Loss,
    outlier_curvature: float,
    form: type[StoredHessian],
    centre: Array,
) -> Any:
    r = block.residuals(theta)
    psi, h = loss.derivative(r), loss.curvature(r)
    h += (1 - h) * outlier_curvature * np.divide(psi, r, out=np.ones(len(r)), where=r != 0)
    return block.X.rmatvec(block.weights * psi), form.sums(
        block.X, centre, block.weights * np.abs(h)
    )


def summarise(
    problem: Problem, theta: Array, loss: Loss, outlier_curvature: float = _LEAST_OUTLIER_CURVATURE
) -> Surrogate:
    """The rows' loss about `theta`. Outliers keep the share `outlier_curvature` of the curvature of
    a quadratic bound on their loss.
    """
    form = form_for(problem.d)
    gradient, sums = problem.scan(_summarise, theta, loss, outlier_curvature, form, problem.centre)
    return Surrogate(theta, gradient, form.of(sums, problem.centre))


@dataclass(frozen=True)
class Memory:
    """The rows so far: settled ones as weighted means, and the others as they are."""

    weight: float  # the weight of the settled rows
    rows: float  # their number
    past: Surrogate  # their loss, about the current fit
    drift: float  # the curvature-weighted square of how far their residuals have since moved
    drift_gradient: Array  # half of its gradient
    sizes: Sizes  # their absolute residuals, rounded to bins
    seen: Array  # for wide data, how many rows have stored each column
    reserve: Data | None = None
    lag: float = 0.0  # for wide data, the share of late chunks' ψ² that their updates removed

    @classmethod
    def empty(cls, d: int) -> "Memory":
        zeros, nothing = np.zeros(d + 1), np.empty(0)
        past = Surrogate(zeros, zeros, DiagonalHessian(0.0, zeros[1:], zeros[1:]))
        return cls(
            0.0, 0.0, past, 0.0, zeros, (nothing, nothing), np.zeros(d if d > GRAM_COLUMNS else 0)
        )

    @classmethod
    def of_fit(cls, fit: Fit, scale: float) -> "Memory":
        """The fit's residuals are taken to be Gaussian, at its scale."""
        problem, step = fit.task.problem, fit.state
        form, past = form_for(problem.d), step.model
        if past is None or form.complete > past.hessian.complete:
            past = summarise(problem, step.point.theta, step.objective.loss)
        past = Surrogate(fit.theta, past.gradient, form.like(past.hessian))
        seen = np.empty(0) if form.complete else np.sign(past.hessian.diagonal)
        sizes, still = (_GAUSSIAN * scale, _EQUAL), np.zeros(problem.d + 1)
        return cls(problem.weight, float(problem.count), past, 0.0, still, sizes, seen)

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
        """Built-in and NumPy values: part of the pickle format."""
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
    keep = weights > _NEGLIGIBLE
    bins, places = np.unique(sizes[keep].view(np.int64) >> _BIN_SHIFT, return_inverse=True)
    middles = (bins << _BIN_SHIFT) + (bins > 0) * (1 << _BIN_SHIFT - 1)
    return middles.view(np.float64), np.bincount(places, weights[keep]).astype(np.float64)
