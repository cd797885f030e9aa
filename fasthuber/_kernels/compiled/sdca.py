"""Take steps of stochastic dual coordinate ascent (Shalev-Shwartz and Zhang, 2013).

Row `i` has the values `xᵢ`, the weight `sᵢ`, the residual `rᵢ`, and a dual value `νᵢ` in the range
of ψ, the loss's derivative. The coefficients are `w = constant − scales · Σ sᵢ νᵢ xᵢ`. A step gives
one row the best dual value for the others as they stand:

    νᵢ ← ψ(νᵢ + rateᵢ · (rᵢ − νᵢ)),    rateᵢ = 1 / (1 + sᵢ · Σ scalesⱼ xᵢⱼ²)

The caller supplies the rates, and lengthens them a little (over-relaxation).
"""

from ..arrays import Array
from ..layouts import Rows
from ..loss import Loss
from .jit import at, kernel
from .loss import derivative
from .rows import about, centred_dot, entry, look_ahead, span

TARGET, WEIGHT, RATE, DUAL = range(4)  # These are the columns of `table`.


@kernel
def take_steps(
    X: Rows, centre: Array | None, scales: Array, table: Array, rows: Array, loss: Loss, w: Array
) -> None:
    """Take a step for each of `rows`. The intercept is last in `w` and in `scales`."""
    b, b_scales = w[-1], scales[-1]
    for p in range(len(rows)):
        ahead = look_ahead(X, rows, p, table, w)
        i = rows[p]
        old = table[at(i), DUAL]
        r = centred_dot(X, i, w, centre, ahead) + (b - table[at(i), TARGET])
        new = derivative(loss, old + (r - old) * table[at(i), RATE])
        if new != old:
            table[at(i), DUAL] = new
            change = (old - new) * table[at(i), WEIGHT]
            start, count = span(X, i)
            for k in range(count):
                j, x = entry(X, start, k)
                w[j] += change * about(x, centre, j) * scales[j]
            b += change * b_scales
    w[-1] = b
