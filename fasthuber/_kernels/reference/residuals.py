"""Compute weighted sums over a block's residuals, for any loss.

`s` holds the rows' weights, `r` their residuals, and ψ is the loss's derivative. At the length `t`
of a step the residuals are `line.r + t · line.q`, and `line.h` holds the rows' curvatures in
Newton's quadratic model. The dual values are the ψ that this model predicts after a full step,
`ψ(line.r) + line.h · line.q`. They give the duality gap, which bounds how far the objective is
above its minimum.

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
    """Return how much `total_loss` rises if `move` is added to the residuals."""
    return dot(s, loss.difference(r, move))


@np.errstate(all="ignore")
def evaluate(loss: Loss, s: Array, r: Array, duals: Array | None) -> tuple[Array, Array]:
    """Return six weighted sums, and the absolute residuals.

    The sums are of (0) the loss, (1) ψ², (2) ψ · r, (3) the rows where ψ′ is 0, (4) the Fenchel gap
    and (5) the infeasibility of the dual values. The last two are 0 without `duals`.
    """
    psi = loss.derivative(r)
    weighted_psi = s * psi
    sums = np.zeros(6)
    sums[0] = dot(s, loss.value(r))
    sums[1] = dot(weighted_psi, psi)
    sums[2] = dot(weighted_psi, r)
    sums[3] = dot(s, loss.curvature(r) == 0)
    if duals is not None:
        sums[4] = dot(s, loss.fenchel_gap(r, duals))
        sums[5] = dot(s, loss.infeasibility(duals))
    return sums, np.abs(r)


@np.errstate(all="ignore")
def follow(loss: Loss, s: Array, line: Line, t: float) -> tuple[Array, Array, Array]:
    """Return four weighted sums and the residuals at the step length `t`, and the dual values.

    The sums are of (0) the change of the loss, (1, 2) its two derivatives in `t`, and (3) `|q|`.
    """
    move = t * line.q
    weighted_q = s * line.q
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
    """Take a step of length `t` that was planned for the loss `old`, and prepare the next one.

    Return the new residuals, and for `loss` the rows' curvatures in Newton's model and `s · ψ`.
    """
    r = line.r + t * line.q
    duals = old.derivative(line.r) + line.h * line.q
    return r, loss.newton_weight(r, old, line.r, duals, line.h), s * loss.derivative(r)


@np.errstate(all="ignore")
def smoothing_bias(loss: Huber, s: Array, line: Line, t: float) -> tuple[Array, Array, Array]:
    """Measure how far the duality gap of the loss `max(low · r, high · r)` exceeds `loss`'s gap.

    That piecewise linear loss is a quantile's, and `loss` is its smoothed form with the bounds
    `low` and `high`. Return three sums, the absolute residuals, and the weights with those of the
    inliers set to 0. The sums are (0) the part of the difference that comes from inliers, (1) the
    part from dual values that differ from ψ, and (2) how far the dual values overstep their bounds.
    """
    r = line.r + t * line.q
    predicted = loss.derivative(line.r) + line.h * line.q
    psi = loss.derivative(r)
    duals = loss.derivative(predicted)  # Huber's ψ clips them to their bounds.
    inlier_weights = s * loss.curvature(r)
    sums = [
        dot(inlier_weights, np.maximum(loss.low * psi, loss.high * psi) - psi * psi),
        dot(s, 0.5 * (psi - duals) * (psi + duals)),
        dot(s, np.abs(predicted - duals)),
    ]
    return np.array(sums), np.abs(r), s - inlier_weights
