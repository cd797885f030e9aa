"""Take mini-batch SGD steps on any finite sum, given a function for the gradient of a term.

A step moves `w` against the mean of its batch's gradients, each times its sampling factor.
The loop is compiled for the caller's function, so it is never cached on disk.
"""

from collections.abc import Callable

import numba
import numpy as np
from numba.extending import is_jitted

from ..arrays import Array

Gradient = Callable[[Array, int], Array]


def _steps(
    gradient: Gradient, factors: Array, rows: Array, steps: Array, batch: int, w: Array
) -> int:
    """Update `w` once for each batch of `rows`, weighting term `i`'s gradient by `factors[i]`.

    Return the first term whose gradient has a wrong length, or -1 if there is none.
    """
    total = np.empty_like(w)
    for m in range(len(steps)):
        chosen = rows[m * batch : (m + 1) * batch]
        total[:] = 0.0
        for i in chosen:
            part = gradient(w, i)
            if len(part) != len(w):
                return i
            for j in range(len(w)):
                total[j] += factors[i] * part[j]
        for j in range(len(w)):
            w[j] -= steps[m] / len(chosen) * total[j]
    return -1


_compiled_steps = numba.njit(nogil=True)(_steps)


def loop_for(gradient: Gradient) -> Callable[..., int]:
    """Return the compiled `_steps` if `gradient` is compiled by Numba, or else the plain one."""
    return _compiled_steps if is_jitted(gradient) else _steps
