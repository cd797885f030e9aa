"""Compute the squared length of each row of `A @ thetas`, where `A` is X and a column of ones.

With a basis that whitens the Hessian as `thetas`, these are the rows' leverages.
"""

import numpy as np

from .. import reference
from ..arrays import Array
from ..layouts import Matrix, Rows
from .jit import at, signed, summing_kernel
from .rows import entry, span
from .scratch import aligned_zeros
from .vectors import LANES, lane_dot, short_axpy

# Products are formed for this many rows at a time, so that each has been stored before it is read.
_BATCH_ROWS = 32
# Where a row takes more multiplications than this, BLAS and SciPy are as quick.
_MOST_TERMS = 1500
_axpy = short_axpy(LANES)


@summing_kernel
def _projected_norms(X: Rows, thetas: Array, products: Array, out: Array) -> None:
    """`thetas` is lower triangular, with whole vectors in each row. `products` is scratch."""
    width = thetas.shape[1]
    intercepts = (len(thetas) - 1) * width
    for first in range(0, len(out), _BATCH_ROWS):
        rows = _BATCH_ROWS if first + _BATCH_ROWS < len(out) else len(out) - first
        for q in range(len(products)):
            products[at(q)] = 0.0
        # Multiply each row by `thetas`, `LANES` outputs at a time. Column `j` has only zeros for
        # the outputs past `j`, so those are skipped.
        for p in range(rows):
            start, count = span(X, first + p)
            for q in range(0, width, LANES):
                _axpy(thetas, intercepts + q, 1.0, products, p * width + q)
                for k in range(count):
                    j, x = entry(X, start, k)
                    if signed(j) >= q:
                        _axpy(thetas, signed(j) * width + q, x, products, p * width + q)
        # Then sum the squares of each row's products.
        for p in range(rows):
            product = products[p * width :]
            out[at(first + p)] = lane_dot(product, 0, width // LANES, product, None, 0)


def projected_norms(X: Matrix, thetas: Array) -> Array:
    if X.stored * thetas.shape[1] > _MOST_TERMS * X.n:
        return reference.projected_norms(X, thetas)
    # A rotation keeps the lengths, and this one leaves only zeros above the diagonal.
    thetas = np.transpose(np.linalg.qr(thetas.T, mode="r"))
    width = -(-thetas.shape[1] // LANES) * LANES
    padded, out = aligned_zeros(len(thetas), width), np.empty(X.n)
    padded[:, : thetas.shape[1]] = thetas
    _projected_norms(X.rows, padded, aligned_zeros(1, _BATCH_ROWS * width)[0], out)
    return out
