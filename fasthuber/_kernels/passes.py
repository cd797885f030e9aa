"""Sequential passes over a block of rows. Sums are float64 whatever X holds."""

from .jit import Array, at, kernel, signed
from .loss import Loss, derivative
from .rows import Rows, about, add_in_fours, entry, row_axpy, row_dot, row_square, span, streamed
from .vectors import LANES, short_axpy

_axpy = short_axpy(LANES)


@kernel
def multiply(X: Rows, w: Array, b: float, out: Array) -> None:
    """`out = X @ w + b`."""
    for i in range(len(out)):
        out[i] = row_dot(X, i, w) + b


@kernel
def add_rows(X: Rows, factors: Array, out: Array) -> None:
    """`out += X.T @ factors`."""
    for i in range(add_in_fours(X, factors, out), len(factors)):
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
    """The residuals `r`, and `out += X.T @ (s * ψ(r))`. Returns the sum of `s * ψ(r)`."""
    total, b = 0.0, theta[-1]
    for i in range(len(y)):
        r[i] = residual = row_dot(X, i, theta) + b - y[i]
        slope = s[i] * derivative(loss, residual)
        row_axpy(X, i, slope, out)
        total += slope
    return total


@kernel
def multiply_many(X: Rows, thetas: Array, out: Array) -> None:
    """`out = X @ thetas[:-1] + thetas[-1]`."""
    last = at(len(thetas) - 1)
    for i in range(len(out)):
        start, count = span(X, i)
        for v in range(out.shape[1]):
            out[at(i), at(v)] = thetas[last, at(v)]
        for k in range(count):
            j, x = entry(X, start, k)
            for v in range(out.shape[1]):
                out[at(i), at(v)] += x * thetas[j, at(v)]


@kernel
def add_rows_many(X: Rows, factors: Array, out: Array) -> None:
    """`out += X.T @ factors`, for a matrix."""
    for i in range(len(factors)):
        start, count = span(X, i)
        for k in range(count):
            j, x = entry(X, start, k)
            for v in range(out.shape[1]):
                out[j, at(v)] += x * factors[at(i), at(v)]


@kernel
def add_to_groups(X: Rows, factors: Array, groups: Array, out: Array) -> None:
    """`add_rows`, into the line of `out` that each row's group has. Its last place counts them."""
    for i in range(len(factors)):
        line = out[at(groups[i])]
        row_axpy(X, i, factors[i], line)
        line[at(len(line) - 1)] += factors[i]


@kernel
def squared_norms(X: Rows, out: Array) -> None:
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
def normal_multiply_many(
    X: Rows, centre: Array, weights: Array, thetas: Array, z: Array, out: Array
) -> None:
    """`out += A.T @ (weights * (A @ thetas))`, for `A = [X − centre, 1]` and `LANES` thetas.

    `z` is a row of scratch.
    """
    one = len(centre) * LANES
    for i in range(len(weights)):
        start, count = span(X, i)
        for v in range(LANES):
            z[v] = thetas[len(centre), v]
        for k in range(count):
            j, x = entry(X, start, k)
            _axpy(thetas, signed(j) * LANES, x - centre[j], z, 0)
        for k in range(count):
            j, x = entry(X, start, k)
            _axpy(z, 0, weights[i] * (x - centre[j]), out, signed(j) * LANES)
        _axpy(z, 0, weights[i], out, one)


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
def weighted_sizes(X: Rows, centre: Array, scales: Array, out: Array) -> None:
    """`out[i] = Σ scales[j] * |X[i, j] - centre[j]|` over stored values."""
    for i in range(len(out)):
        start, count = span(X, i)
        total = 0.0
        for k in range(count):
            j, x = streamed(X, start, k)
            total += scales[j] * abs(x - centre[j])
        out[i] = total


@kernel
def add_presence(X: Rows, weights: Array, out: Array) -> None:
    """`out[j] +=` the weight of the rows that store column `j`."""
    for i in range(len(weights)):
        start, count = span(X, i)
        for k in range(count):
            out[streamed(X, start, k)[0]] += weights[i]
