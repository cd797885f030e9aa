"""Fit a ridge by a stochastic primal-dual method, with one update for each sampled row.

Each row has a dual value `ν`, and `z = Σ sᵢ νᵢ xᵢ` for the rows' weights `s`. Plain dual coordinate
ascent (SDCA; Shalev-Shwartz and Zhang, 2013) keeps `w = −z / alpha`. It crawls where `alpha` is
faint beside the rows' squared norms, and can't fit an intercept. So a column may get a proximal
term, which is an extra ridge about an anchor of its own:

    w = (pull − z) / (alpha + proximal),    pull = proximal · anchor

The anchors follow `w` many times an epoch, as in PURE-CD (Alacaoglu, Fercoq and Cevher, 2020), so
the terms change the speed and not the answer. Strong terms make the dual values quick, and the
anchors slow, so their strength is adjusted until both make like progress.

The same steps serve Huber's loss and a quantile's exact one. Huber's threshold is found on the way,
from the dual values. A row whose dual value presses on a bound rests for a few epochs, as in
LIBLINEAR's shrinking: of a quantile's rows, that is usually most.
"""

import math

import numpy as np

from .._data.blocks import Block
from .._data.problem import Problem, median
from .._kernels.arrays import Array, Weighted, dot
from .._kernels.loss import Loss, Pinball
from .._linalg.penalty import Penalty, rows_gap
from .._linalg.subproblem import MOST_GRAM_COLUMNS
from .._solvers.first_order import weighted_sum
from .._solvers.state import State
from .._solvers.task import Goal, Patience, Task
from .epochs import CALL_ROWS, Stochastic
from .samplers import RowOrder, Sweeps, sampler_for

# The constants of the steps were tuned on text, one-hots and hashed crosses. The time hardly
# depends on them, except that near an exact fit a relaxation of 1.4 diverges.
_DUAL_RELAXATION = 1.1  # A dual step is this multiple of the best one for its row alone.
_ANCHOR_RELAXATION = 1.5  # A frequent column's anchor moves this many times its way in an epoch.
_MOVES = 8  # It does so in this many moves. A column of fewer rows than that moves once.
_PROXIMAL_SHARE = 1 / 6  # This scales all proximal terms, until `_rebalanced` adjusts them.
# Each row beyond one for each column gives about this share of a row's curvature, as a ridge would.
_CURVATURE_OF_ROWS = 0.3

_RESTING_EPOCHS = 3  # A row rests for at most this many epochs in a row.
_RESTING_MARGIN = 2.0  # It must press on its bound by this many typical errors of the other rows.
_STEP_PASSES = 10  # The residuals cost a pass, so they are computed after at most this much work.
_SEARCH_PASSES = 2  # The loop's own search for the threshold needs the residuals this often.
_FAR_THRESHOLD = 0.03  # A threshold that is further off than this share is moved after each epoch.
# The gap overstates a column's error by its proximal term over the ridge. Where that ratio is above
# this, as for a raw number, the proof first balances the column exactly. It takes at most 256.
_LARGE_RATIO, _MOST_LARGE = 1000, 256
_CALIBRATION_GROWTH = 5  # One failed proof makes the estimate at most this much more cautious.
# Switch to a method with a Hessian if, after 30 epochs, the rate predicts over 400 more. For a
# quantile that method is far dearer, and the first rate says less.
_PATIENCE, _QUANTILE_PATIENCE = Patience(trial=30, budget=400), Patience(trial=150, budget=380)


def _abs_duals(block: Block, duals: Array) -> Weighted:
    return Weighted(np.abs(duals[block.part]), block.weights)


class Sdca(Stochastic):
    name = "sdca"
    bounds_itself = True
    _order: RowOrder

    def __init__(self, problem: Problem, task: Task) -> None:
        super().__init__(problem, task)
        self._chosen_by_user = task.solver == self.name
        if task.has_huber_loss and not self._chosen_by_user:
            self.patience = _PATIENCE
        elif not task.has_huber_loss and problem.d <= MOST_GRAM_COLUMNS:
            self.patience = _QUANTILE_PATIENCE

    def start(self, theta: Array, goal: Goal, near: bool) -> State:
        state = super().start(theta, goal, near)
        problem, loss = self.problem, goal.objective.loss
        self._duals = self.table[:, self.kernels.sdca.DUAL]
        self._weights = self.table[:, self.kernels.sdca.WEIGHT].copy()
        self._conjugate_curvature = float(not isinstance(loss, Pinball))
        self._awake, self._margin = np.ones(self.X.n, bool), np.inf
        self._balance = 1.0  # the factor by which the proximal terms have been adjusted
        self._last_look: tuple[Array, Array] | None = None  # `w` and the dual values a step ago
        self._change = 0.0  # the latest change of the threshold
        self._calibration = 1.0  # what the gap has lately been, over its cheap estimate
        self._rows_gap = self._columns_gap = self._delta_error = np.inf
        self._measure_columns()
        # Clipped dual values show the median residual only if that is well within the threshold.
        self._steers = (self.task.rule.ratio or 0.0) > 1.2
        # Until `_prepare` gives the columns a ridge or a proximal term, `pull` equals `z`.
        self._total_ridges = self._pull = np.zeros_like(self.w)
        if not near:
            return state
        self._duals[:] = np.concatenate([loss.derivative(line.r) for line in state.point.lines])
        self._pull = problem.scan(weighted_sum, self._duals)
        self._pull[:-1] -= self.centre * self._pull[-1]
        self._prepare(goal.objective.penalty)
        self._rows_gap, self._columns_gap = 0.0, self._gap_of_columns()
        state.estimate = self._columns_gap
        return state

    def _measure_columns(self) -> None:
        """Find the proportions of the proximal terms, and the scales that set their strength.

        A column's term grows with the square of its values, which makes it free of their unit, and
        with the cube root of their number.
        """
        problem, usable = self.problem, self.usable
        presence = problem.level_weights * usable
        sizes = np.divide(self.squares, presence, out=np.zeros(problem.d), where=usable)
        some = sizes[usable][:: int(usable.sum()) // 2000 + 1]  # These are enough for a median.
        typical = float(np.median(some)) if len(some) else 1.0
        counts = np.append(presence, 1.0) * problem.count
        self._proportions = np.append(sizes, 1.0) / typical * np.cbrt(counts)
        self._offsets = self.columns.mean - self.centre  # the means that kernels don't subtract
        self._is_frequent = counts >= _MOVES
        self._row_norm = typical * max(presence.sum(), 1.0)  # without the columns' units
        spare_rows = max(problem.count / max(usable.sum(), 1) - 1, 0.0)
        self._rows_ridge = _CURVATURE_OF_ROWS * typical * spare_rows / problem.count

    def _prepare(self, penalty: Penalty) -> None:
        """Set the proximal terms, the rows' rates and their order, keeping `w` and the duals."""
        problem, ridge = self.problem, penalty.curvature
        # As in any accelerated method, the best term is the geometric mean of two curvatures.
        least_curvature = ridge + self._rows_ridge
        strength = (least_curvature / problem.count) ** 0.5 * self._row_norm**0.5
        terms = _PROXIMAL_SHARE * self._balance * strength * self._proportions
        # A term above the column's own curvature would hold its anchor back for nothing.
        terms = np.minimum(terms, np.append(self.squares, 1.0))
        ridges = np.append(np.full(problem.d, ridge), 0.0)
        total_ridges = np.maximum(ridges, terms)
        may_move = np.append(self.usable, problem.fit_intercept)
        self._pull = (self._pull + (total_ridges - self._total_ridges) * self.w) * may_move
        self._total_ridges, self._proximal = total_ridges, total_ridges - ridges
        scales = may_move / total_ridges
        # These become views of one array. For sparse rows they are interleaved, so that a column's
        # two values share a cache line. Dense rows want whole vectors.
        self.w, self._scales = np.array([self.w, scales], order="F" if self.X.is_sparse else "C")

        has_term = self._proximal > 0
        is_frequent = self._is_frequent & has_term
        self._frequent = np.flatnonzero(is_frequent)
        self._rare = np.flatnonzero(~is_frequent & (has_term | (self._pull != 0)))
        large = np.flatnonzero(self._proximal[:-1] > _LARGE_RATIO * ridge)
        self._large = np.sort(large[np.argsort(self._proximal[large])[-_MOST_LARGE:]])

        constants = self.row_constants(scales) + self._conjugate_curvature
        # An empty row of a quantile without an intercept has no constant, and goes to its bound.
        self.table[:, self.kernels.sdca.RATE] = _DUAL_RELAXATION / np.maximum(constants, 1e-12)
        seed, has_weight = self.task.seed + self.epochs, self._weights > 0
        if self._chosen_by_user:
            self._order = sampler_for(self.task.sampling, constants * has_weight, seed, self.X)
        else:  # Runs of neighbouring rows take half the time of independent draws.
            self._order = Sweeps(np.sqrt(constants + 1e-12) * has_weight, seed, self.X)
        self._rest_left = 0
        self.penalty = penalty

    def step(self, last: State, goal: Goal) -> State:
        """Run epochs until the gap seems small enough, or it is time to compute the residuals."""
        task, aim = self.task, self.task.tol * last.unit
        if self._rebalanced(aim) or goal.objective.penalty != self.penalty:
            self._prepare(goal.objective.penalty)
        steers = self._steers and not last.at_floor
        delta = last.delta if steers else goal.objective.delta
        if delta != last.delta:
            self._rest_left = 0
        loop_searches = task.rule.ratio and not (steers or goal.final)
        # An iteration is a pass's worth of rows. An epoch may visit more or fewer than that, so
        # none begins with under half an iteration left.
        most = min(_SEARCH_PASSES if loop_searches else _STEP_PASSES, goal.most_iterations - 0.5)
        first_pass = self.problem.passes
        while True:
            self._epoch(task.rule.loss(delta))
            passes, is_near = self.problem.passes - first_pass, self._estimate <= aim
            if passes >= most:
                break
            change = self._threshold_change(delta, is_near) if steers else 0.0
            if is_near and not change:
                break
            delta += change
        reached = task.goal(delta)
        point = self.evaluate(self.w, reached, self._duals)
        self._rows_gap = rows_gap(point.totals)
        iterations = min(math.ceil(passes), goal.most_iterations)
        model = self.model(reached.objective, point)
        return State(reached.objective, point, iterations, self._estimate, model=model)

    @property
    def _estimate(self) -> float:
        """The gap, as the last epoch and the last proof suggest."""
        return self._calibration * (self._rows_gap + self._columns_gap)

    def _threshold_change(self, delta: float, is_near: bool) -> float:
        """A new threshold wakes all rows, so a small change waits until they wake anyway."""
        is_due = is_near or not self._rest_left or self._delta_error > _FAR_THRESHOLD
        if not is_due or self.epochs < 2:
            return 0.0
        change = self._implied_threshold(delta) - delta
        self._delta_error = abs(change / delta)
        if self._delta_error <= self.task.rtol / 2:
            return 0.0
        # A change that undoes the last one shows an overshoot, and is halved.
        self._change, self._rest_left = change / 2 if change * self._change < 0 else change, 0
        return self._change

    def resume(self, task: Task, last: State, goal: Goal) -> State:
        self._last_look, self._delta_error = None, np.inf
        return super().resume(task, last, goal)

    def _epoch(self, loss: Loss) -> None:
        """Step through the rows that are awake, and estimate the two parts of the gap."""
        kernels, order = self.kernels.sdca, self._order
        if self._rest_left and isinstance(order, Sweeps):
            order.next_epoch(self._awake)
            self._rest_left -= 1
        else:
            order.next_epoch()
            self._rest_left = _RESTING_EPOCHS if isinstance(order, Sweeps) else 0
        proximal, pull, w, scales = self._proximal, self._pull, self.w, self._scales
        rule = kernels.Rule(loss.low, loss.high, self._conjugate_curvature, self._margin)
        sums = np.zeros(3)
        kernels.move_anchors(self._rare, 1.0, proximal, pull, w, scales)
        for rows in self.stretches(order, min(CALL_ROWS, order.n // _MOVES + 1)):
            share = _ANCHOR_RELAXATION * len(rows) / order.n
            kernels.move_anchors(self._frequent, share, proximal, pull, w, scales)
            kernels.take_steps(
                self.X.rows,
                self.kernel_centre,
                self.table,
                rows,
                rule,
                w,
                scales,
                self._awake,
                sums,
            )
        free_weight, errors, squares = sums.tolist()
        self._margin = _RESTING_MARGIN * (squares / free_weight) ** 0.5 if free_weight else np.inf
        if not free_weight:  # No row that is awake can move.
            self._rest_left = 0
        self._rows_gap = (
            squares / 2 if self._conjugate_curvature else errors * (loss.high - loss.low) / 2
        )
        self._columns_gap = self._gap_of_columns()

    def _gap_of_columns(self) -> float:
        """Estimate the columns' part of the gap, once a proof has balanced the dual values."""
        assert self.penalty
        ridge, large = self.penalty.curvature, self._large
        gradient = self._pull - self._proximal * self.w  # It equals z + alpha · w.
        gradient = gradient[:-1] - self._offsets * gradient[-1]
        gradient[large] *= np.sqrt(_LARGE_RATIO * ridge / self._proximal[large])
        return dot(gradient, gradient) / (2 * ridge)

    def _rebalanced(self, aim: float) -> bool:
        """Adjust the proximal terms so that coefficients and dual values travel alike.

        Each distance is measured in the lengths of its own steps, as for the primal weight of PDLP
        (Applegate and others, 2021). A change costs a pass, which doesn't pay near the end.
        """
        if not self.epochs:
            return False
        last, self._last_look = self._last_look, (self.w.copy(), self._duals.copy())
        if last is None or self._estimate < 2 * aim:
            return False
        rates = self.table[:, self.kernels.sdca.RATE]
        primal = dot(self._total_ridges, (self.w - last[0]) ** 2)
        dual = dot(self._weights / rates, (self._duals - last[1]) ** 2)
        factor = min(max((dual / primal) ** 0.25, 0.5), 2.0) if primal and dual else 1.0
        if 0.7 < factor < 1.4:
            return False
        self._balance *= factor
        return True

    def _implied_threshold(self, delta: float) -> float:
        """Apply the threshold's rule to the dual values.

        An inlier's dual value is an average of its residuals, and so has far less noise.
        """
        ratio, rtol = self.task.rule.ratio, self.task.rtol + 0.01
        assert ratio
        expected, reach = delta / ratio, 1 + min(3 * self._delta_error + 0.02, 2.0)
        window = expected / reach, expected * reach
        middle = median(self.problem.sum, _abs_duals, self._duals, window=window, rtol=rtol)
        # Early dual values are too small, so the threshold may only fall to a third at once.
        return self.problem.floored(max(ratio * middle, delta / 3), self.uncentred(self.w))

    def certify(self, state: State, goal: Goal) -> None:
        """Compute the whole duality gap, and recalibrate the estimate by it."""
        if not self.penalty:
            return
        bound = self.gaps(state.objective, state.point, self._duals, self._large)[0]
        most = _CALIBRATION_GROWTH * self._calibration
        if estimate := self._rows_gap + self._columns_gap:
            self._calibration = min(max(bound / estimate, 1.0), most)
        state.estimate = state.bound = bound
