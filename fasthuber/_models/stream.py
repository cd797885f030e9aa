"""Learn from a stream of chunks, with a state that doesn't grow with their number.

`learn` fits each chunk together with the surrogate, a quadratic that stands in for the loss of the
earlier rows. Rows then settle: their loss is added to the surrogate, and they are dropped. The
threshold follows a weighted histogram of the settled rows' absolute residuals. The details depend
on whether the stream is narrow enough to keep a whole Hessian.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp
from scipy.linalg import solve_triangular

from .._data.blocks import Block, LocalBlocks, join
from .._data.design import Design
from .._data.layouts import dense_design, trusted_csr
from .._data.pool import Pool
from .._data.problem import FLOOR, Problem
from .._kernels.arrays import Array, Weighted, dot, weighted_median
from .._kernels.loss import Loss
from .._linalg.hessian import DiagonalHessian, FullHessian
from .._linalg.subproblem import Subproblem
from .._solvers.loop import Fit
from .._solvers.state import State, Surrogate, evaluate
from .._solvers.task import Guess, Task
from .._solvers.threshold import GAUSSIAN_MAD, FixedThreshold, MedianRule, ScaleRule
from .fit import scale_off_ties
from .levels import level_weights, references, with_references
from .memory import (
    FEW_ROWS,
    GRAM_COLUMNS,
    BorderedHessian,
    Memory,
    Tie,
    binned,
    border_columns,
    count_nonzeros,
    stored_form,
    surrogate_of,
)
from .solve import solve

_MOST_STEPS = 50  # A chunk gets at most this many Newton steps.
# With fewer rows per parameter than this, the fit may still move far, and outliers may become
# inliers.
_YOUNG_ROWS_PER_PARAMETER = 20
# In the threshold's floor, a chunk's targets count as no more than this many thresholds.
_GROSS = 1e4
# A fit's tolerance shrinks with the chunk's share of the stream's weight, down to this share.
_LEAST_SHARE = 1e-9
_SCALE_RTOL = 1e-3  # The running scale is found to this share, like that of `fit`.


class Update(NamedTuple):
    """A stream's state after a chunk, and what the estimator reports of it."""

    memory: Memory
    delta: float
    scale: float  # 0 at the threshold's floor
    floor: float  # the least threshold that is allowed
    # whether the threshold is at its floor although some rows aren't fitted exactly
    lost_scale: bool
    far: bool  # whether the chunks show the fit to be far from the optimum
    steps: int
    tie: Tie | None  # the tie that has just taken the threshold to its floor, if one has


class Stream(NamedTuple):
    """A stream's state as a chunk arrives."""

    memory: Memory
    delta: float  # the threshold, or 0 before the first chunk
    at_floor: bool  # whether the threshold is the least one that is allowed
    problem: Problem  # the rows at hand
    task: Task

    def joined(self, data: Block) -> "Stream":
        """Return the stream with a problem on `data`, weighted by its share of all rows so far."""
        old = self.problem
        memory = self.memory.beside(len(data.y) if data.weights is None else data.weights.sum())
        cap = self.delta / FLOOR if self.at_floor else self.delta * _GROSS
        blocks = LocalBlocks(data, old.blocks.pool)
        problem = Problem(
            blocks, old.fit_intercept, old.pinned, memory.weight, cap if memory.weight else np.inf
        )
        return self._replace(memory=memory, problem=problem)

    @property
    def share(self) -> float:
        """The settled rows' share of the whole weight."""
        return self.memory.weight / self.problem.weight

    @property
    def past(self) -> Surrogate:
        """The settled rows' share of the loss."""
        theta, gradient, hessian = self.memory.past
        return Surrogate(theta, gradient * self.share, stored_form(hessian).scaled(self.share))

    @property
    def abs_residuals(self) -> Weighted:
        """The settled rows' absolute residuals, with their shares of the whole weight."""
        return self.memory.abs_residuals.scaled(self.share)

    def running_rule(self, earlier: Weighted) -> ScaleRule:
        """Return a rule that pools new residuals with `earlier` ones, unless `delta` is fixed."""
        rule = self.task.rule
        return MedianRule(rule.ratio * GAUSSIAN_MAD, earlier) if rule.ratio else rule

    def solve(self, rule: ScaleRule, past: Surrogate, tol: float) -> Fit:
        """Minimise the loss of the rows at hand together with the surrogate `past`."""
        problem, penalty = self.problem, self.task.penalty
        # The tolerance is relative to at least the chunk's share of a typical squared residual.
        typical = 0.0
        if self.share:
            delta = rule.first(problem, past.theta, self.delta)
            typical = min(weighted_median(*self.memory.abs_residuals), delta)
        unit = max(1 - self.share, _LEAST_SHARE) * typical**2
        task = Task(
            rule, penalty, tol=tol, max_iter=_MOST_STEPS, surrogates=(past,), least_unit=unit
        )
        intercept = past.theta[-1] if problem.fit_intercept else 0.0
        theta = np.append(penalty.project(past.theta[:-1]), intercept)
        return solve(problem, task, Guess(theta, self.delta))

    def drift(self, theta: Array) -> tuple[float, Array]:
        """Return how far the settled rows' residuals have moved at `theta`, and half its gradient.

        The measure is the curvature-weighted mean square of the moves, as a share of all rows.
        """
        memory, past = self.memory, self.past
        move = theta - past.theta
        slope = self.share * memory.drift_gradient
        product = past.hessian.matvec(move)
        return max(self.share * memory.drift + dot(move, 2 * slope + product), 0.0), slope + product

    def settled(
        self, data: Block, theta: Array, loss: Loss, gradient: Array, abs_residuals: Weighted
    ) -> Memory:
        """Return the memory with the rows of `data` added to its surrogate and its histogram.

        `gradient` and `abs_residuals` are those of the rows that settled earlier.
        """
        memory, problem = self.memory, self.problem
        blocks = LocalBlocks(data, problem.blocks.pool)
        both = Problem(blocks, problem.fit_intercept, earlier_weight=memory.weight)
        rows = memory.rows + both.count
        # This turns shares of the problem's total weight into shares of the settled rows' weight.
        growth = problem.weight / both.weight

        # Early outliers may yet become inliers, so they keep more of their curvature.
        outlier_curvature = min(1.0, _YOUNG_ROWS_PER_PARAMETER * (problem.d + 1) / rows)
        new = surrogate_of(both, theta, loss, outlier_curvature)
        hessian = new.hessian + stored_form(self.past.hessian).scaled(growth)
        drift, slope = self.drift(theta)

        r = np.abs(data.X.predict(theta[:-1], theta[-1], blocks.pool) - data.y)
        shares = data.weights_or_ones / both.weight
        histogram = binned(abs_residuals.scaled(growth), Weighted(r, shares))
        return replace(
            memory,
            weight=both.weight,
            rows=rows,
            past=Surrogate(theta, new.gradient + growth * gradient, hessian),
            drift=drift * growth,
            drift_gradient=slope * growth,
            abs_residuals=histogram.scaled(1 / histogram.weights.sum()),
            tie=memory.tie and memory.tie.including(data, memory.weight),
            seen=memory.seen + count_nonzeros(data.X, (shares > 0) & (loss.curvature(r) > 0)),
        )

    def update(self, found: Fit, memory: Memory, earlier: Weighted, far: bool = False) -> Update:
        """Report a chunk's fit, with the scale of its residuals and the `earlier` ones together."""
        problem, ratio, theta = self.problem, self.task.rule.ratio, found.theta
        median = found.point.median(_SCALE_RTOL, earlier if len(earlier.values) else None)
        delta, scale, lost_scale, tie = found.delta, median / GAUSSIAN_MAD, False, None
        if ratio:
            delta = problem.floored(ratio * median, theta)
            scale = scale if delta == ratio * median else 0.0
            young = self.memory.rows + problem.count <= _YOUNG_ROWS_PER_PARAMETER * (problem.d + 1)
            lost_scale = not (scale or young or found.point.is_exact_fit())
            # The rule of ties counts shares of the rows at hand alone.
            alone = replace(problem, earlier_weight=0.0)
            if not scale and scale_off_ties(alone, replace(found, at_floor=True)):
                tie = Tie(alone.median_target, 1.0, Weighted(np.empty(0), np.empty(0)))
        floor = problem.floored(0.0, theta)
        return Update(memory, delta, scale, floor, lost_scale, far, found.n_iter, tie)


# Narrow chunks
# -------------
# A row settles as an inlier or as an outlier, and stays one. That is sound only once other rows
# decide its fitted value, so until then it is kept whole in a reserve, and fitted with each chunk.
#
# The surrogate also needs the drift, which is how far the settled rows' residuals have since moved,
# to stay below the threshold. Past that, those rows are discounted, as Huber's loss would discount
# them.

# The reserve takes at most this many bytes, which bounds the size of a stream.
RESERVE_BYTES = 32_000_000
# The first this many rows are all kept, since fewer may hold far more than their share of outliers.
_FIRST_ROWS = 2000
# Below this leverage, about 50 inliers decide a row's fit, and outliers can't outvote them.
_SETTLED_LEVERAGE = 0.02
_FIRST_TOL = 1e-7  # While every row is at hand, the stream is as exact as `fit`.
# Later fits have this tolerance, relative to the chunk's share of the weight, so that errors don't
# add up.
_NARROW_TOL = 1e-5
# This share of the Hessian's diagonal is added to it. Otherwise rounding in the gradient would move
# the fit for ever along a direction with no curvature.
_RIDGE = 1e-12
_TRUSTED = 0.9  # Settled rows keep their whole weight if they deserve more than this share of it.
# Settled rows are forgotten if they deserve less than this share of their weight.
_FORGOTTEN = 0.1
# A chunk discounts the settled rows at most this often. Each discount moves the fit, and may call
# for the next.
_DISCOUNTS = 4
# A drift above this share of the threshold may have inflated the threshold. That of the new rows
# alone then counts if it is lower, but never as less than this share of the stream's.
_STALE = 0.25
_STALE_RTOL = 0.1  # The chunk's own median is needed only to this share.
_ROUNDINGS = 1e3  # A drift of fewer rounding errors than this is no drift.
_SPARSE_SHARE = 0.25  # A reserve with a smaller share of nonzeros is kept as CSR.
_BROKEN = 3.0  # A threshold this many times that of a constant fit has been set by outliers.


def _learn_narrow(stream: Stream, data: Block) -> Update:
    """Fit `data`, which holds the reserve and the new chunk, and settle the rows that are ready."""
    joined = stream.joined(data)
    found = _fit(joined)
    # Discount the settled rows and refit, while the fit has drifted too far from them.
    for _ in range(_DISCOUNTS):
        if (factor := _discount_factor(joined, found)) >= _TRUSTED:
            break
        memory = stream.memory.faded(factor if factor > _FORGOTTEN else 0.0)
        stream = stream._replace(memory=replace(memory, discounted=True))
        joined = stream.joined(data)
        found = _fit(joined)
    # Split the rows into those that wait in the reserve and those that settle.
    data = joined.problem.local
    memory, theta = joined.memory, found.theta
    waiting = _waiting(joined, found, data)
    settling = np.flatnonzero((data.weights_or_ones > 0) & ~waiting)
    if len(settling):
        found = found if memory.weight else _refit_if_scale_inflated(joined, found)
        rows = data if len(settling) == len(data.y) else data.take(settling)
        gradient = joined.past.gradient_at(found.theta)
        memory = joined.settled(
            rows, found.theta, found.objective.loss, gradient, joined.abs_residuals
        )
    else:
        # No row settles, so the surrogate is only expanded about the new fit.
        drift, slope = joined.drift(theta)
        past = memory.past._replace(theta=theta, gradient=memory.past.gradient_at(theta))
        growth = 1 / (joined.share or 1.0)
        memory = replace(memory, past=past, drift=drift * growth, drift_gradient=slope * growth)
    kept = _compact(data.take(np.flatnonzero(waiting))) if waiting.any() else None
    return joined.update(found, replace(memory, reserve=kept), joined.abs_residuals)


def _fit(stream: Stream) -> Fit:
    """Fit the rows at hand, together with the surrogate if any rows have settled."""
    memory = stream.memory
    if not memory.weight:
        task = Task(stream.task.rule, stream.task.penalty, tol=_FIRST_TOL, max_iter=_MOST_STEPS)
        return solve(stream.problem, task)
    past = stream.past
    ridge = DiagonalHessian(0.0, past.hessian.mean, _RIDGE * past.hessian.diagonal)
    rule = stream.running_rule(stream.abs_residuals)
    return stream.solve(rule, past._replace(hessian=past.hessian + ridge), _NARROW_TOL)


def _refit_if_scale_inflated(stream: Stream, found: Fit) -> Fit:
    """Refit at the threshold of a constant fit, if outliers have inflated that of `found`.

    A full reserve makes rows settle while there are few for each column, and outliers can then take
    over.
    """
    task = stream.task
    constant_delta = task.rule.first(stream.problem, found.theta, 0.0)
    if found.delta <= _BROKEN * constant_delta:
        return found
    return _fit(stream._replace(task=task._replace(rule=FixedThreshold(constant_delta))))


def _discount_factor(stream: Stream, found: Fit) -> float:
    """Return the share of their weight that the settled rows deserve.

    It is below 1 where their residuals have typically moved by more than the threshold. After a
    shift their old residuals hold the threshold up, so that of the new rows counts if it is lower.
    """
    drift = stream.drift(found.theta)[0]
    delta = found.delta
    ratio = stream.task.rule.ratio  # the threshold over the median |r|, unless it is fixed
    if ratio and drift > (_STALE * delta) ** 2 * stream.past.hessian.total:
        new_rows_delta = ratio * found.point.median(_STALE_RTOL)
        delta = min(max(new_rows_delta, _STALE * delta), delta)
    allowed = max(delta, _ROUNDINGS * stream.problem.rounding(found.theta)) ** 2
    return allowed * stream.past.hessian.total / drift if drift > 0 else 1.0


def _waiting(stream: Stream, found: Fit, data: Block) -> Array:
    """Mark the rows to keep in the reserve: those of most leverage, as far as there is room."""
    problem, objective = stream.problem, found.objective
    weights = data.weights_or_ones
    if not stream.memory.weight and problem.count <= _FIRST_ROWS:
        return weights > 0  # With at most 1,024 columns, the reserve has room for them all.
    model = found.model
    if not (model and model.hessian.complete):
        new_rows = surrogate_of(problem, found.theta, objective.loss)
        model = new_rows._replace(hessian=new_rows.hessian + stream.past.hessian)
    basis = Subproblem(problem, FullHessian.like(model.hessian), objective.penalty).whitening()
    leverage = weights / problem.weight * data.X.projected_norms(basis)
    rows = np.flatnonzero(leverage > _SETTLED_LEVERAGE)
    waiting = np.zeros(len(weights), bool)
    if len(rows):
        rows = rows[np.argsort(-leverage[rows], kind="stable")]
        waiting[rows[: _room(data, rows)]] = True
    return waiting


def _nonzeros(X: Design) -> Array:
    return np.concatenate([X[part].count(lambda x: x != 0, 1) for part in X.chunks(0)])


def _room(data: Block, rows: Array) -> int:
    """Count how many of these rows the reserve can hold, in whichever layout is smaller."""
    counts = _nonzeros(data.X)[rows]
    # A row's target and weight take 16 bytes. CSR takes 12 more for each value and 4 for the row,
    # and a dense row takes 8 for each column.
    as_csr = np.searchsorted(np.cumsum(12 * counts + 20), RESERVE_BYTES)
    return max(int(as_csr), RESERVE_BYTES // (8 * data.X.d + 16))


def _compact(rows: Block) -> Block:
    """Store the rows as a dense array if that has room and enough nonzeros, and else as CSR."""
    X = rows.X
    has_room = X.n * (8 * X.d + 16) <= RESERVE_BYTES
    if has_room and _nonzeros(X).sum() > _SPARSE_SHARE * X.n * X.d:
        return rows._replace(X=dense_design(X.toarray()))
    sparse = sp.csr_array(X.array(), dtype=np.float64, copy=True)
    sparse.eliminate_zeros()
    sparse.indices, sparse.indptr = sparse.indices.astype(np.int32), sparse.indptr.astype(np.int32)
    return rows._replace(X=trusted_csr(sparse))


# Wide chunks
# -----------
# The surrogate's Hessian is sparse for a table, and otherwise a diagonal. Early chunks of wide data
# overfit, so later residuals count for more in the scale. No rows are discounted or kept, since
# such a Hessian can tell neither their drift nor their leverage.

# A chunk is fitted to this tolerance, which is far below the error of a diagonal Hessian.
_WIDE_TOL = 1e-4
# Only this share of the diagonal counts, since it overstates the curvature of correlated columns.
_DIAGONAL_SHARE = 0.5
# A table's levels get this share of the damping. More would pass their effects on to the slopes,
# and this is still enough to keep a new level from a gross outlier.
_TABLE_DAMPING = 0.03
# A column that fewer rows than this have stored may yet turn out to be as large as most.
_RARE = 64
# The lag is the share of recent chunks' ψ² that their updates removed, where ψ is the loss's
# derivative. Above this lag, the fit counts as far from the optimum. In trials, the objective's
# distance from its minimum, in units of half the mean ψ², was then above 0.4. For a lag below 0.2,
# it was below 0.3.
_FAR = 0.3
_LAG_ROWS = 500  # The lag is averaged over this many rows, since a few say little.
# Until the earlier rows have this share of the weight, any stream is far from its end.
_GROWN = 0.75


def _learn_wide(stream: Stream, chunk: Block) -> Update:
    """Fit the chunk together with the earlier rows' quadratic, and then add it to that."""
    stream = stream.joined(chunk)
    memory, problem, task, share = stream.memory, stream.problem, stream.task, stream.share
    chunk = chunk.on(problem.blocks.compiled)
    live = np.sign(chunk.weights_or_ones)
    seen = memory.seen + chunk.X.presence(live)
    # `share` is the earlier rows' share of the weight. In the histogram of absolute residuals they
    # get `share**3` of the total, since the chunk has `1 − share`.
    abs_residuals = memory.abs_residuals.scaled(share**3 / (1 + share + share**2))
    past, hessian = stream.past, stream.past.hessian
    is_table = len(border_columns(problem.d, problem.shape.factors)) > 0
    damping = _damping(stream, chunk, live, seen) * (_TABLE_DAMPING if is_table else 1.0)
    damping -= 0.0 if is_table else (1 - _DIAGONAL_SHARE) * hessian.diagonal
    extra = DiagonalHessian(0.0, hessian.mean, damping)
    past = past._replace(hessian=hessian + extra if share else extra)
    rule = stream.running_rule(abs_residuals) if share else task.rule
    # The first chunk starts from a constant fit.
    if not share:
        past = past._replace(theta=np.append(np.zeros(problem.d), problem.median_target))
        stream = stream._replace(delta=0.0)
    objective = rule.objective(rule.first(problem, past.theta, stream.delta), task.penalty)
    before = evaluate(problem, past.theta, objective.loss, rule.expected_median(objective.delta))
    if share:  # Estimate the scale before updating, since in-sample residuals understate it.
        rule.apply(problem, unfitted := State(objective, before), _WIDE_TOL**0.5)
        rule = FixedThreshold(unfitted.implied_delta)
    found = stream.solve(rule, past, _WIDE_TOL)
    # Update the lag. A chunk that was already fitted exactly divides by infinity, and isn't
    # counted.
    gain = 1 - found.point.totals.squares / (before.totals.squares or np.inf)
    is_informative = (
        share > _GROWN and before.totals.squares > problem.floored(0.0, past.theta) ** 2
    )
    rate = min(problem.count / _LAG_ROWS, 1.0)
    lag = memory.lag + rate * ((gain if is_informative else 0.0) - memory.lag)
    # An exact Hessian lets later chunks undo the damping. With any other, that could diverge.
    is_exact = is_table and not (isinstance(hessian, BorderedHessian) and hessian.loose.any())
    gradient = (stream.past if is_exact else past).gradient_at(found.theta)
    memory = stream.settled(chunk, found.theta, found.objective.loss, gradient, abs_residuals)
    return stream.update(found, replace(memory, lag=lag), abs_residuals, lag > _FAR)


def _damping(stream: Stream, chunk: Block, live: Array, seen: Array) -> Array:
    """Return the curvature that one more row would add to each column.

    Without it, a new column would fit any residual. `live` is 1 for the rows that have weight, and
    `seen` counts the rows that have stored each column.
    """
    X = chunk.X
    known = stream.memory.past.hessian.diagonal > 0
    squares = DiagonalHessian.squares(X.gram_diagonal(stream.problem.centre, live))[:-1]
    squares = squares / np.maximum(X.presence(live), 1)
    usual = np.median(squares[squares > 0]) if squares.any() else 0.0
    is_rare = (seen < _RARE) & ((squares > 0) | known)
    # A rare column counts as at least of the usual size, halved for each row after its first.
    squares = np.maximum(squares, is_rare * usual * 0.5 ** np.minimum(seen - 1, _RARE))
    return squares * (1 - stream.share) / live.sum()


# One chunk
# ---------


def _learn(stream: Stream) -> Update:
    """Fit a chunk together with the reserve, at the threshold of any tie of most targets."""
    memory, ratio, chunk = stream.memory, stream.task.rule.ratio, stream.problem.local
    chunk = join([memory.reserve, chunk]) if memory.reserve else chunk
    # While all rows are at hand, they decide afresh whether ties set the scale.
    tie = memory.tie if memory.weight and ratio else None
    learn_rows = _learn_narrow if chunk.X.d <= GRAM_COLUMNS else _learn_wide
    if tie is None or tie.including(chunk, memory.weight).share <= 0.5:
        update = learn_rows(stream._replace(memory=replace(memory, reserve=None, tie=None)), chunk)
        if not (tie := update.tie):
            return update
    assert ratio
    median = weighted_median(*tie.including(chunk, memory.weight).abs_residuals)
    task = stream.task._replace(rule=FixedThreshold(ratio * median))
    memory = replace(memory, reserve=None, tie=tie)
    update = learn_rows(Stream(memory, ratio * median, False, stream.problem, task), chunk)
    return update._replace(scale=median / GAUSSIAN_MAD)


def learn(stream: Stream, earlier_weights: Array) -> tuple[Update, Array, Array]:
    """Learn from the stream's chunk, some row of which must have weight.

    `earlier_weights` are the `level_weights` of the earlier rows. Return the update, the
    coefficients with their reference levels at 0, and the levels' weights in all rows so far.
    """
    problem, penalty = stream.problem, stream.task.penalty
    weights = earlier_weights + (level_weights(problem) if problem.shape.factors else 0.0)
    factors = () if penalty.shrinks else problem.shape.factors  # These get a reference level.
    if not penalty.smooth:  # Under a constraint, the choice of reference changes the fit.
        pinned = references(factors, weights, problem.fit_intercept)
        stream = stream._replace(problem=problem.with_pinned(pinned))
    update = _learn(stream)
    theta = with_references(update.memory.past.theta, factors, weights, problem.fit_intercept)
    return update, theta, weights


# Storing a stream
# ----------------
# A pickle must give no row away. So the rows of the reserve settle. And a column that few rows
# share loses its products with the other columns, since those are the sums of just these rows. The
# other columns keep the curvature that it doesn't explain (the Schur complement), so those rows
# gain no weight.

_KEPT = 0.01  # This share of what hidden columns explain is kept, so that no curvature falls to 0.
# With this share of the rows in levels that were hidden twice, slopes can be many errors off.
_OFTEN_HIDDEN = 0.2


def without_rows(memory: Memory, delta: float, ridge: float, factors: tuple[range, ...]) -> Memory:
    """Return a memory that holds no row. `delta` is the stream's threshold."""
    if reserve := memory.reserve:
        rule, theta = FixedThreshold(delta), memory.past.theta
        reserve = reserve._replace(
            X=replace(reserve.X, factors=factors if reserve.X.is_sparse else ())
        )
        problem, memory = Problem(LocalBlocks(reserve, Pool()), True), replace(memory, reserve=None)
        stream = Stream(memory, rule.fixed, False, problem, Task(rule)).joined(reserve)
        loss, gradient = rule.loss(rule.fixed), stream.past.gradient
        memory = stream.settled(reserve, theta, loss, gradient, stream.abs_residuals)

    hessian, hidden = memory.past.hessian, _telling_columns(memory.seen, factors)
    if isinstance(hessian, FullHessian):
        hessian = _whole_without(hessian, hidden, ridge)
    elif isinstance(hessian, BorderedHessian):
        hessian = _bordered_without(hessian.coarsened(), hidden, ridge)
    else:
        return memory
    # The products of a hidden column will hold only later rows, so its count starts again.
    return replace(memory, past=memory.past._replace(hessian=hessian), seen=memory.seen * ~hidden)


def was_stored_too_often(memory: Memory) -> bool:
    """Whether repeated pickles have cost a wide table's levels the products that its slopes need.

    A level with enough rows is hidden only if it was hidden before, which began its count again.
    """
    hessian = memory.past.hessian
    if not isinstance(hessian, BorderedHessian):
        return False
    rows = memory.rows * hessian.total * hessian.mean
    rows[hessian.columns] = 0.0
    return bool(rows[(rows > FEW_ROWS) & (memory.seen == 0)].sum() > _OFTEN_HIDDEN * memory.rows)


def _whole_without(hessian: FullHessian, hidden: Array, ridge: float) -> FullHessian:
    scatter = hessian.scatter * ~hidden * ~hidden[:, None]
    if len(rare := np.flatnonzero(hidden & (hessian.diagonal > 0))):
        own = hessian.scatter[np.ix_(rare, rare)] + np.diag(ridge + _KEPT * hessian.diagonal[rare])
        cross = solve_triangular(
            np.linalg.cholesky(own), hessian.scatter[rare] * ~hidden, lower=True
        )
        scatter -= cross.T @ cross
        scatter[rare, rare] = hessian.diagonal[rare]
    return replace(hessian, diagonal=scatter.diagonal(), scatter=scatter)


def _bordered_without(hessian: BorderedHessian, hidden: Array, ridge: float) -> BorderedHessian:
    columns, diagonal = hessian.columns, hessian.diagonal.copy()
    border = hessian.border * ~hidden[columns]
    rare = np.setdiff1d(np.flatnonzero(hidden & (diagonal > 0)), columns)
    border[columns] -= border[rare].T / (ridge + (1 + _KEPT) * diagonal[rare]) @ border[rare]
    border[hidden] = 0.0
    own = columns, np.arange(len(columns))
    border[own] = diagonal[columns] = np.where(hidden[columns], diagonal[columns], border[own])
    return replace(hessian, diagonal=diagonal, border=border)


def _telling_columns(counts: Array, factors: tuple[range, ...]) -> Array:
    """Mark the columns of few rows.

    A factor's levels add up to all rows, so the sums of its marked levels follow from the others'.
    If those still hold few rows together, its next smallest level is marked too.
    """
    hidden = counts < FEW_ROWS
    for factor in factors:
        own, marked = counts[factor.start : factor.stop], hidden[factor.start : factor.stop]
        if 0 < own[marked].sum() < FEW_ROWS and not marked.all():
            marked[np.argmin(np.where(marked, np.inf, own))] = True
    return hidden
