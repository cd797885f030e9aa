"""Compute products and sums in one sequential pass over a block of rows.

Sums are float64 whatever X holds. `A` is X with a last column of ones, and `theta` holds the
coefficients and then the intercept. `s` holds the rows' weights, and ψ is the loss's derivative.
"""

import numpy as np

from ..arrays import Array, frozen
from ..layouts import Columns, Dense, Matrix, Rows
from ..loss import Loss
from .jit import kernel
from .loss import derivative
from .rows import about, add_in_fours, rank, row_axpy, row_dot, row_square, span, streamed


@kernel
def multiply(X: Rows, w: Array, b: float, out: Array) -> None:
    """`out = X @ w + b`."""
    for i in range(len(out)):
        out[i] = row_dot(X, i, w) + b


@kernel
def add_rows(X: Rows, factors: Array, out: Array) -> None:
    """`out += X.T @ factors`."""
    done = add_in_fours(X, factors, out)
    for i in range(done, len(factors)):
        if factors[i] != 0.0:
            start, count = span(X, i)
            factor = factors[i]
            for k in range(count):
                j, x = streamed(X, start, k)
                out[j] += factor * x


@kernel
def add_gradient(
    X: Rows, y: Array, s: Array, theta: Array, loss: Loss, r: Array, out: Array
) -> float:
    """Write the residuals to `r`, and add `X.T @ (s * ψ(r))` to `out`. Return `Σ s * ψ(r)`."""
    total, b = 0.0, theta[-1]
    for i in range(len(y)):
        r[i] = residual = row_dot(X, i, theta) + b - y[i]
        slope = s[i] * derivative(loss, residual)
        row_axpy(X, i, slope, out)
        total += slope
    return total


@kernel
def plain_norms(X: Rows, out: Array) -> None:
    """`out[i] = ‖X[i]‖²`."""
    for i in range(len(out)):
        out[i] = row_square(X, i)


@kernel
def normal_multiply(X: Rows, weights: Array, w: Array, b: float, out: Array) -> float:
    """With `z = weights * (X @ w + b)`: `out += X.T @ z`. Returns the sum of `z`."""
    total = 0.0
    for i in range(len(weights)):
        if weights[i] != 0.0:
            z = weights[i] * (row_dot(X, i, w) + b)
            row_axpy(X, i, z, out)
            total += z
    return total


@kernel
def scaled_norms(X: Rows, centre: Array | None, scales: Array, out: Array) -> None:
    """`out[i] = Σ scales[j] * (X[i, j] - centre[j])²` over stored values."""
    for i in range(len(out)):
        start, count = span(X, i)
        total = 0.0
        for k in range(count):
            j, x = streamed(X, start, k)
            x = about(x, centre, j)
            total += x * scales[j] * x
        out[i] = total


@kernel
def add_presence(X: Rows, weights: Array, out: Array) -> None:
    """`out[j] +=` the weight of the rows that store column `j`."""
    for i in range(len(weights)):
        start, count = span(X, i)
        for k in range(count):
            out[streamed(X, start, k)[0]] += weights[i]


@kernel
def mark_columns(indices: Array, marks: Array) -> None:
    """`marks[indices] = True`."""
    for k in range(len(indices)):
        marks[indices[k]] = True


@kernel
def renumber(indices: Array, ranks: Array, out: Array) -> None:
    """Write the columns' new numbers to `out`, from the table of `ranks_of`."""
    for k in range(len(indices)):
        out[k] = rank(ranks, indices[k])


def _transposed(X: Matrix) -> Dense:
    """View a column-major matrix as the rows of its transpose, which products read in order."""
    return Dense(X.rows.data, X.rows.stride, X.n)


def matvec(X: Matrix, w: Array, b: float) -> Array:
    """Return `X @ w + b`."""
    if isinstance(X.rows, Columns):
        out = np.zeros(X.n)
        add_rows(_transposed(X), frozen(w), out)
        out += b
    else:
        out = np.empty(X.n)
        multiply(X.rows, frozen(w), float(b), out)
    return out


def rmatvec(X: Matrix, v: Array) -> Array:
    """Return `A.T @ v`."""
    out = np.zeros(X.d + 1)
    if isinstance(X.rows, Columns):
        multiply(_transposed(X), frozen(v), 0.0, out[:-1])
    else:
        add_rows(X.rows, frozen(v), out)
    out[-1] = v.sum()
    return out


def normal_matvec(X: Matrix, s: Array, theta: Array) -> Array:
    """Return `A.T @ diag(s) @ A @ theta`."""
    if isinstance(X.rows, Columns):
        return rmatvec(X, s * matvec(X, theta[:-1], theta[-1]))
    out = np.zeros(X.d + 1)
    out[-1] = normal_multiply(X.rows, frozen(s), frozen(theta), theta[-1], out)
    return out


def gradient_pass(X: Matrix, y: Array, s: Array, theta: Array, loss: Loss) -> tuple[Array, Array]:
    """Return the gradient of the weighted loss at `theta`, and the residuals."""
    gradient, r = np.zeros(X.d + 1), np.empty(X.n)
    gradient[-1] = add_gradient(X.rows, frozen(y), frozen(s), frozen(theta), loss, r, gradient)
    return gradient, r


def squared_norms(X: Matrix, centre: Array | None = None, scales: Array | None = None) -> Array:
    """Return `Σⱼ scalesⱼ · (xⱼ − centreⱼ)²` for each row. By default that is `‖x‖²`."""
    out = np.empty(X.n)
    if centre is None and scales is None:
        plain_norms(X.rows, out)
    else:
        scaled_norms(X.rows, centre, np.ones(X.d) if scales is None else scales, out)
    return out


def presence(X: Matrix, s: Array) -> Array:
    """Return, for each column, the weight of the rows that store it."""
    out = np.zeros(X.d)
    add_presence(X.rows, frozen(s), out)
    return out
