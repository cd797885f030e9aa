"""Find an exact weighted median over blocks of rows, by keeping all their values."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from ..arrays import Array, weighted_median
from ..operands import Distribution


@dataclass(frozen=True, eq=False)
class _Values:
    """This `Distribution` keeps every value, so it never needs a second, narrower pass."""

    values: Array
    weights: Array

    def __add__(self, other: Any) -> Any:
        return _Values(np.append(self.values, other.values), np.append(self.weights, other.weights))

    @property
    def window(self) -> tuple[float, float]:
        return -np.inf, np.inf

    def median(self, zoom: Callable[[float, float], Any], rtol: float) -> float:
        return self._exact_median

    @cached_property
    def _exact_median(self) -> float:
        return weighted_median(self.values, self.weights)


def distribution(values: Array, weights: Array, low: float, high: float) -> Distribution:
    """Return the values' distribution.

    `low` and `high` say where the median is expected. Only the compiled back end needs that.
    """
    return _Values(values, weights)
