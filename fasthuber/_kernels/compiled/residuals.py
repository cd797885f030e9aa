"""Compute weighted sums over a block's residuals, for any loss.

`s` holds the rows' weights, `r` their residuals, and ψ is the loss's derivative. At the length `t`
of a step the residuals are `line.r + t · line.q`, and `line.h` holds the rows' weights in Newton's
model. The dual values are the ψ that this model predicts, `ψ(line.r) + line.h · line.q`.
`reference/residuals.py` has the same functions in NumPy.
"""

import numpy as np

from ..arrays import Array, frozen
from ..loss import Huber, Loss
from ..operands import Line
from .jit import kernel, summing_kernel
from .loss import (
    curvature,
    derivative,
    difference,
    fenchel_gap,
    infeasibility,
    newton_weight,
    value,
)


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
def _smoothing_bias(
    loss: Huber, s: Array, line: Line, t: float, absolute: Array, weights: Array, out: Array
) -> None:
    before, q, h = line
    smoothing = duals = overstep = 0.0
    for i in range(len(s)):
        residual = before[i] + t * q[i]
        predicted = derivative(loss, before[i]) + h[i] * q[i]
        psi, dual = derivative(loss, residual), derivative(loss, predicted)
        inside = s[i] * curvature(loss, residual)
        smoothing += inside * (max(loss.low * psi, loss.high * psi) - psi * psi)
        duals += s[i] * 0.5 * (psi - dual) * (psi + dual)
        overstep += s[i] * abs(predicted - dual)
        absolute[i], weights[i] = abs(residual), s[i] - inside
    out[0], out[1], out[2] = smoothing, duals, overstep


def _in_memory(line: Line) -> Line:
    """Copy read-only parts, such as broadcast zeros, for which Numba would compile again."""
    return Line(*(part if part.flags.writeable else np.array(part) for part in line))


def evaluate(loss: Loss, s: Array, r: Array, duals: Array | None) -> tuple[Array, Array]:
    """Return six weighted sums, and the absolute residuals.

    The sums are of the loss, ψ², ψ · r, the rows where ψ′ is 0, the Fenchel gap and the
    infeasibility of the dual values. The last two are 0 without `duals`.
    """
    sums, absolute = np.empty(6), np.empty(len(r))
    _evaluate(loss, frozen(s), r, np.empty(0) if duals is None else duals, absolute, sums)
    return sums, absolute


def follow(loss: Loss, s: Array, line: Line, t: float) -> tuple[Array, Array, Array]:
    """Return four weighted sums and the residuals at the step length `t`, and the dual values.

    The sums are of the change of the loss, its two derivatives in `t`, and `|q|`.
    """
    sums, r, duals = np.empty(4), np.empty(len(s)), np.empty(len(s))
    _follow(loss, frozen(s), _in_memory(line), t, r, duals, sums)
    return sums, r, duals


def reweigh(loss: Loss, old: Loss, s: Array, line: Line, t: float) -> tuple[Array, Array, Array]:
    """Take a step under the loss `old`. Return the residuals, Newton's weights and `s · ψ`."""
    r, h, slopes = np.empty(len(s)), np.empty(len(s)), np.empty(len(s))
    _reweigh(loss, old, frozen(s), _in_memory(line), t, r, h, slopes)
    return r, h, slopes


def smoothing_bias(loss: Huber, s: Array, line: Line, t: float) -> tuple[Array, Array, Array]:
    """Measure how far the duality gap of the loss `max(low · r, high · r)` exceeds `loss`'s gap.

    Return three sums: the part that comes from inliers, the part that comes from dual values that
    differ from ψ, and how far those overstep their bounds. Then come the absolute residuals, and
    the weights of the outliers.
    """
    sums, absolute, weights = np.empty(3), np.empty(len(s)), np.empty(len(s))
    _smoothing_bias(loss, frozen(s), _in_memory(line), t, absolute, weights, sums)
    return sums, absolute, weights
