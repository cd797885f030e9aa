"""Sequential passes over a block of rows. Sums are float64 whatever X holds."""

from .jit import Array, kernel
from .rows import Rows, row_axpy, row_dot, row_square


@kernel
def multiply(X: Rows, w: Array, b: float, out: Array) -> None:
    """`out = X @ w + b`."""
    for i in range(len(out)):
        out[i] = row_dot(X, i, w) + b


@kernel
def pull_back(X: Rows, forces: Array, out: Array) -> None:
    """`out += X.T @ forces`."""
    for i in range(len(forces)):
        if forces[i] != 0.0:
            row_axpy(X, i, forces[i], out)


@kernel
def squared_norms(X: Rows, out: Array) -> None:
    for i in range(len(out)):
        out[i] = row_square(X, i)
