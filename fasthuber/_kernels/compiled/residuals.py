"""Loops over a block's residuals, for any loss. `reference/residuals.py` defines them."""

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
def _evaluate(
    loss: Loss, s: Array, r: Array, duals: Array | None, sizes: Array, out: Array
) -> None:
    total = squares = products = outlying = gap = infeasible = 0.0
    for i in range(len(r)):
        now, share = r[i], s[i]
        psi = derivative(loss, now)
        total += share * value(loss, now)
        squares += share * psi * psi
        products += share * psi * now
        outlying += share * (curvature(loss, now) == 0.0)
        if duals is not None:
            gap += share * fenchel_gap(loss, now, duals[i])
            infeasible += share * infeasibility(loss, duals[i])
        sizes[i] = abs(now)
    out[0], out[1], out[2], out[3] = total, squares, products, outlying
    out[4], out[5] = gap, infeasible


@summing_kernel
def _follow(loss: Loss, s: Array, line: Line, t: float, r: Array, duals: Array, out: Array) -> None:
    before, q, h = line
    change = slope = second = travel = 0.0
    for i in range(len(r)):
        now = before[i] + t * q[i]
        r[i], duals[i] = now, derivative(loss, before[i]) + h[i] * q[i]
        change += s[i] * difference(loss, before[i], t * q[i])
        slope += s[i] * derivative(loss, now) * q[i]
        second += s[i] * curvature(loss, now) * q[i] * q[i]
        travel += s[i] * abs(q[i])
    out[0], out[1], out[2], out[3] = change, slope, second, travel


@kernel
def _reweigh(
    loss: Loss, old: Loss, s: Array, line: Line, t: float, r: Array, h: Array, slopes: Array
) -> None:
    before, q, kept = line
    for i in range(len(r)):
        now = before[i] + t * q[i]
        dual = derivative(old, before[i]) + kept[i] * q[i]
        r[i], h[i] = now, newton_weight(loss, now, old, before[i], dual, kept[i])
    for i in range(len(r)):
        slopes[i] = s[i] * derivative(loss, r[i])


@summing_kernel
def _smoothing_bias(
    loss: Huber, s: Array, line: Line, t: float, sizes: Array, weights: Array, out: Array
) -> None:
    before, q, h = line
    smoothing = duals = overstep = 0.0
    for i in range(len(s)):
        now = before[i] + t * q[i]
        predicted = derivative(loss, before[i]) + h[i] * q[i]
        psi, dual = derivative(loss, now), derivative(loss, predicted)
        inside = s[i] * curvature(loss, now)
        smoothing += inside * (max(loss.low * psi, loss.high * psi) - psi * psi)
        duals += s[i] * 0.5 * (psi - dual) * (psi + dual)
        overstep += s[i] * abs(predicted - dual)
        sizes[i], weights[i] = abs(now), s[i] - inside
    out[0], out[1], out[2] = smoothing, duals, overstep


def _in_memory(line: Line) -> Line:
    """A line at rest holds broadcast zeros, for which Numba would compile each kernel again."""
    return Line(*(part if part.flags.writeable else np.array(part) for part in line))


def evaluate(loss: Loss, s: Array, r: Array, duals: Array | None) -> tuple[Array, Array]:
    sums, sizes = np.empty(6), np.empty(len(r))
    _evaluate(loss, frozen(s), r, duals, sizes, sums)
    return sums, sizes


def follow(loss: Loss, s: Array, line: Line, t: float) -> tuple[Array, Array, Array]:
    sums, r, duals = np.empty(4), np.empty(len(s)), np.empty(len(s))
    _follow(loss, frozen(s), _in_memory(line), t, r, duals, sums)
    return sums, r, duals


def reweigh(loss: Loss, old: Loss, s: Array, line: Line, t: float) -> tuple[Array, Array, Array]:
    r, h, slopes = np.empty(len(s)), np.empty(len(s)), np.empty(len(s))
    _reweigh(loss, old, frozen(s), _in_memory(line), t, r, h, slopes)
    return r, h, slopes


def smoothing_bias(loss: Huber, s: Array, line: Line, t: float) -> tuple[Array, Array, Array]:
    sums, sizes, weights = np.empty(3), np.empty(len(s)), np.empty(len(s))
    _smoothing_bias(loss, frozen(s), _in_memory(line), t, sizes, weights, sums)
    return sums, sizes, weights
