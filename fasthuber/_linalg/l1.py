"""Minimise a quadratic plus a penalty that has kinks: L1, or the bound `w ≥ 0`.

A gain is a decrease of the objective. Once the total gain exceeds `Accuracy.exact_below`, this
Newton step won't be the last, so the solve may be rough: it ends as soon as progress is slow.
"""

from typing import NamedTuple

import numpy as np
import scipy.sparse as sp

from .._data.blocks import Block
from .._kernels.arrays import Array, dot
from .._kernels.backend import compiled_kernels
from .direct import Accuracy, System
from .hessian import Curvatures, MatrixFreeHessian

# Active sets
# -----------
# The method guesses the coefficients' signs, solves the linear system for those signs, and drops
# (sets to 0) the coefficients that change sign, as in the feature-sign search of Lee and others
# (2006). Dropping all at once is quick, but can raise the objective. If it does, a direct system
# tries again with one coefficient at a time, and an iterative system with more damping, which is a
# ridge on the move.


class _Effort(NamedTuple):
    guesses: int  # the number of guesses of the signs
    drops: int  # rounds of dropping columns, for one guess
    damping: float  # the damping of the first guess
    least_gain: float  # A rough solve ends when a guess gains at most this share of the total.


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


# Coordinate descent
# ------------------
# The descent runs on a copy of a working set of columns, which doubles until no other column
# violates its optimality condition. An epoch updates each of those columns once, and every few
# epochs Anderson's extrapolation is tried. Both ideas are those of celer and skglm (Massias and
# others, 2018; Bertrand and Massias, 2021).

# At least this many columns may enter a working set, since each set costs a pass.
_LEAST_COLUMNS = 200
# A solve tries at most this many working sets. Each doubles the last, up to 400,000 columns.
_MOST_SETS = 12
# Anderson's extrapolation combines this many epochs, as in Bertrand and Massias's paper.
_ANDERSON_EPOCHS = 5
# Past this many epochs, the columns are so nearly collinear that the active-set method wins.
_MOST_EPOCHS = 1500
# A rough solve leaves a working set when an epoch gains at most this share of the mean epoch's
# gain. The value trades epochs against Newton steps, and doesn't decide the fit's accuracy.
_SLOW_EPOCH_SHARE = 0.02
# A rough solve takes no larger working set once the columns outside it promise at most this share
# of the gain so far. This too affects only the speed.
_OUTSIDE_GAIN_SHARE = 0.05


def suits_coordinates(hessian: MatrixFreeHessian) -> bool:
    """Say whether coordinate descent applies: it needs a compiled job on sparse X in memory."""
    problem = hessian.rows.problem
    is_in_memory = problem.is_local and not problem.local.X.mapped
    return (
        is_in_memory
        and problem.local.X.is_sparse
        and problem.blocks.compiled
        and not hessian.others
    )


class WorkingSet(NamedTuple):
    columns: Array
    matrix: sp.csc_array  # a copy of them


def _curvatures(block: Block, rows: Curvatures) -> list[Array]:
    return [block.weights * rows.h]


class CoordinateDescent:
    def __init__(
        self, system: System, hessian: MatrixFreeHessian, earlier: WorkingSet | None
    ) -> None:
        """The `earlier` step's working set is kept if it holds all the columns that are wanted."""
        self._system, self._hessian, self.working_set = system, hessian, earlier
        problem, curvatures = hessian.rows
        self._root_weights = np.sqrt(np.concatenate(problem.sum(_curvatures, curvatures)))

    def minimise(self, w: Array, gradient: Array, accuracy: Accuracy) -> tuple[Array, Array, bool]:
        """Return the move from `w`, the gradient after it, and whether it is accurate enough."""
        system, penalty = self._system, self._system.penalty
        current = w
        gained = 0.0
        for attempt in range(_MOST_SETS):
            # Find the columns at 0 that should move, and estimate what each would gain alone.
            outside = np.flatnonzero(
                (penalty.violation(gradient) > 0) & (current == 0) & system.usable
            )
            gains = penalty.violation(gradient[outside]) ** 2 / (
                2 * self._hessian.diagonal[outside]
            )
            if (
                attempt
                and gained > accuracy.exact_below
                and gains.sum() <= _OUTSIDE_GAIN_SHARE * gained
            ):
                return current - w, gradient, True
            # Minimise over a working set, and then update the gradient of all columns.
            columns, matrix = self._choose(np.flatnonzero(current), outside, gains)
            move = np.zeros(len(w))
            descended, finished = self._descend(
                columns,
                matrix,
                current[columns],
                gradient[columns],
                accuracy._replace(exact_below=accuracy.exact_below - gained),
            )
            move[columns] = descended - current[columns]
            product = system.matvec(move)
            gained -= dot(move, gradient + product / 2) + penalty.difference(
                current[columns], move[columns]
            )
            current = current + move
            gradient = gradient + product
            if not finished:
                break
            if (
                gained <= accuracy.exact_below
                and penalty.gap(current, gradient, system.convexity) <= accuracy.of_subproblem
            ):
                return current - w, gradient, True
        return current - w, gradient, False

    def _choose(self, active: Array, violators: Array, gains: Array) -> WorkingSet:
        """Choose a working set of the `active` columns and the `violators` of largest gain.

        The last set is extended, which saves copying, unless it has grown too large.
        """
        room = max(len(active), _LEAST_COLUMNS)
        if len(violators) > room:
            violators = violators[np.argpartition(gains, -room)[-room:]]
        wanted = np.append(active, violators)
        kept = self.working_set
        if kept and len(kept.columns) <= 2 * (len(active) + room):
            missing = np.setdiff1d(wanted, kept.columns, assume_unique=True)
            if len(missing):
                self.working_set = WorkingSet(
                    np.append(kept.columns, missing),
                    sp.hstack([kept.matrix, self._copy(missing)], "csc"),
                )
        else:
            self.working_set = WorkingSet(wanted, self._copy(wanted))
        assert self.working_set
        return self.working_set

    def _copy(self, columns: Array) -> sp.csc_array:
        X = self._hessian.rows.problem.local.X
        return sp.csc_array(X.columns(columns).array(), dtype=np.float64)

    def _descend(
        self, columns: Array, matrix: sp.csc_array, w: Array, gradient: Array, accuracy: Accuracy
    ) -> tuple[Array, bool]:
        """Return the best coefficients for `columns`, and whether they are accurate enough.

        The quadratic is `gradient · m + (‖V m‖² − (V.means · m)²) / 2` for a move `m`, where V
        holds the columns with each row scaled by the root of its weight. An iterate is one vector:
        the coefficients, then `V m`, and last `V.means · m`.
        """
        hessian, system = self._hessian, self._system
        kernels = compiled_kernels().coordinates
        usable, diagonal = system.usable[columns], hessian.diagonal[columns]
        V = kernels.WeightedColumns(
            matrix.data * self._root_weights.take(matrix.indices),
            matrix.indices.view(f"u{matrix.indices.itemsize}"),
            matrix.indptr,
            hessian.mean[columns] * hessian.total**0.5,
            gradient,
            np.divide(1, diagonal, out=np.zeros(len(w)), where=usable),
        )
        # A step's square, times its curvature, adds at most this much to the duality gap.
        gap_per_square = float(np.max(diagonal / system.convexity[columns], initial=0.0)) / 2

        def objective(iterate: Array) -> float:
            move, fitted, mean_move = iterate[: len(w)] - w, iterate[len(w) : -1], iterate[-1]
            quadratic = (dot(fitted, fitted) - mean_move**2) / 2
            return dot(gradient, move) + quadratic + system.penalty.difference(w, move)

        iterate = np.append(w, np.zeros(len(self._root_weights) + 1))
        iterates = np.zeros((_ANDERSON_EPOCHS + 1, len(iterate)))  # the latest ones
        gained = 0.0
        for epoch in range(_MOST_EPOCHS):
            iterates[epoch % _ANDERSON_EPOCHS] = iterate
            # The epoch updates `iterate` in place, and returns about twice its gain.
            squares = kernels.run_epoch(
                V, system.penalty.prox, iterate[: len(w)], iterate[len(w) :]
            )
            gained += squares / 2
            is_rough = (
                gained > accuracy.exact_below
                and (epoch + 1) * squares / 2 <= _SLOW_EPOCH_SHARE * gained
            )
            if is_rough or squares * gap_per_square <= accuracy.of_inner_solve:
                return iterate[: len(w)], True
            if epoch % _ANDERSON_EPOCHS == _ANDERSON_EPOCHS - 1:
                iterates[-1] = iterate
                extrapolated = _anderson(iterates, len(w), diagonal)
                is_feasible = not system.penalty.positive or extrapolated[: len(w)].min() >= 0
                if is_feasible and objective(extrapolated) < objective(iterate):
                    iterate = extrapolated
        return iterate[: len(w)], False


def _anderson(iterates: Array, n_coefficients: int, diagonal: Array) -> Array:
    """Return the combination of the `iterates`, with shares that sum to 1, whose step is shortest.

    A step is measured on an iterate's first `n_coefficients` values, weighted by `diagonal`.
    """
    steps = np.diff(iterates[:, :n_coefficients], axis=0)
    shares = np.linalg.lstsq((steps * diagonal) @ steps.T, np.ones(len(steps)))[0]
    shares /= shares.sum() or 1.0
    return iterates[-1] + shares @ (iterates[1:] - iterates[-1])
