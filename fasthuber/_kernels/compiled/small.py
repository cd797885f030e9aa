"""A whole Huber fit in one call. `reference/small.py` states the method."""

from typing import NamedTuple

import numpy as np

from ..arrays import Array
from ..loss import Huber
from ..operands import SmallFit, SmallOptions
from ..reference.small import (
    COLLAPSE,
    SECANT_REACH,
    SLOPE_LEFT,
    SPARE_CURVATURE,
    TRIALS,
    UNDAMPED_STEPS,
)
from .cholesky import factorise, solve
from .jit import routine, summing_kernel
from .loss import curvature, derivative
from .panels import SPARE, add_products, add_tile_gram, multiply_tile
from .select import weighted_quantile
from .tiles import padded
from .vectors import PANEL_COLUMNS

DELTA, MEDIAN, GAP, STATUS = range(4)  # These are the places in `Work.result`.
# A fit ends in one of these states. A rough one is still a good start for another solver.
LOST, ROUGH, PROVED = 0.0, 1.0, 2.0


class Packed(NamedTuple):
    """Rows as one tile of `panels.py`, with weights that sum to 1 and targets about a level."""

    tile: Array
    y: Array
    s: Array


class Work(NamedTuple):
    lines: Array  # 4 rows as long as the tile's
    vectors: Array  # 3 more
    kept: Array  # 2 more
    gram: Array  # at the end, that of the inliers
    factor: Array
    products: Array
    moves: Array  # 3 rows as long as theta
    result: Array


@routine
def clear(matrix: Array) -> None:
    for i in range(matrix.shape[0]):
        for j in range(matrix.shape[1]):
            matrix[i, j] = 0.0


@routine
def median_size(r: Array, q: Array, t: float, s: Array, guess: float, work: Work) -> float:
    """Find the weighted median of `|r + t · q|`."""
    sizes = work.lines[3]
    for i in range(len(s)):
        sizes[i] = abs(r[i] + t * q[i])
    return weighted_quantile(sizes[: len(s)], s, 0.5, guess, work.kept)


@routine
def prepare(data: Packed, theta: Array, r: Array, spare: Array) -> None:
    """The residuals, and the pivots that stand in for weak ones."""
    tile, y, s = data
    multiply_tile(tile, theta, len(s), r)
    for i in range(len(s)):
        r[i] -= y[i]
    for j in range(len(theta)):
        total = 0.0
        for i in range(len(s)):
            total += s[i] * tile[j, i] * tile[j, i]
        spare[j] = SPARE_CURVATURE * total


@routine
def _step_length(loss: Huber, s: Array, r: Array, q: Array, slope: float, second: float) -> float:
    """Where the slope has mostly gone. The penalty adds `slope + t · second` to the loss's."""
    low = high = t = first = at_low = at_high = 0.0
    for trial in range(TRIALS):
        now = slope + t * second
        for i in range(len(s)):
            now += s[i] * derivative(loss, r[i] + t * q[i]) * q[i]
        if trial == 0:
            first = now
        if first >= 0.0 or abs(now) <= -SLOPE_LEFT * first:
            return t
        if now < 0.0:
            low, at_low = t, now
        else:
            high, at_high = t, now
        share = min(max(at_low / (at_low - at_high), 0.1), 0.9)  # safeguarded false position
        t = low + share * (high - low) if high else max(3.0 * t, 1.0)
    return low


@summing_kernel
def fit_huber(data: Packed, options: SmallOptions, work: Work, theta: Array) -> int:
    """Improve `theta`, and return the number of steps. The residuals end in `work.lines[0]`."""
    tile, s, size, n = data.tile, data.s, len(theta), len(data.s)
    r, q, per_delta, h = work.lines[0], work.lines[1], work.lines[2], work.lines[3]
    move, move_per_delta, spare = work.moves[0], work.moves[1], work.moves[2]
    vectors, result = work.vectors, work.result
    prepare(data, theta, r, spare)
    delta = first = options.delta or options.ratio * median_size(r, r, 0.0, s, 0.0, work)
    result[STATUS] = LOST
    for step in range(options.max_steps + 1):
        if not delta > COLLAPSE * first:
            result[STATUS] = LOST
            return step
        loss, squares = Huber(-delta, delta), 0.0
        for i in range(n):
            h[i] = s[i] * curvature(loss, r[i])
        clear(work.gram)
        add_tile_gram(tile, h, n, vectors, work.gram)
        for i in range(n):
            psi = derivative(loss, r[i])
            vectors[0, i], vectors[1, i] = s[i] * psi, (s[i] - h[i]) * psi
            squares += s[i] * psi * psi
        clear(work.products)
        add_products(tile, size, vectors, 0, n, work.products, 0)
        weak = factorise(work.gram, options.ridge, spare, work.factor)
        for j in range(size):
            move[j] = -work.products[j, 0] - options.ridge * theta[j] * (j < size - 1)
            move_per_delta[j] = -work.products[j, 1] / delta
        gap = 0.5 * solve(work.factor, move)
        multiply_tile(tile, move, n, q)
        leaving = 0
        for i in range(n):
            leaving += (h[i] > 0.0) & (abs(r[i] + q[i]) > delta)
        guess = delta / options.ratio if options.ratio else delta
        result[DELTA], result[GAP], result[STATUS] = delta, gap, ROUGH
        if gap <= 0.25 * options.tol * squares:
            result[MEDIAN] = median_size(r, q, 0.0, s, guess, work)
            settled = (
                not options.ratio
                or abs(delta - options.ratio * result[MEDIAN]) <= options.threshold_rtol * delta
            )
            if settled and (weak or not leaving):
                result[STATUS] = ROUGH if weak else PROVED
                return step
        if step == options.max_steps:
            break
        for i in range(n):
            q[i] += r[i]
        change = 0.0
        if options.ratio:
            solve(work.factor, move_per_delta)
            multiply_tile(tile, move_per_delta, n, per_delta)
            short = options.ratio * median_size(q, q, 0.0, s, guess, work) - delta
            guess += short / options.ratio
            then = options.ratio * median_size(q, per_delta, short, s, guess, work) - delta - short
            change = short * short / (short - then) if short * (short - then) > 0.0 else short
            change = (
                min(
                    max(delta + change, (delta + short) / SECANT_REACH),
                    (delta + short) * SECANT_REACH,
                )
                - delta
            )
            change *= 1.0 if step < UNDAMPED_STEPS or step % 3 == 2 else 0.5
        slope = second = 0.0
        for j in range(size):
            move[j] += change * move_per_delta[j]
            slope += options.ridge * theta[j] * move[j] * (j < size - 1)
            second += options.ridge * move[j] * move[j] * (j < size - 1)
        multiply_tile(tile, move, n, q)
        delta += change
        t = _step_length(Huber(-delta, delta), s, r, q, slope, second)
        for j in range(size):
            theta[j] += t * move[j]
        for i in range(n):
            r[i] += t * q[i]
    return options.max_steps


def new_work(padded_rows: int, size: int) -> Work:
    """Scratch space for a fit of `size` parameters."""
    lines, (gram, factor) = np.zeros((9, padded_rows)), np.zeros((2, size + SPARE, size + SPARE))
    products, moves = np.zeros((size + SPARE, PANEL_COLUMNS)), np.zeros((3, size))
    return Work(lines[:4], lines[4:7], lines[7:], gram, factor, products, moves, np.zeros(4))


def fit_small(columns: Array, y: Array, s: Array, options: SmallOptions, theta: Array) -> SmallFit:
    size, n = columns.shape
    block = np.zeros((size + SPARE + 2, padded(n)))
    work = new_work(padded(n), size)
    theta = theta.copy()
    block[:size, :n], block[-2, :n], block[-1, :n] = columns, y, s
    steps = fit_huber(Packed(block[:-2], block[-2], block[-1]), options, work, theta)
    delta, _, gap, status = work.result.tolist()
    gap = np.inf if status == LOST else gap
    gradient = work.products[:size, 0]
    gram = work.gram[:size, :size]
    return SmallFit(theta, delta, steps, gap, status == PROVED, work.lines[0, :n], gradient, gram)
