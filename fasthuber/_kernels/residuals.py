"""Loops over vectors of residuals, for the solvers that stop on a duality gap.

The dual of the Huber loss has one value `ν` in `[−delta, delta]` for each row, and the row's share
of the gap is `h(r) + ν²/2 − ν r`. At the optimum `ν = ψ(r)`.
"""

from .jit import Array, helper, kernel, summing_kernel
from .loss import rise
from .rows import clip

LEAST_SLACK = 1e-4


@kernel
def reweigh(
    before: Array, r: Array, nu: Array, old: float, delta: float, h: Array, out: Array
) -> None:
    """The curvature that a Newton step gives each row, after its residual went `before` → `r`.

    It is 1 within the threshold. Beyond it, the true curvature of 0 would allow endless steps,
    so it is `slack · delta/|r|`, where the slack tells how far the row's dual value is from its
    bound (Hintermüller and Stadler, 2006). A value within four times the old one `h` is kept,
    which spares the Gram matrix an update.
    """
    for i in range(len(r)):
        size = max(abs(r[i]), delta)
        pull = clip(nu[i] / old, 1.0)
        was = h[i] * max(abs(before[i]) / old, 1.0)
        slack = max(1.0 - (pull if r[i] > 0.0 else -pull), max(0.1 * was, LEAST_SLACK))
        wanted = min(slack * delta / size, 1.0)
        near = (h[i] > 0.25 * wanted) & (h[i] < 4.0 * wanted)
        wanted = h[i] if near else wanted
        out[i] = wanted if size > delta else 1.0


@summing_kernel
def add_forces(r: Array, s: Array, delta: float, forces: Array) -> float:
    """`forces = s · ψ(r)`. Returns their sum."""
    total = 0.0
    for i in range(len(r)):
        force = s[i] * clip(r[i], delta)
        forces[i] = force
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
def probe(r: Array, q: Array, t: float, nu: Array, s: Array, delta: float, out: Array) -> None:
    """The weighted sums of `problem.Probe`, at `r + t * q`."""
    change = slope = bend = travel = loss = squares = beyond = gap = overstep = 0.0
    for i in range(len(r)):
        now = r[i] + t * q[i]
        psi = clip(now, delta)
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
