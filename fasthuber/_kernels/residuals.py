"""Loops over vectors of residuals, for the solvers that stop on a duality gap.

The dual of the Huber loss has one value `ν` in `[−delta, delta]` for each row, and the row's share
of the gap is `h(r) + ν²/2 − ν r`. At the optimum `ν = ψ(r)`.
"""

from typing import NamedTuple

from .jit import Array, helper, kernel, summing_kernel
from .loss import rise
from .rows import clip

LEAST_SLACK = 1e-4


class State(NamedTuple):
    """What a block keeps for each row."""

    s: Array  # weights, which sum to 1 over all blocks
    r: Array  # residuals
    q: Array  # their change along the current direction
    nu: Array  # dual values
    h: Array  # the curvature that each row has in Newton's Gram matrix


@kernel
def reweigh(rows: State, t: float, old: float, delta: float, r: Array, h: Array) -> None:
    """The residuals `r` after a step of length `t`, and the curvature `h` that the next one uses.

    It is 1 within the threshold. Beyond it, the true curvature of 0 would allow endless steps,
    so it is `slack · delta/|r|`, where the slack tells how far the row's dual value is from its
    bound (Hintermüller and Stadler, 2006). A value within four times the old one is kept, which
    spares the Gram matrix an update.
    """
    before, q, nu, kept, per_old = rows.r, rows.q, rows.nu, rows.h, 1.0 / old
    for i in range(len(r)):
        now = before[i] + t * q[i]
        size = max(abs(now), delta)
        pull = clip(nu[i] * per_old, 1.0)
        was = kept[i] * max(abs(before[i]) * per_old, 1.0)
        slack = max(1.0 - (pull if now > 0.0 else -pull), max(0.1 * was, LEAST_SLACK))
        wanted = min(slack * delta / size, 1.0)
        near = (kept[i] > 0.25 * wanted) & (kept[i] < 4.0 * wanted)
        wanted = kept[i] if near else wanted
        r[i], h[i] = now, wanted if size > delta else 1.0


@summing_kernel
def weigh(rows: State, delta: float, was: Array, keep: float, forces: Array, bends: Array) -> float:
    """`forces = s · ψ(r)`, whose sum it returns, and `bends = s · (h − keep · was)`."""
    s, r, h, total = rows.s, rows.r, rows.h, 0.0
    for i in range(len(r)):
        force = s[i] * clip(r[i], delta)
        forces[i], bends[i] = force, s[i] * (h[i] - keep * was[i])
        total += force
    return total


@kernel
def predict_duals(r: Array, q: Array, h: Array, delta: float, nu: Array) -> None:
    for i in range(len(r)):
        nu[i] = clip(r[i], delta) + h[i] * q[i]


@helper
def _row_gap(r: float, nu: float, delta: float) -> float:
    psi, inside = clip(r, delta), clip(nu, delta)
    gap = (psi - inside) * (0.5 * (psi - inside) + (r - psi))
    return gap + 2.0 * max((inside - nu) * r, 0.0)


@summing_kernel
def probe(rows: State, t: float, delta: float, sizes: Array, out: Array) -> None:
    """The weighted sums of `problem.Probe` at the residuals `r + t * q`, and their sizes."""
    s, r, q, nu, _ = rows
    change = slope = bend = travel = loss = squares = beyond = gap = overstep = 0.0
    for i in range(len(r)):
        now = r[i] + t * q[i]
        psi, sizes[i] = clip(now, delta), abs(now)
        outside = s[i] if psi != now else 0.0
        change += s[i] * rise(r[i], t * q[i], delta)
        slope += s[i] * psi * q[i]
        bend += (s[i] - outside) * q[i] * q[i]
        travel += s[i] * abs(q[i])
        loss += s[i] * psi * (now - 0.5 * psi)
        squares += s[i] * psi * psi
        beyond += outside
        gap += s[i] * _row_gap(now, nu[i], delta)
        overstep += s[i] * max(abs(nu[i]) - delta, 0.0) * delta
    out[0], out[1], out[2], out[3] = change, slope, bend, travel
    out[4], out[5], out[6], out[7], out[8] = loss, squares, beyond, gap, overstep
