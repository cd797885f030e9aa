"""The distribution of some values, for their exact weighted median."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ..arrays import Array, weighted_median
from ..operands import Distribution


class _Values(NamedTuple):
    """A `Distribution` that keeps the values themselves, and so never needs to zoom."""

    values: Array
    weights: Array

    def __add__(self, other: Any) -> Any:
        return _Values(*map(np.append, self, other))

    @property
    def window(self) -> tuple[float, float]:
        return -np.inf, np.inf

    def median(self, zoom: Callable[[float, float], Any], rtol: float) -> float:
        return weighted_median(self.values, self.weights)


def distribution(values: Array, weights: Array, low: float, high: float) -> Distribution:
    """The median is expected between `low` and `high`."""
    return _Values(values, weights)
