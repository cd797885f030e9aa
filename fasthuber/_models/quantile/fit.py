"""Fit a quantile. On tall data, only the rows near it are solved (Portnoy and Koenker, 1997).

A fit to a sample shows which rows lie surely above or below. Each of those two sets becomes one
row, at its mean. By Jensen's inequality that can only lower the objective, and it changes nothing
while every row stays on its side. So the smaller problem's duality gap holds for the whole.
"""

from functools import partial
from typing import Any

import numpy as np

from ..._data.blocks import Block, RowState, join
from ..._data.inputs import Data
from ..._data.layouts.dense import dense_design
from ..._kernels.arrays import Array, frozen
from ..._linalg.direct import SUM_ROUNDING, DirectSystem
from ..._linalg.penalty import Penalty
from ..._solvers import select
from ..._solvers.history import History
from ..._solvers.problem import Problem
from ..._solvers.scale.smoothing import Smoothing
from ..._solvers.solve import solve
from ..._solvers.state import State
from ..._solvers.task import Guess, Task
from ..fit import Report
from .band import Band, band_about, rows_hessian

# The sample is fitted to this `tol`, which is well within its own sampling error.
_SAMPLE_TOL = 1e-3
_LEAST_ROWS = 10_000  # With fewer, the fit of a sample takes as long as that of all rows.
# A row within this many standard errors of the sample's fit may yet change sides.
_BAND_ERRORS = 3.5
_TAIL_ROWS = 10  # For each column, the sample needs this many rows beyond the quantile.
# If the sample and the band would hold a larger share of the rows, all rows are solved.
_WORTHWHILE = 0.4
_ROUNDS = 6  # Rows that changed sides are added at most this often, and then all rows are solved.
# A round gets twice the usual steps. Missing rows can make the smaller problem very hard.
_ROUND_STEPS = 40
# When rows are added, the threshold is raised by this factor, so that they can move the fit.
_THRESHOLD_RISE = 8.0
# From the sample's fit to the last, the median nonzero residual seldom falls below this share.
_SIZE_MARGIN = 0.8
# The median nonzero residual is only the unit of `tol`, so this relative accuracy is enough.
_SIZE_RTOL = 0.02
_WINDOW = 2.0  # The search for that median starts within this factor of its guess.


def _solve(task: Task, history: History, start: Guess | None) -> State:
    return solve(task, start or Guess(task.problem.constant_fit(), near=False), history)


def _on(task: Task, data: Data, tol: float, size: float = 0.0) -> Task:
    """Pose the same task on other rows. `size` stands in for the median nonzero residual."""
    assert isinstance(task.rule, Smoothing)
    problem = task.problem.on_rows(data, large=task.problem.blocks.compiled)
    rule = Smoothing(task.rule.quantile, tol, size)
    return task._replace(problem=problem, rule=rule, options=task.options._replace(tol=tol))


def _split(block: Block, _state: Any, theta: Array, band: Band, tie: float) -> Any:
    """Give each row a side: 1 or −1 if its residual is beyond the band, and 0 if it is near."""
    r = block.residuals(theta)
    roots = np.sqrt(block.X.projected_norms(band.basis))
    sides = (r > band.high * roots + tie).astype(np.int8) - (r < band.low * roots - tie)
    return None, sides


def _reduce(block: Block, sides: Array) -> Any:
    """Return the near rows, and for each side the other rows' sums of X, weights and y."""
    near = np.flatnonzero((sides == 0) & (block.weights > 0))
    shares = [block.weights * (sides == side) for side in (-1, 1)]
    sums = np.array([np.append(block.X.rmatvec(s), np.einsum("i,i", s, block.y)) for s in shares])
    return [block.data.take(near)] if len(near) else [], sums


def _verify(block: Block, sides: Array, theta: Array, tie: float, *window: float) -> Any:
    """Count the rows that have crossed the fit, and mark them as near. Also return a histogram of
    the absolute residuals that are not ties.
    """
    r = block.residuals(theta)
    crossed = (r * sides < 0) & (block.weights > 0)
    sizes = block.kernels.distribution(np.abs(r), block.weights * (np.abs(r) > tie), *window)
    return (int(np.count_nonzero(crossed)), sizes), sides * ~crossed


def _on_span(problem: Problem, near: Data, means: Array) -> Array:
    """Remove from the mean rows what rounding has put outside the span of the near rows.

    Otherwise collinear columns would differ in those rows, and get huge coefficients.
    """
    hessian = rows_hessian(problem, near)
    varies, sizes = hessian.varies, np.sqrt(hessian.diagonal + hessian.mean**2)
    null = DirectSystem(hessian, Penalty(), varies).null
    null = np.hstack([null, np.eye(len(sizes))[:, ~varies & (sizes > 0)]])
    if not null.size:
        return means
    sizes[sizes == 0] = 1.0
    null, origin = np.linalg.qr(null * sizes[:, None])[0], near.X[0:1].toarray()
    off = (means - origin * problem.fit_intercept) / sizes @ null
    left, values, right = np.linalg.svd(off, full_matrices=False)
    return means - (left * values * (values <= SUM_ROUNDING)) @ right @ null.T * sizes


def _reduced(problem: Problem, sides: RowState) -> Data:
    """Build the smaller problem's rows: the near ones, and a weighted mean row for each side."""
    pieces, sums = problem.scan(_reduce, state=sides)
    near, sums = join(pieces), sums[sums[:, -2] > 0]
    if not len(sums):
        return near
    means = sums / sums[:, -2:-1]
    X = dense_design(_on_span(problem, near, means[:, :-2].copy()))
    return join([near, Data(X, frozen(means[:, -1].copy()), frozen(sums[:, -2].copy()))])


def _sizes(task: Task) -> tuple[int, float] | None:
    """Choose the sample's rows and the band's share on each side, so that they cost about the same.

    Return None if solving all rows is as quick.
    """
    assert isinstance(task.rule, Smoothing)
    n, p, quantile = task.problem.count, task.problem.d + 1, task.rule.quantile
    error = _BAND_ERRORS * (p * quantile * (1 - quantile)) ** 0.5
    rows = int(max((n * error) ** (2 / 3), _TAIL_ROWS * p / min(quantile, 1 - quantile)))
    share = error / rows**0.5
    serves = select.is_narrow(task) and rows / n + 2 * share <= _WORTHWHILE and n >= _LEAST_ROWS
    return (rows, share) if serves else None


def fit_quantile(task: Task, report: Report = None) -> State:
    problem, tol, sizes = task.problem, task.options.tol, _sizes(task)
    history = History(problem, report)
    if not sizes:
        return _solve(task, history, None)

    # A fit to a sample gives the band.
    problem.blocks.check()
    sample = problem.blocks.sample(sizes[0], task.options.seed | 1)
    first = _on(task, sample, max(tol, _SAMPLE_TOL))
    found = _solve(first, History(first.problem), None)
    theta, band = band_about(task, sample, found, sizes[1])
    sides = problem.scan_map(_split, theta, band, found.delta)[1]
    size = _SIZE_MARGIN * (found.unit / found.delta)
    guess = Guess(theta, found.delta, near=False)

    # Solve the smaller problem, and add to it the rows that have crossed the fit, until none has.
    for _ in range(_ROUNDS):
        reduced = _on(task, _reduced(problem, sides), tol, size)
        most = min(history.iterations + _ROUND_STEPS, task.options.max_iter)
        found = _solve(
            reduced._replace(options=reduced.options._replace(max_iter=most)), history, guess
        )
        verify = partial(problem.scan_map, _verify, found.theta, found.delta, state=sides)
        (crossed, histogram), sides = verify(size / _WINDOW, size * _WINDOW)
        # An unconverged fit may be anywhere, as when a mean row has come to lie on it.
        if found.converged or (not crossed and history.iterations >= task.options.max_iter):
            guess = Guess(found.theta, _THRESHOLD_RISE * found.delta, near=False)
        if crossed > _WORTHWHILE * problem.count or not (crossed or found.converged):
            break
        if not crossed:  # The gap was measured against `size`, which must not be too large.
            actual = histogram.median(lambda *window, v=verify: v(*window)[0][1], _SIZE_RTOL)
            if actual >= size:
                return found
            if not (size := _SIZE_MARGIN * actual):
                break
    return _solve(task, history, guess)
