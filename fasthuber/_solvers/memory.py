"""What a stream keeps of its rows."""

from dataclasses import dataclass, replace
from statistics import NormalDist
from typing import Any

import numpy as np

from .._kernels.jit import Array
from .curvature import Curvature, Past, diagonal_of
from .problem import Problem

GRAM_COLUMNS = 1024
_BIN_SHIFT = 45  # bits of a residual to drop: 128 bins for each doubling
_PRIOR = np.array([NormalDist().inv_cdf(0.5 + (k + 0.5) / 510) for k in range(255)])


@dataclass(frozen=True)
class Memory:
    """What is left of the rows so far. The loss and `sizes` are weighted means over them."""

    weight: float
    rows: float
    past: Past
    drift: float  # the curvature-weighted square of how far their residuals have since moved
    drift_gradient: Array  # half of its gradient
    sizes: tuple[Array, Array]  # absolute residuals, rounded to bins, and their weights
    seen: Array  # for wide data, how many rows have stored each column
    latest: Array  # up to 15 targets, only while the stream is young

    @classmethod
    def of_fit(cls, problem: Problem, past: Past, scale: float) -> "Memory":
        """The fit's residuals are taken to be Gaussian, at its scale."""
        total, mean, scatter = past.curvature.total, past.curvature.mean, past.curvature.scatter
        if problem.d > GRAM_COLUMNS:
            past = past._replace(curvature=Curvature(total, mean, diagonal_of(scatter).copy()))
        seen = (
            np.where(past.curvature.scatter > 0, 1.0, 0.0)
            if problem.d > GRAM_COLUMNS
            else np.empty(0)
        )
        sizes, still = (_PRIOR * scale, np.full(len(_PRIOR), 1 / len(_PRIOR))), 0 * past.theta
        return cls(
            problem.weight, float(problem.blocks.n), past, 0.0, still, sizes, seen, np.empty(0)
        )

    def faded(self, factor: float) -> "Memory":
        return replace(self, weight=self.weight * factor, rows=self.rows * factor)

    def to_state(self) -> dict[str, Any]:
        """Built-in and NumPy values: part of the pickle format."""
        theta, gradient, curvature = self.past
        return {**vars(self), "past": {"theta": theta, "gradient": gradient, **vars(curvature)}}

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> "Memory":
        past = state["past"]
        curvature = Curvature(past["total"], past["mean"], past["scatter"])
        return cls(**{**state, "past": Past(past["theta"], past["gradient"], curvature)})


def binned(sizes: Array, weights: Array) -> tuple[Array, Array]:
    keep = weights > 1e-30
    bins, places = np.unique(sizes[keep].view(np.int64) >> _BIN_SHIFT, return_inverse=True)
    middles = (bins << _BIN_SHIFT) + (bins > 0) * (1 << _BIN_SHIFT - 1)
    return middles.view(np.float64), np.bincount(places, weights[keep]).astype(np.float64)
