"""The minimum of a quadratic plus an L1 penalty on wide sparse data, by coordinate descent.

It runs on a working set of columns, which doubles until no other column violates its optimality
condition, and every few epochs it tries Anderson's extrapolation. Both ideas are those of celer and
skglm (Massias and others, 2018; Bertrand and Massias, 2021). The working set's columns are copied.
"""

from typing import Any, NamedTuple

import numpy as np
import scipy.sparse as sp

from .._data.blocks import Block
from .._kernels.arrays import Array, dot
from .._kernels.backend import compiled_kernels
from .matrix_free import MatrixFreeHessian
from .system import Accuracy, System

# At least this many columns may enter a working set, since each set costs a pass.
_LEAST_COLUMNS = 200
_MOST_SETS = 12  # Each doubles the last, so these are enough for 400,000 columns.
_HISTORY = 5  # Anderson's extrapolation combines this many epochs.
# Past this many epochs, the columns are so nearly collinear that the active-set method wins.
_MOST_EPOCHS = 1500
_ROUGH = 0.02  # A rough solve ends when an epoch gains this share of the mean epoch's gain.
_ROUGH_SET = 0.05  # It takes no larger set once the columns outside could add only this share.


def suits_coordinates(hessian: MatrixFreeHessian) -> bool:
    """Say whether coordinate descent applies: it needs a compiled job on sparse X in memory."""
    blocks = hessian.rows.problem.blocks
    is_sparse = bool(blocks.local and blocks.local.X.is_sparse and not blocks.local.X.mapped)
    return is_sparse and blocks.compiled and not hessian.others


class WorkingSet(NamedTuple):
    columns: Array
    matrix: Any  # a copy of them, as CSC


def _curvatures(block: Block, state: Any) -> list[Array]:
    return [block.weights * state.h]


class CoordinateDescent:
    def __init__(
        self, system: System, hessian: MatrixFreeHessian, earlier: WorkingSet | None
    ) -> None:
        """The `earlier` step's working set is kept if it holds all the columns that are wanted."""
        self._system, self._hessian, self.working_set = system, hessian, earlier
        problem, curvatures = hessian.rows
        self._roots = np.sqrt(np.concatenate(problem.sum(_curvatures, state=curvatures)))

    def minimise(self, w: Array, gradient: Array, accuracy: Accuracy) -> tuple[Array, Array, bool]:
        """The move from `w`, the quadratic's gradient after it, and whether that is accurate
        enough.
        """
        system, penalty, now, gained = self._system, self._system.penalty, w, 0.0
        for attempt in range(_MOST_SETS):
            outside = np.flatnonzero((penalty.violation(gradient) > 0) & (now == 0) & system.usable)
            gains = penalty.violation(gradient[outside]) ** 2 / (
                2 * self._hessian.diagonal[outside]
            )
            if attempt and gained > accuracy.exact_below and gains.sum() <= _ROUGH_SET * gained:
                return now - w, gradient, True
            columns, matrix = self._choose(np.flatnonzero(now), outside, gains)
            move = np.zeros(len(w))
            own, finished = self._descend(
                columns,
                matrix,
                now[columns],
                gradient[columns],
                accuracy._replace(exact_below=accuracy.exact_below - gained),
            )
            move[columns] = own - now[columns]
            product = system.matvec(move)
            gained -= dot(move, gradient + product / 2) + penalty.difference(
                now[columns], move[columns]
            )
            now, gradient = now + move, gradient + product
            if not finished:
                break
            if (
                gained <= accuracy.exact_below
                and penalty.gap(now, gradient, system.convexity) <= accuracy.of_subproblem
            ):
                return now - w, gradient, True
        return now - w, gradient, False

    def _choose(self, active: Array, violators: Array, gains: Array) -> WorkingSet:
        room = max(len(active), _LEAST_COLUMNS)
        if len(violators) > room:
            violators = violators[np.argpartition(gains, -room)[-room:]]
        wanted, kept = np.append(active, violators), self.working_set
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

    def _copy(self, columns: Array) -> Any:
        local = self._hessian.rows.problem.blocks.local
        assert local
        return sp.csc_array(local.X.columns(columns).array(), dtype=np.float64)

    def _descend(
        self, columns: Array, matrix: Any, w: Array, gradient: Array, accuracy: Accuracy
    ) -> tuple[Array, bool]:
        """The best coefficients for these columns, and whether it got as near as was asked."""
        hessian, system, kernels = self._hessian, self._system, compiled_kernels().coordinates
        usable, diagonal = system.usable[columns], hessian.diagonal[columns]
        V = kernels.WeightedColumns(
            matrix.data * self._roots.take(matrix.indices),
            matrix.indices.view(f"u{matrix.indices.itemsize}"),
            matrix.indptr,
            hessian.mean[columns] * hessian.total**0.5,
            gradient,
            np.divide(1, diagonal, out=np.zeros(len(w)), where=usable),
        )
        # A step's square, times its curvature, adds at most this much to the duality gap.
        weight = float(np.max(diagonal / system.convexity[columns], initial=0.0)) / 2

        def objective(line: Array) -> float:
            move, fitted = line[: len(w)] - w, line[len(w) :]
            return (
                dot(gradient, move)
                + (dot(fitted, fitted) / 2 - fitted[-1] ** 2)
                + system.penalty.difference(w, move)
            )

        # Each line holds the coefficients, and then `fitted`.
        lines = np.zeros((_HISTORY + 1, len(w) + len(self._roots) + 1))
        line, gained = np.append(w, lines[0, len(w) :]), 0.0
        for epoch in range(_MOST_EPOCHS):
            lines[epoch % _HISTORY] = line
            squares = kernels.run_epoch(V, system.penalty.prox, line[: len(w)], line[len(w) :])
            gained += squares / 2
            is_rough = (
                gained > accuracy.exact_below and (epoch + 1) * squares / 2 <= _ROUGH * gained
            )
            if is_rough or squares * weight <= accuracy.of_inner_solve:
                return line[: len(w)], True
            if epoch % _HISTORY == _HISTORY - 1:
                lines[-1] = line
                extrapolated = _anderson(lines, len(w), diagonal)
                is_feasible = not system.penalty.positive or extrapolated[: len(w)].min() >= 0
                if is_feasible and objective(extrapolated) < objective(line):
                    line = extrapolated
        return line[: len(w)], False


def _anderson(lines: Array, size: int, diagonal: Array) -> Array:
    """The combination of the iterates whose combined step is least. The first `size`
    values count.
    """
    steps = np.diff(lines[:, :size], axis=0)
    shares = np.linalg.lstsq((steps * diagonal) @ steps.T, np.ones(len(steps)))[0]
    return lines[-1] + shares / (shares.sum() or 1.0) @ (lines[1:] - lines[-1])
