"""The minimum of a quadratic plus a penalty with kinks at 0, by an active-set method.

It guesses the signs, solves for those, and drops the columns that cross zero. Dropping them all at
once is quick, but may fail. With direct solves they are then dropped one at a time, which can't;
with iterative ones, the step is damped.
"""

from typing import NamedTuple

import numpy as np

from .._kernels.arrays import Array, dot
from .system import Accuracy, System


class _Effort(NamedTuple):
    guesses: int  # the number of guesses of the signs
    drops: int  # rounds of dropping columns, for one guess
    damping: float  # at first
    enough: float  # a rough solve ends at a gain of this share of all so far


_DIRECT = _Effort(100, 20, 0.0, 1e-4)
# Iterative solves get less effort, because each costs passes over X.
_ITERATIVE = _Effort(30, 2, 1e-3, 1.0)
# For one guess of the signs, at most this many columns are dropped one at a time.
_SINGLE_DROPS = 200
# The damping rises by this factor after a failure, and falls by it after a success.
_DAMPING_STEP = 30
_FAILED_DAMPING = 1e-4  # Less damping than this would not change a failed step.
_HOPELESS_DAMPING = 1e12  # More damping than this leaves no move at all.
_LEAST_ENTERING = 64  # In one guess the active set may double, or gain this many columns.
# A step that loses less than this share of the goal may be a gain that rounding hides.
_ROUNDING_LOSS = 1e-6


def minimise_with_kinks(
    system: System, w: Array, gradient: Array, accuracy: Accuracy
) -> tuple[Array, Array]:
    """The move from `w`, and the quadratic's gradient after it."""
    effort, penalty = _DIRECT if system.exact else _ITERATIVE, system.penalty
    now, gained, damping, singly = w, 0.0, effort.damping, False
    for _ in range(effort.guesses):
        gap = penalty.gap(now, gradient, system.convexity)
        if gap <= accuracy.goal / 2 or damping > _HOPELESS_DAMPING:
            break
        rest = accuracy._replace(finish=accuracy.finish - gained)
        signs = _guess_signs(system, now, gradient, singly)
        drops = _SINGLE_DROPS if singly else effort.drops
        move = _solve_signs(system, now, gradient, signs, damping, rest, drops, singly)
        product = system.matvec(move)
        gain = -dot(move, gradient + product / 2) - penalty.difference(now, move)
        if gain <= -_ROUNDING_LOSS * accuracy.goal:
            if singly or not system.exact:
                damping = max(damping * _DAMPING_STEP, _FAILED_DAMPING)
            singly = system.exact
            continue
        now, gradient, gained = now + move, gradient + product, gained + max(gain, 0.0)
        damping /= _DAMPING_STEP
        if gained > accuracy.finish and gain <= effort.enough * gained:
            break
    return now - w, gradient


def _guess_signs(system: System, w: Array, gradient: Array, singly: bool) -> Array:
    """Keep the signs of `w`, and add the columns that most violate their KKT condition."""
    violation = system.penalty.violation(gradient)
    entering = np.flatnonzero((w == 0) & (violation > 0) & system.usable)
    room = max(_LEAST_ENTERING, int(np.count_nonzero(w))) // (16 if singly else 1)
    if len(entering) > room:
        curvature = system.hessian.diagonal[entering] + system.penalty.curvature
        strength = violation[entering] / np.sqrt(curvature)
        entering = entering[np.argpartition(strength, -room)[-room:]]
    signs = np.sign(w)
    signs[entering] = -np.sign(gradient[entering])
    return signs


def _solve_signs(
    system: System,
    w: Array,
    gradient: Array,
    signs: Array,
    damping: float,
    accuracy: Accuracy,
    drops: int,
    singly: bool,
) -> Array:
    """A move that keeps to `signs`."""
    total, free = np.zeros_like(w), signs != 0
    subsystem = system.subsystem(np.flatnonzero(free))
    if subsystem:
        finer = accuracy._replace(goal=accuracy.goal / 4)
        total[free] = minimise_with_kinks(subsystem, w[free], gradient[free], finer)[0]
        return total
    for left in range(drops, -1, -1):
        trial = w + total
        rhs = -gradient - system.penalty.gradient(trial, signs)
        rhs = (rhs - damping * system.damping_units * total) * free
        move, product = system.solve(rhs, free, damping, accuracy)
        crossed = (trial + move) * signs < 0
        if singly and crossed.any():
            lengths = -trial[crossed] / move[crossed]
            crossed[crossed] = lengths == lengths.min()
            move, product = move * lengths.min(), product * lengths.min()
        overshoot = (trial + move) * crossed
        total = np.where(crossed, -w, total + move)
        if not (left and crossed.any()):
            break
        gradient, free = gradient + product, free & ~crossed
        if not singly:
            gradient -= system.matvec(overshoot)
    return total
