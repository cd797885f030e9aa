"""Loops over vectors of residuals `r` with weights `s`, for any loss."""

from typing import NamedTuple

from .jit import Array, kernel, summing_kernel
from .loss import (
    Huber,
    Loss,
    curvature,
    derivative,
    difference,
    fenchel_gap,
    infeasibility,
    newton_weight,
    value,
)


class Line(NamedTuple):
    """Residuals `r + t · q`, and the curvature `h` of each row in the model that gave `q`.

    That model predicts the dual values `ψ(r) + h · q`.
    """

    r: Array
    q: Array
    h: Array


@kernel
def losses(loss: Loss, r: Array, out: Array) -> None:
    for i in range(len(r)):
        out[i] = value(loss, r[i])


@kernel
def derivatives(loss: Loss, r: Array, out: Array) -> None:
    for i in range(len(r)):
        out[i] = derivative(loss, r[i])


@kernel
def curvatures(loss: Loss, r: Array, out: Array) -> None:
    for i in range(len(r)):
        out[i] = curvature(loss, r[i])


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
def evaluate(loss: Loss, s: Array, r: Array, duals: Array | None, sizes: Array, out: Array) -> None:
    """The sums of `Totals`, then the Fenchel gap and the infeasibility of `duals`, which are 0 for
    ψ itself; and `sizes = |r|`.
    """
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
def follow(loss: Loss, s: Array, line: Line, t: float, r: Array, duals: Array, out: Array) -> None:
    """The residuals and dual values at `t`; and the sums of `LineSums`."""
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
def reweigh(loss: Loss, old: Loss, line: Line, t: float, r: Array, h: Array) -> None:
    """The residuals after a step of length `t`, and the curvature that the next model uses."""
    before, q, kept = line
    for i in range(len(r)):
        now, dual = before[i] + t * q[i], derivative(old, before[i]) + kept[i] * q[i]
        r[i], h[i] = now, newton_weight(loss, now, old, before[i], dual, kept[i])


@summing_kernel
def smoothing_bias(
    loss: Huber, s: Array, line: Line, t: float, sizes: Array, weights: Array, out: Array
) -> None:
    """What the gap of `max(low · r, high · r)` has over the loss's: from inliers, and from dual
    values that differ from ψ; and how far those overstep their bounds. Also the residuals' sizes,
    with no weight on inliers.
    """
    before, q, h = line
    smoothing = duals = overstep = 0.0
    for i in range(len(s)):
        now, predicted = before[i] + t * q[i], derivative(loss, before[i]) + h[i] * q[i]
        psi, dual = derivative(loss, now), derivative(loss, predicted)
        inside = s[i] * curvature(loss, now)
        smoothing += inside * (max(loss.low * psi, loss.high * psi) - psi * psi)
        duals += s[i] * 0.5 * (psi - dual) * (psi + dual)
        overstep += s[i] * abs(predicted - dual)
        sizes[i], weights[i] = abs(now), s[i] - inside
    out[0], out[1], out[2] = smoothing, duals, overstep
