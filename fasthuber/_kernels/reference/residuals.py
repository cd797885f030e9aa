"""Sums over a block's residuals, for any loss.

`s` holds the rows' weights, `r` their residuals, and ψ is the loss's derivative. At the length `t`
of a step the residuals are `line.r + t · line.q`, and `line.h` holds the rows' weights in Newton's
model. The dual values are the ψ that this model predicts, `ψ(line.r) + line.h · line.q`.

NumPy evaluates every branch of a piecewise loss, and unused branches may overflow. So its warnings
are turned off, as they are in a compiled kernel.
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
    """Return six weighted sums, and the absolute residuals.

    The sums are of (0) the loss, (1) ψ², (2) ψ · r, (3) the rows where ψ′ is 0, (4) the Fenchel gap
    and (5) the infeasibility of the dual values. The last two are 0 without `duals`.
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
    """Return four weighted sums and the residuals at the step length `t`, and the dual values.

    The sums are of (0) the change of the loss, (1, 2) its two derivatives in `t`, and (3) `|q|`.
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
    """Take a step under the loss `old`. Return the residuals, Newton's weights and `s · ψ`."""
    r, duals = line.r + t * line.q, old.derivative(line.r) + line.h * line.q
    return r, loss.newton_weight(r, old, line.r, duals, line.h), s * loss.derivative(r)


@np.errstate(all="ignore")
def smoothing_bias(loss: Huber, s: Array, line: Line, t: float) -> tuple[Array, Array, Array]:
    """Measure how far the duality gap of the loss `max(low · r, high · r)` exceeds `loss`'s gap.

    It returns three sums: the part that comes from inliers, the part that comes from dual values
    that differ from ψ, and how far those overstep their bounds. Then come the absolute residuals,
    and the weights of the outliers.
    """
    r, predicted = line.r + t * line.q, loss.derivative(line.r) + line.h * line.q
    psi = loss.derivative(r)
    duals = loss.derivative(predicted)
    inliers = s * loss.curvature(r)
    sums = [
        dot(inliers, np.maximum(loss.low * psi, loss.high * psi) - psi * psi),
        dot(s, 0.5 * (psi - duals) * (psi + duals)),
        dot(s, np.abs(predicted - duals)),
    ]
    return np.array(sums), np.abs(r), s - inliers
