"""Sums over a block's residuals, for any loss.

A formula computes all of its branches, and those that are not taken may overflow. So NumPy's
warnings are turned off, as they are in a compiled kernel.
"""

import numpy as np

from ..arrays import Array, dot
from ..loss import Huber, Loss
from ..operands import Line


@np.errstate(all="ignore")
def total_loss(loss: Loss, s: Array, r: Array) -> float:
    return dot(s, loss.value(r))


@np.errstate(all="ignore")
def total_difference(loss: Loss, s: Array, r: Array, move: Array) -> float:
    """How much `total_loss` rises if the residuals move."""
    return dot(s, loss.difference(r, move))


@np.errstate(all="ignore")
def evaluate(loss: Loss, s: Array, r: Array, duals: Array | None) -> tuple[Array, Array]:
    """Six weighted sums, and the residuals' sizes.

    The sums are of the loss, ψ², ψ · r, the rows with no curvature, and then the Fenchel gap and
    the infeasibility of the dual values. Those two are 0 without `duals`.
    """
    psi, sums = loss.derivative(r), np.zeros(6)
    weighted_psi = s * psi
    sums[0], sums[1], sums[2] = dot(s, loss.value(r)), dot(weighted_psi, psi), dot(weighted_psi, r)
    sums[3] = dot(s, loss.curvature(r) == 0)
    if duals is not None:
        sums[4], sums[5] = dot(s, loss.fenchel_gap(r, duals)), dot(s, loss.infeasibility(duals))
    return sums, np.abs(r)


@np.errstate(all="ignore")
def follow(loss: Loss, s: Array, line: Line, t: float) -> tuple[Array, Array, Array]:
    """Four weighted sums at the length `t` of a step, the residuals there, and the dual values.

    The sums are the change of the loss, its first two derivatives in `t`, and `|q|`.
    """
    move, weighted_q = t * line.q, s * line.q
    r = line.r + move
    sums = [
        dot(s, loss.difference(line.r, move)),
        dot(weighted_q, loss.derivative(r)),
        dot(weighted_q, loss.curvature(r) * line.q),
        dot(s, np.abs(line.q)),
    ]
    return np.array(sums), r, loss.derivative(line.r) + line.h * line.q


@np.errstate(all="ignore")
def reweigh(loss: Loss, old: Loss, s: Array, line: Line, t: float) -> tuple[Array, Array, Array]:
    """After a step of length `t` under the loss `old`: the residuals, the curvatures for the next
    model, and `s · ψ`.
    """
    r, duals = line.r + t * line.q, old.derivative(line.r) + line.h * line.q
    return r, loss.newton_weight(r, old, line.r, duals, line.h), s * loss.derivative(r)


@np.errstate(all="ignore")
def smoothing_bias(loss: Huber, s: Array, line: Line, t: float) -> tuple[Array, Array, Array]:
    """What the duality gap of the exact loss `max(low · r, high · r)` has over that of `loss`.

    It returns three sums: the part that comes from inliers, the part that comes from dual values
    that differ from ψ, and how far those overstep their bounds. Then come the residuals' sizes, and
    the weights of the outliers.
    """
    r, predicted = line.r + t * line.q, loss.derivative(line.r) + line.h * line.q
    psi, duals, inliers = loss.derivative(r), loss.derivative(predicted), s * loss.curvature(r)
    sums = [
        dot(inliers, np.maximum(loss.low * psi, loss.high * psi) - psi * psi),
        dot(s, 0.5 * (psi - duals) * (psi + duals)),
        dot(s, np.abs(predicted - duals)),
    ]
    return np.array(sums), np.abs(r), s - inliers
