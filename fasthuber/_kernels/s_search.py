"""The search for an S-estimate: fast-S (Salibián-Barrera and Yohai, 2006) on rows in the cache.

A start fits a few random rows exactly. A row that adds no new direction is passed over, so rare
dummies make no start singular (Koller and Stahel, 2017). Each refinement is one step towards the
M-scale and one of reweighted least squares, and lowers the scale.
"""

import math

from .cholesky import factorise, solve
from .jit import Array, at, routine, summing_kernel
from .loss import Bisquare, derivative, value
from .panels import add_products, add_tile_gram, multiply_tile
from .small import Packed, Work, clear, median_size, prepare

TUNING = 1.54764  # the threshold over the scale, for a breakdown point of one half
_MEDIAN_TO_THRESHOLD = TUNING / 0.6745  # for Gaussian noise; it is only a first guess
_NEW_DIRECTION = 1e-10  # the share of a row's square that must be new
_MOST_CHANGE = 2.0  # of the logarithm of the threshold, in one Newton step
_SCALE_STEPS, _SCALE_RTOL = 50, 1e-9
_SETTLED = 1e-14  # a step that gains this share of the squared threshold ends the refinement


@routine
def log_step(loss: float, products: float, c: float, share: float) -> float:
    """Newton's step in `log c` towards a mean loss of `share` times the greatest, `c²/6`."""
    short = loss - share * c * c / 6
    if not abs(short) < _MOST_CHANGE * products:
        return _MOST_CHANGE if short > 0 else -_MOST_CHANGE
    return short / products


@routine
def _threshold(r: Array, s: Array, c: float, share: float, steps: int) -> float:
    for k in range(steps):
        loss, total, products = Bisquare(c), 0.0, 0.0
        for i in range(len(s)):
            total += s[i] * value(loss, r[i])
            products += s[i] * derivative(loss, r[i]) * r[i]
        change = log_step(total, products, c, share)
        c *= math.exp(change if k < _SCALE_STEPS // 2 else change / 2)  # halving ends a cycle
        if abs(change) < _SCALE_RTOL:
            break
    return c


@routine
def _fit_rows(data: Packed, draws: Array, work: Work, theta: Array) -> None:
    """Fit the drawn rows that add a direction, by Gram and Schmidt's method."""
    size, basis, rank = len(theta), work.factor, 0
    for j in range(size):
        theta[j] = 0.0
    for i in draws:
        new, whole, rest = basis[rank], 0.0, data.y[i]
        for j in range(size):
            new[j] = data.tile[at(j), at(i)]
            whole += new[j] * new[j]
            rest -= new[j] * theta[j]
        for k in range(rank):
            overlap = 0.0
            for j in range(size):
                overlap += basis[at(k), at(j)] * new[j]
            for j in range(size):
                new[j] -= overlap * basis[at(k), at(j)]
        square = 0.0
        for j in range(size):
            square += new[j] * new[j]
        if square > _NEW_DIRECTION * whole:
            for j in range(size):
                theta[j] += new[j] * rest / square
                new[j] *= square**-0.5
            rank += 1
            if rank == size:
                return


@routine
def _refine(
    data: Packed, share: float, steps: int, least: float, work: Work, theta: Array
) -> float:
    """Improve `theta`, and return its threshold, or one below `least` where the fit is exact."""
    tile, s, size, n = data.tile, data.s, len(theta), len(data.s)
    r, q, h, move, spare = work.lines[0], work.lines[1], work.lines[2], work.moves[0], work.moves[2]
    prepare(data, theta, r, spare)
    c = max(_MEDIAN_TO_THRESHOLD * median_size(r, r, 0.0, s, 0.0, work), least)
    for _ in range(steps):
        c = _threshold(r, s, c, share, 1)
        if c < least:
            return c
        for i in range(n):
            h[i] = s[i] * max(1.0 - (r[i] * (1.0 / c)) ** 2, 0.0) ** 2
        clear(work.gram)
        add_tile_gram(tile, h, n, work.vectors, work.gram)
        for i in range(n):
            work.vectors[0, i] = -h[i] * r[i]
        clear(work.products)
        add_products(tile, size, work.vectors, 0, n, work.products, 0)
        factorise(work.gram, 0.0, spare, work.factor)
        for j in range(size):
            move[j] = work.products[j, 0]
        gain = solve(work.factor, move)
        multiply_tile(tile, move, n, q)
        for j in range(size):
            theta[j] += move[j]
        for i in range(n):
            r[i] += q[i]
        if gain < _SETTLED * c * c:
            break
    return _threshold(r, s, c, share, _SCALE_STEPS)


@summing_kernel
def draw_starts(data: Packed, draws: Array, tries: int, work: Work, thetas: Array) -> None:
    """A start for each row of `thetas`, each from up to `tries` of the `draws`."""
    for k in range(len(thetas)):
        first = k * thetas.shape[1]
        _fit_rows(data, draws[first : first + tries], work, thetas[k])


@summing_kernel
def refine_all(
    data: Packed, share: float, steps: int, least: float, work: Work, thetas: Array, out: Array
) -> None:
    for k in range(len(thetas)):
        out[k] = _refine(data, share, steps, least, work, thetas[k])
