"""SGD on any finite sum. It takes the caller's function, so it is never cached on disk."""

from collections.abc import Callable

import numba
import numpy as np
from numba.extending import is_jitted

from ..arrays import Array

Gradient = Callable[[Array, int], Array]


def _steps(
    gradient: Gradient, factors: Array, rows: Array, steps: Array, batch: int, w: Array
) -> int:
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
    """The loop that suits `gradient`. It returns the first term of a wrong length, or -1."""
    return _compiled_steps if is_jitted(gradient) else _steps
