"""Stochastic dual coordinate ascent (Shalev-Shwartz and Zhang, 2013).

Each row has a dual value `ν` in `[−delta, delta]`, and `w = constant − reach · Σ sᵢ νᵢ xᵢ`.
A step gives one row the best `ν` for the others as they stand:

    ν ← clip(ν + (r − ν) / (1 + s · Σ reachⱼ xⱼ²))
"""

from .jit import Array, kernel
from .rows import Rows, about, at, centred_dot, clip, entry, look_ahead, span

TARGET, WEIGHT, RATE, DUAL = range(4)  # a row's line of `table`


@kernel
def take_steps(
    X: Rows, centre: Array | None, reach: Array, table: Array, rows: Array, delta: float, w: Array
) -> None:
    """The last places of `w` and `reach` belong to the intercept."""
    b, b_reach = w[-1], reach[-1]
    for p in range(len(rows)):
        ahead = look_ahead(X, rows, p, table, w)
        i = rows[p]
        old = table[at(i), DUAL]
        r = centred_dot(X, i, w, centre, ahead) + (b - table[at(i), TARGET])
        new = clip(old + (r - old) * table[at(i), RATE], delta)
        if new != old:
            table[at(i), DUAL] = new
            force = (old - new) * table[at(i), WEIGHT]
            start, count = span(X, i)
            for k in range(count):
                j, x = entry(X, start, k)
                w[j] += force * about(x, centre, j) * reach[j]
            b += force * b_reach
    w[-1] = b
