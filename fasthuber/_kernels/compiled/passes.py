"""Sum over a block of rows in one sequential pass, in float64 whatever X holds.

`reference.py` defines and documents each operation that Python calls.
"""

import numpy as np

from ..arrays import Array, frozen
from ..loss import Huber, Loss
from ..operands import BiasSums, Columns, Dense, Line, LineSums, Matrix, Rows, Totals
from .jit import kernel, summing_kernel
from .rows import (
    add_in_fours,
    centred,
    curvature,
    derivative,
    difference,
    fenchel_gap,
    infeasibility,
    newton_weight,
    rank,
    row_axpy,
    row_dot,
    row_square,
    span,
    streamed,
    value,
)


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
            x = centred(x, centre, j)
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
    if isinstance(X.rows, Columns):
        out = np.zeros(X.n)
        add_rows(_transposed(X), frozen(w), out)
        out += b
    else:
        out = np.empty(X.n)
        multiply(X.rows, frozen(w), float(b), out)
    return out


def rmatvec(X: Matrix, v: Array) -> Array:
    out = np.zeros(X.d + 1)
    if isinstance(X.rows, Columns):
        multiply(_transposed(X), frozen(v), 0.0, out[:-1])
    else:
        add_rows(X.rows, frozen(v), out)
    out[-1] = v.sum()
    return out


def normal_matvec(X: Matrix, s: Array, theta: Array) -> Array:
    if isinstance(X.rows, Columns):
        return rmatvec(X, s * matvec(X, theta[:-1], theta[-1]))
    out = np.zeros(X.d + 1)
    out[-1] = normal_multiply(X.rows, frozen(s), frozen(theta), theta[-1], out)
    return out


def squared_norms(X: Matrix, centre: Array | None = None, scales: Array | None = None) -> Array:
    out = np.empty(X.n)
    if centre is None and scales is None:
        plain_norms(X.rows, out)
    else:
        scaled_norms(X.rows, centre, np.ones(X.d) if scales is None else scales, out)
    return out


def presence(X: Matrix, s: Array) -> Array:
    out = np.zeros(X.d)
    add_presence(X.rows, frozen(s), out)
    return out


# Sums over residuals
# -------------------


@summing_kernel
def total_loss(loss: Loss, s: Array, r: Array) -> float:
    total = 0.0
    for i in range(len(r)):
        total += s[i] * value(loss, r[i])
    return total


@summing_kernel
def total_difference(loss: Loss, s: Array, r: Array, move: Array) -> float:
    total = 0.0
    for i in range(len(r)):
        total += s[i] * difference(loss, r[i], move[i])
    return total


@summing_kernel
def _evaluate(loss: Loss, s: Array, r: Array, duals: Array, absolute: Array, out: Array) -> None:
    """`duals` is empty where there are none. With None, one fit would compile this twice."""
    total = squares = products = outlying = gap = infeasible = 0.0
    for i in range(len(r)):
        residual, weight = r[i], s[i]
        psi = derivative(loss, residual)
        total += weight * value(loss, residual)
        squares += weight * psi * psi
        products += weight * psi * residual
        outlying += weight * (curvature(loss, residual) == 0.0)
        if len(duals):
            gap += weight * fenchel_gap(loss, residual, duals[i])
            infeasible += weight * infeasibility(loss, duals[i])
        absolute[i] = abs(residual)
    out[0], out[1], out[2], out[3] = total, squares, products, outlying
    out[4], out[5] = gap, infeasible


@summing_kernel
def _follow(loss: Loss, s: Array, line: Line, t: float, r: Array, duals: Array, out: Array) -> None:
    before, q, h = line
    change = slope = second = travel = 0.0
    for i in range(len(r)):
        residual = before[i] + t * q[i]
        r[i], duals[i] = residual, derivative(loss, before[i]) + h[i] * q[i]
        change += s[i] * difference(loss, before[i], t * q[i])
        slope += s[i] * derivative(loss, residual) * q[i]
        second += s[i] * curvature(loss, residual) * q[i] * q[i]
        travel += s[i] * abs(q[i])
    out[0], out[1], out[2], out[3] = change, slope, second, travel


@kernel
def _reweigh(
    loss: Loss, old: Loss, s: Array, line: Line, t: float, r: Array, h: Array, slopes: Array
) -> None:
    before, q, old_h = line
    for i in range(len(r)):
        residual = before[i] + t * q[i]
        dual = derivative(old, before[i]) + old_h[i] * q[i]
        r[i], h[i] = residual, newton_weight(loss, residual, old, before[i], dual, old_h[i])
    for i in range(len(r)):
        slopes[i] = s[i] * derivative(loss, r[i])


@summing_kernel
def _smoothing_bias(loss: Huber, s: Array, line: Line, t: float, out: Array) -> None:
    before, q, h = line
    of_inliers = of_duals = overstep = 0.0
    for i in range(len(s)):
        residual = before[i] + t * q[i]
        predicted = derivative(loss, before[i]) + h[i] * q[i]
        psi, dual = derivative(loss, residual), derivative(loss, predicted)
        inside = s[i] * curvature(loss, residual)
        of_inliers += inside * (max(loss.low * psi, loss.high * psi) - psi * psi)
        of_duals += s[i] * 0.5 * (psi - dual) * (psi + dual)
        overstep += s[i] * abs(predicted - dual)
    out[0], out[1], out[2] = of_inliers, of_duals, overstep


def _in_memory(line: Line) -> Line:
    """Copy read-only parts, such as broadcast zeros, for which Numba would compile again."""
    return Line(*(part if part.flags.writeable else np.array(part) for part in line))


def evaluate(loss: Loss, s: Array, r: Array, duals: Array | None) -> tuple[Totals, Array]:
    sums, absolute = np.empty(6), np.empty(len(r))
    _evaluate(loss, frozen(s), r, np.empty(0) if duals is None else duals, absolute, sums)
    return Totals(*sums.tolist()), absolute


def follow(loss: Loss, s: Array, line: Line, t: float) -> tuple[LineSums, Array, Array]:
    sums, r, duals = np.empty(4), np.empty(len(s)), np.empty(len(s))
    _follow(loss, frozen(s), _in_memory(line), t, r, duals, sums)
    return LineSums(*sums.tolist()), r, duals


def reweigh(loss: Loss, old: Loss, s: Array, line: Line, t: float) -> tuple[Array, Array, Array]:
    r, h, slopes = np.empty(len(s)), np.empty(len(s)), np.empty(len(s))
    _reweigh(loss, old, frozen(s), _in_memory(line), t, r, h, slopes)
    return r, h, slopes


def smoothing_bias(loss: Huber, s: Array, line: Line, t: float) -> BiasSums:
    sums = np.empty(3)
    _smoothing_bias(loss, frozen(s), _in_memory(line), t, sums)
    return BiasSums(*sums.tolist())
