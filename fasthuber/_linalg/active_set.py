"""Minimise a quadratic plus a penalty with kinks at 0, by an active-set method.

The method guesses the coefficients' signs, solves the linear system for those signs, and drops
(sets to 0) the coefficients that change sign, as in the feature-sign search of Lee and others
(2006). Dropping all at once is quick, but can raise the objective. If it does, a direct system
tries again with one coefficient at a time, and an iterative system with more damping, which is a
ridge on the move.

A gain is a decrease of the objective. Once the total gain exceeds `Accuracy.exact_below`, this
Newton step won't be the last, so the solve may be rough: it ends as soon as progress is slow.
"""

from typing import NamedTuple

import numpy as np

from .._kernels.arrays import Array, dot
from .system import Accuracy, System


class _Effort(NamedTuple):
    guesses: int  # the number of guesses of the signs
    drops: int  # rounds of dropping columns, for one guess
    damping: float  # the damping of the first guess
    least_gain: float  # A rough solve ends when one guess gains this share of the total.


# A direct solve costs little beside the Hessian, so it may be repeated often.
_DIRECT = _Effort(guesses=100, drops=20, damping=0.0, least_gain=1e-4)
# Iterative solves get less effort, because each costs passes over X.
_ITERATIVE = _Effort(guesses=30, drops=2, damping=1e-3, least_gain=1.0)
# For one guess of the signs, at most this many columns are dropped one at a time.
_SINGLE_DROPS = 200
# The damping is multiplied by this after a failed guess, and divided by it after a success.
_DAMPING_STEP = 30
_LEAST_RETRY_DAMPING = 1e-4  # Less damping than this would not change a failed step.
_MOST_DAMPING = 1e12  # More damping than this leaves no move at all.
_LEAST_ENTERING = 64  # In one guess the active set may double, or gain this many columns.
# Where columns are dropped one at a time, this many times fewer enter, since each drop is a solve.
_FEWER_ENTERING = 16
# A step that loses less than this share of the goal may be a gain that rounding hides.
_ROUNDING_LOSS = 1e-6


def minimise_with_kinks(
    system: System, w: Array, gradient: Array, accuracy: Accuracy
) -> tuple[Array, Array]:
    """Return the move from `w` to the minimum, and the quadratic's gradient after that move."""
    effort = _DIRECT if system.exact else _ITERATIVE
    penalty = system.penalty
    current = w
    gained = 0.0
    damping = effort.damping
    one_at_a_time = False
    for _ in range(effort.guesses):
        gap = penalty.gap(current, gradient, system.convexity)
        if gap <= accuracy.of_subproblem or damping > _MOST_DAMPING:
            break
        rest = accuracy._replace(exact_below=accuracy.exact_below - gained)
        signs = _guess_signs(system, current, gradient, one_at_a_time)
        drops = _SINGLE_DROPS if one_at_a_time else effort.drops
        move = _solve_signs(system, current, gradient, signs, damping, rest, drops, one_at_a_time)
        product = system.matvec(move)
        gain = -dot(move, gradient + product / 2) - penalty.difference(current, move)
        if gain <= -_ROUNDING_LOSS * accuracy.goal:
            # The objective rose, so discard the move and try a more careful one.
            if one_at_a_time or not system.exact:
                damping = max(damping * _DAMPING_STEP, _LEAST_RETRY_DAMPING)
            one_at_a_time = system.exact
            continue
        current = current + move
        gradient = gradient + product
        gained = gained + max(gain, 0.0)
        damping /= _DAMPING_STEP
        if gained > accuracy.exact_below and gain <= effort.least_gain * gained:
            break
    return current - w, gradient


def _guess_signs(system: System, w: Array, gradient: Array, one_at_a_time: bool) -> Array:
    """Keep the signs of `w`, and add the columns that most violate their optimality condition."""
    violation = system.penalty.violation(gradient)
    entering = np.flatnonzero((w == 0) & (violation > 0) & system.usable)
    room = max(_LEAST_ENTERING, int(np.count_nonzero(w))) // (
        _FEWER_ENTERING if one_at_a_time else 1
    )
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
    one_at_a_time: bool,
) -> Array:
    """Find a move from `w` after which each coefficient has its sign in `signs`, or is 0.

    Coefficients that cross 0 are held there, and the rest are solved again, up to `drops` times.
    """
    total = np.zeros_like(w)
    free = signs != 0
    subsystem = system.subsystem(np.flatnonzero(free))
    if subsystem:
        # The columns are few enough for a direct system, so minimise over them alone.
        finer = accuracy._replace(goal=accuracy.of_solve)
        total[free] = minimise_with_kinks(subsystem, w[free], gradient[free], finer)[0]
        return total
    for drops_left in range(drops, -1, -1):
        trial = w + total
        rhs = -gradient - system.penalty.gradient(trial, signs)
        rhs = (rhs - damping * system.damping_units * total) * free
        move, product = system.solve(rhs, free, damping, accuracy)
        crossed = (trial + move) * signs < 0
        if one_at_a_time and crossed.any():
            # Stop where the first coefficient reaches 0, and drop only that one.
            lengths = -trial[crossed] / move[crossed]
            crossed[np.flatnonzero(crossed)[lengths != lengths.min()]] = False
            move, product = move * lengths.min(), product * lengths.min()
        overshoot = (trial + move) * crossed
        total = np.where(crossed, -w, total + move)
        if not (drops_left and crossed.any()):
            break
        gradient = gradient + product
        free = free & ~crossed
        if not one_at_a_time:
            gradient -= system.matvec(overshoot)
    return total
