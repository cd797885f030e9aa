"""What all solvers assume of floating point."""

import numpy as np

from .._kernels.jit import Array

ROUNDING = 4 * float(np.finfo(np.float64).eps)  # of a sum of a few terms, relative to their size
_BLAS_WAKES = 1000  # a length well below that at which BLAS starts threads


def dot(a: Array, b: Array) -> float:
    """An inner product that wakes no BLAS threads, which would compete with the pool's."""
    return float(a @ b if len(a) < _BLAS_WAKES else np.einsum("i,i", a, b))
