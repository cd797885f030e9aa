"""Fits of rows that lie in the cache, in one compiled call: see `_kernels/small.py`."""

from typing import Any, NamedTuple

import numpy as np

from ..._data.blocks import Shape
from ..._data.design import ROW_COST
from ..._data.inputs import Data
from ..._data.layouts.dense import PANEL_SPEED
from ..._kernels import small as kernels
from ..._kernels.jit import Array
from ..._kernels.panels import SPARE
from ..._kernels.small import DELTA, GAP, LOST, MEDIAN, PROVED, STATUS, Packed, Rule, Work
from ..._kernels.tiles import padded
from ..._kernels.vectors import PANEL_COLUMNS
from ..linalg.hessian import FullHessian
from ..numerics import dot
from ..objective.objective import Objective, Surrogate
from ..objective.penalty import Penalty
from ..objective.residuals import Point, Residuals, Totals
from ..problem import Problem
from ..scale.rule import ScaleRule
from ..stopping import threshold_rtol
from .solver import Settings, Step

_MOST_STEPS = 40  # it nearly always needs under 10
DIGITS_ROWS = 2000  # fits this small are compared digit by digit with other programs' ...
_DIGITS_TOL = 1e-16  # ... so they go on to the square of `tol`, or to this, which costs one step
_WORK_LINES = 9  # the fields of `Work` that are as long as the tile
MOST_COLUMNS = 64  # past these, LAPACK beats the kernel's own factorisation
_MOST_WORK = 400_000  # past this a step costs more than `JointNewton`'s Python calls


def step_work(n: Any, d: int) -> Any:
    """Of one step, in values read: the columns, the residuals and the Gram matrix."""
    return n * (d + ROW_COST + (d + 1) ** 2 // PANEL_SPEED)


def is_small(shape: Shape) -> bool:
    return shape.d <= MOST_COLUMNS and step_work(shape.n, shape.d) <= _MOST_WORK


def kernel_rule(
    rule: ScaleRule, penalty: Penalty, settings: Settings, digits: bool, guess: float = 0.0
) -> Rule:
    tol = min(settings.tol, max(settings.tol**2, _DIGITS_TOL)) if digits else settings.tol
    delta, most = rule.fixed or float(guess), min(settings.max_iter, _MOST_STEPS)
    return Rule(delta, rule.ratio or 0.0, float(penalty.curvature), tol, threshold_rtol(tol), most)


def work_for(rows: int, size: int, lines: Array | None = None) -> Work:
    """Scratch space for `size` parameters, in any `lines` that are given."""
    lines = np.zeros((_WORK_LINES, padded(rows))) if lines is None else lines
    gram, factor = np.zeros((2, size + SPARE, size + SPARE))
    products, moves = np.zeros((size + SPARE, PANEL_COLUMNS)), np.zeros((3, size))
    return Work(lines[:4], lines[4:7], lines[7:], gram, factor, products, moves, np.zeros(4))


class SmallFit(NamedTuple):
    theta: Array
    delta: float
    steps: int
    work: Work

    @property
    def lost(self) -> bool:
        return bool(self.work.result[STATUS] == LOST)


class SmallProblem(NamedTuple):
    """Rows packed about a centre. The kernels' intercept is the fit there, less `level`."""

    packed: Packed
    centre: Array
    level: float
    scratch: Array  # for one `fit` at a time

    @classmethod
    def of(cls, data: Data, centre: Array, intercept: bool) -> "SmallProblem":
        X, y, weights = data
        n, d, centre = X.n, X.d, centre * intercept
        # The allocator keeps one block for the next fit, where it would return several to the OS.
        block = np.zeros((d + 1 + SPARE + 2 + _WORK_LINES, padded(n)))
        tile, lines = block[: d + 1 + SPARE], block[d + 1 + SPARE :]
        np.subtract(X.toarray().T, centre[:, None], out=tile[:d, :n])
        tile[d] = intercept
        live = y if weights is None else y[weights > 0]
        level = float(np.partition(live, len(live) // 2)[len(live) // 2]) * intercept
        lines[0, :n] = y - level
        lines[1, :n] = 1 / n if weights is None else weights / weights.sum()
        return cls(Packed(tile, lines[0], lines[1]), centre, level, lines[2:])

    def extents(self) -> Array:
        """A bound on each column's magnitudes."""
        return np.abs(self.packed.tile[: len(self.centre)]).max(axis=1) + np.abs(self.centre)

    def centred(self, theta: Array) -> Array:
        return np.append(theta[:-1], theta[-1] - self.level + dot(self.centre, theta[:-1]))

    def uncentred(self, theta: Array) -> Array:
        return np.append(theta[:-1], theta[-1] - dot(self.centre, theta[:-1]) + self.level)

    def fit(self, rule: Rule, start: Array | None = None) -> SmallFit:
        theta = np.zeros(len(self.centre) + 1) if start is None else self.centred(start)
        work = work_for(len(self.packed.s), len(theta), self.scratch)
        steps = kernels.fit_huber(self.packed, rule, work, theta)
        theta[:-1] *= work.moves[2, :-1] > 0  # constant columns
        theta = start if start is not None and not steps else self.uncentred(theta)
        return SmallFit(theta, float(work.result[DELTA]), steps, work)

    def as_step(self, problem: Problem, fit: SmallFit, objective: Objective) -> Step:
        """Of a fit to all of the problem's rows. No further step of this kind would help."""
        work, s, size = fit.work, self.packed.s, len(fit.theta)
        r = work.lines[0]
        psi = np.minimum(np.maximum(r, -fit.delta), fit.delta)
        squares, products = dot(s, psi * psi), dot(s, psi * r)
        totals = Totals(products - squares / 2, squares, products, dot(s, psi != r))
        proved = work.result[STATUS] == PROVED
        residuals = Residuals(problem, fit.theta, float(work.result[MEDIAN]) if proved else None)
        gap, gradient = float(work.result[GAP]), work.products[:size, 0].copy()
        gradient[:-1] += self.centre * gradient[-1]
        model = None
        if proved and problem.fit_intercept:
            model = Surrogate(
                fit.theta, gradient, FullHessian.of(work.gram[:size, :size], self.centre)
            )
        point, bound = Point(fit.theta, totals, residuals), gap if proved else np.inf
        return Step(objective, point, fit.steps, gap, bound, stalled=True, model=model)
