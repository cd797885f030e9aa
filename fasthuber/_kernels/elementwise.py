"""Define functions that work on arrays in NumPy, and on single numbers in a compiled kernel.

A formula that uses only these and arithmetic is written once and serves both back ends.
`compiled/loss.py` gives Numba their scalar forms.
"""

from typing import Any

import numpy as np


def minimum(a: Any, b: Any) -> Any:
    return np.minimum(a, b)


def maximum(a: Any, b: Any) -> Any:
    return np.maximum(a, b)


def clip(value: Any, low: Any, high: Any) -> Any:
    return np.minimum(np.maximum(value, low), high)


def square(value: Any) -> Any:
    """Use this for `value ** 2`, which Numba compiles to a loop that prevents vectorising."""
    return value * value


def where(condition: Any, if_true: Any, if_false: Any) -> Any:
    return np.where(condition, if_true, if_false)
