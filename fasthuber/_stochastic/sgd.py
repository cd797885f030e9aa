"""Run stochastic gradient descent exactly as stated, on the Huber loss or on any finite sum."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from .._data import options
from .._data.design import ROW_COST, Design
from .._data.inputs import as_vector, as_weights
from .._data.pool import Pool
from .._kernels.arrays import Array
from .._kernels.compiled import sgd as kernels
from .._kernels.compiled.sgd import Gradient, Rule, loop_for
from .samplers import AliasTable, Sampler, check_sampling, sampler_for
from .textbook import Callback, Loop, Method, Result, RidgeObjective, as_data, row_constants

# Batches that threads share
# --------------------------
# The kernel cuts each step into turns, which any thread may take: first the shares of the batch,
# and then ranges of the coefficients. Work is counted in stored values, with `ROW_COST` more for
# each row.

# A share has about this much work or more, which hides the cache misses at its start.
_SHARE_WORK = 1 << 15
_WAKING_WORK = 1 << 18  # This much work pays for waking a thread.
_CALL_WORK = 1 << 25  # A kernel call does this much work, which takes about 0.1 s.

# The gradients of all shares hold at most this many numbers, unless there are at most 8 shares.
_MOST_SUMS = 1 << 21


# A waiting thread sleeps this long at a time, which is about what it takes to wake one.
_NAP_SECONDS = 1e-4


def take_turns(
    pool: Pool, kernel: Callable[[Array, int], int], count: int, at_once: int, threads: int
) -> None:
    """Have threads call `kernel(counts, stop)` until `count` turns are done, `at_once` a call.

    `counts` holds the shared counters of turns claimed and turns done. The kernel returns `OVER`
    when no turn below `stop` is left, or `OVER − k` if it must wait until `k` turns are done.
    """
    counts = np.zeros(kernels.COUNTERS, np.int64)

    def work(stop: int) -> None:
        try:
            while needed := kernels.OVER - kernel(counts, stop):
                while counts[kernels.DONE] < needed:  # The late thread may need this core.
                    time.sleep(_NAP_SECONDS)
        except BaseException:  # After Ctrl-C, the other threads must neither go on nor wait.
            counts[kernels.NEXT] = counts[kernels.DONE] = count
            raise

    for start in range(0, count, at_once):
        list(pool.map(work, [min(start + at_once, count)] * threads))


def _row_work(X: Design) -> float:
    return X.stored / X.n + ROW_COST


def count_shares(X: Design, batch: int) -> int:
    """Choose into how many shares to cut a batch: a power of two, whatever the thread count.

    Each share costs O(d) a step, which must not outgrow the work on its rows.
    """
    work = batch * _row_work(X)
    if batch < 8 or work < max(_SHARE_WORK, X.d):
        return 1
    most = min(
        batch,
        work / max(_SHARE_WORK, 8 * X.d),
        max(64, work / _CALL_WORK),
        max(8, _MOST_SUMS / X.d),
    )
    return 1 << max(1, int(most).bit_length() - 1)


class LargeBatches(Method):
    """Runs SGD by calls of `kernels.take_turns`. Where a call ends has no effect on the result."""

    def __init__(
        self, objective: RidgeObjective, sampler: Sampler, targets: Array, rule: Rule, theta: Array
    ) -> None:
        self.objective, self.sampler, self.targets, self.rule = objective, sampler, targets, rule
        X, self.pool = objective.data.X, objective.pool
        self.X, self.n, self.batch = X.rows, X.n, rule.batch
        self.taken = 0  # steps so far
        self.shares = count_shares(X, rule.batch)
        self.row_work = _row_work(X)
        share_work = int(rule.batch * self.row_work) // self.shares
        ranges = min(self.shares, 2 * self.shares * X.d // _SHARE_WORK + 1)
        sums = np.zeros((self.shares, X.d + 1 + kernels.PADDING))
        total = np.zeros(X.d + 1 if rule.average else 0)
        self.iterate = kernels.Shared(theta, total, sums, ranges)
        shares_a_call = min(self.pool.threads, self.shares) * max(1, _CALL_WORK // share_work)
        self.steps_per_call = max(1, shares_a_call // self.shares)
        self.turns_a_call = shares_a_call + self.steps_per_call * ranges
        self.rows = np.empty(min(self.n, self.steps_per_call * self.batch), np.int64)

    def start_epoch(self) -> None:
        self.sampler.next_epoch()

    def advance(self, start: int, stop: int, steps: Array) -> None:
        rows = self.rows[: stop - start]
        threads_worth_waking = int(len(rows) * self.row_work) // _WAKING_WORK
        threads = max(1, min(self.pool.threads, self.shares, threads_worth_waking))
        self.sampler.fill(start, rows, self.pool)
        kernel = partial(
            kernels.take_turns, self.X, self.targets, rows, steps, self.rule, self.iterate
        )
        count = len(steps) * (self.shares + self.iterate.ranges)
        take_turns(self.pool, kernel, count, self.turns_a_call, threads)
        self.taken += len(steps)

    def point(self) -> Array:
        if self.rule.average and self.taken:
            return self.iterate.total / self.taken
        return self.iterate.theta.copy()


# Single rows and small batches
# -----------------------------

# A kernel call takes this many rows, so that its draws and steps stay in the cache.
_BLOCK_ROWS = 1 << 14
# A kernel call reads at most this many values, so that Ctrl-C acts quickly.
_BLOCK_VALUES = 1 << 24
# Wide data may need up to this many rows to pay for a call's work on all d columns.
_WIDE_BLOCK_ROWS = 1 << 19


class _Sgd(Method):
    """Takes steps on single rows and small batches, on one thread.

    The coefficients are stored as `scale · v`, so that the penalty changes one number. For the mean
    of the iterates, a change at step `m` is added to `total` at once for the rest of the block:
    `tails[m]` times, which allows for how the penalty shrinks it.
    """

    def __init__(
        self, objective: RidgeObjective, sampler: Sampler, targets: Array, rule: Rule, theta: Array
    ) -> None:
        self.objective, self.sampler, self.targets, self.rule = objective, sampler, targets, rule
        X = objective.data.X
        self.X, self.n, self.batch = X.rows, X.n, rule.batch
        per_row = X.stored // X.n + 1
        rows = max(
            min(_BLOCK_ROWS, _BLOCK_VALUES // per_row), min(X.d // per_row, _WIDE_BLOCK_ROWS)
        )
        self.steps_per_call = max(1, rows // self.batch)
        total = np.zeros(X.d if rule.average else 0)
        scalars = np.array([1.0, theta[-1], 0.0])  # the scale, the intercept and its total
        self.iterate = kernels.Iterate(theta[:-1].copy(), total, scalars, np.empty(self.batch))
        self.taken = 0  # steps so far
        self.tails = np.empty(0)
        self.ahead = 0.0  # `total` already holds this many future copies of the iterate

    def start_epoch(self) -> None:
        self.sampler.next_epoch()

    def start_call(self, steps: Array) -> None:
        if self.rule.average:
            self.tails = np.empty(len(steps))
            kernels.fill_tails(steps, self.rule.alpha, self.tails)
            self.ahead = (1 - steps[0] * self.rule.alpha) * self.tails[0]
            with np.errstate(over="ignore", invalid="ignore"):
                self.iterate.total[:] += (
                    self.ahead * self.iterate.scalars[kernels.SCALE] * self.iterate.v
                )

    def advance(self, start: int, stop: int, steps: Array) -> None:
        rows = self.sampler.rows(start, stop)
        kernels.take_steps(self.X, self.targets, rows, steps, self.tails, self.rule, self.iterate)
        self.taken += len(steps)
        if self.rule.average:
            self.ahead = self.tails[len(steps) - 1] - 1
            self.tails = self.tails[len(steps) :]

    def point(self) -> Array:
        scale, intercept, intercept_total = self.iterate.scalars
        with np.errstate(over="ignore", invalid="ignore"):
            w = scale * self.iterate.v
            if self.rule.average and self.taken:
                return np.append(self.iterate.total - self.ahead * w, intercept_total) / self.taken
        return np.append(w, intercept)


def sgd(
    X: Any,
    y: Any,
    *,
    delta: float = 1.0,
    alpha: float = 0.0,
    fit_intercept: bool = False,
    sample_weight: Any = None,
    sampling: str | AliasTable = "importance",
    batch_size: int = 1,
    step: float | None = None,
    schedule: str = "linear",
    average: bool = False,
    epochs: int = 10,
    w0: Any = None,
    random_state: Any = None,
    n_jobs: int | None = 1,
    record_every: float | None = None,
    callback: Callback | None = None,
) -> Result:
    """Minimise `objective` by stochastic gradient descent, exactly as stated.

    Step `k` takes a batch `B` and sets `w ← (1 − ηₖ·alpha) w − (ηₖ/|B|) Σ ∇fᵢ(w) / (n P(i))`.
    Nothing is rescaled and nothing stops the run early. For raw data, use `FastHuberRegressor`.

    Parameters
    ----------
    X : array, frame or sparse matrix of shape (n, d)
        The features.
    y : array-like of shape (n,)
        The targets.
    delta : float
        The residual at which the loss turns from quadratic to linear.
    alpha : float
        The strength of the L2 penalty.
    fit_intercept : bool
        Whether to fit an intercept, which starts at 0 and is not penalised.
    sample_weight : array-like of shape (n,), optional
        Frequencies of the rows.
    sampling : {"importance", "uniform", "shuffle", "cyclic", "tiled"} or AliasTable
        Independent draws in proportion to `lipschitz`; independent uniform draws; a new
        permutation each epoch; storage order; importance sampling from a few random runs of
        neighbouring rows at a time, which is faster and suits memory maps; or independent draws
        from the given table, which must be able to draw every row with `Lᵢ > 0`.
    batch_size : int
        Rows a step. The last batch of an epoch may be short.
    step : float, optional
        The step that the schedule starts from. By default `1/L`, for `L = mean(Lᵢ) + alpha`.
    schedule : {"linear", "constant", "inverse", "inverse_sqrt"}
        `step` times `1 − k/K` for `K` steps in all, 1, `1/(k+1)` or `1/√(k+1)`.
    average : bool
        Whether to return the mean of the iterates that follow each step.
    epochs : int
        How many times to access `n` rows.
    w0 : array-like of shape (d,) or (d + 1,), optional
        The first coefficients; zeros by default. With `fit_intercept`, one more is the intercept.
    random_state : int, Generator, RandomState or None
        The seed. None takes fresh entropy.
    n_jobs : int or None
        Threads for full passes and large batches; -1 or None for all. It never changes the result.
    record_every : float, optional
        Epochs between the records of `Result.history`. It may be a fraction.
    callback : callable, optional
        Called as `callback(record, coef)` at each record, the first included; by default once an
        epoch. Returning true stops the run.

    Raises
    ------
    DivergenceError
        If the iterates stop being finite. A run that merely ends above its start warns.

    Examples
    --------
    >>> sgd([[1.0], [2.0], [3.0]], [2.0, 4.0, 6.0], random_state=0).coef.round(6)
    array([2.])
    """
    loop = Loop(step, schedule, epochs, record_every, callback)
    sampling = check_sampling(sampling)
    seed = options.seed(random_state)
    batch = options.count("batch_size", batch_size)
    average = options.flag("average", average)
    with Pool(n_jobs) as pool:
        data = as_data(X, y, sample_weight, pool)
        matrix = data.X.row_major()
        objective = RidgeObjective(data._replace(X=matrix), delta, alpha, pool)
        constants = row_constants(matrix, objective.data.weights, fit_intercept, pool)
        batch = min(batch, matrix.n)
        rule = Rule(objective.loss, objective.alpha, float(fit_intercept), batch, average)
        sampler = sampler_for(sampling, constants, seed, matrix)
        # Each row's target lies beside its gradient's multiplier, so both cost one cache miss.
        targets = np.empty((matrix.n, 2))
        targets[:, 0] = objective.data.y
        sampler.factors(objective.data.weights, out=targets[:, 1])
        kind = LargeBatches if count_shares(matrix, batch) > 1 else _Sgd
        method = kind(objective, sampler, targets, rule, objective.start(w0, fit_intercept))
        method.smoothness = float(constants.mean()) + objective.alpha
        return loop.run(method)


# Any finite sum
# --------------

# A kernel call takes at most this many terms and values, so that Ctrl-C acts quickly.
_BLOCK_TERMS, _TERM_VALUES = 1024, 1 << 22


class _FiniteSum(Method):
    function: Callable[[Array], float] | None = None

    def __init__(self, gradient: Gradient, sampler: Sampler, batch: int, w: Array) -> None:
        self.gradient, self.sampler, self.w = gradient, sampler, w
        self.n, self.batch = sampler.n, min(batch, sampler.n)
        self.steps_per_call = max(1, min(_BLOCK_TERMS, _TERM_VALUES // len(w)) // self.batch)
        self.factors = sampler.factors()  # They multiply the gradients, to undo unequal chances.

    def start_epoch(self) -> None:
        self.sampler.next_epoch()

    def advance(self, start: int, stop: int, steps: Array) -> None:
        rows = self.sampler.rows(start, stop)
        run = loop_for(self.gradient)
        # The loop returns the first term whose gradient has the wrong length, or else -1.
        bad_term = run(self.gradient, self.factors, rows, steps, self.batch, self.w)
        if bad_term >= 0:
            raise ValueError(f"gradient(w, {bad_term}) must return {len(self.w)} values, as w0 has")

    def value(self, theta: Array) -> float | None:
        return float(self.function(theta[:-1].copy())) if self.function else None

    def point(self) -> Array:
        return np.append(self.w, 0.0)


def _vectors_only(gradient: Gradient) -> Gradient:
    """Wrap `gradient` so that a result that isn't a vector is empty, and so is refused."""

    def checked(w: Array, i: int) -> Array:
        part = np.asarray(gradient(w, i))
        return part if part.ndim == 1 else np.empty(0)

    return checked


def finite_sum_sgd(
    gradient: Gradient,
    lipschitz: Any,
    w0: Any,
    *,
    objective: Callable[[Array], float] | None = None,
    sampling: str | AliasTable = "importance",
    batch_size: int = 1,
    step: float | None = None,
    schedule: str = "linear",
    epochs: int = 10,
    random_state: Any = None,
    record_every: float | None = None,
    callback: Callback | None = None,
) -> Result:
    """Minimise the mean of any smooth functions `fᵢ` by the iteration of `sgd`.

    The options are those of `sgd`.

    Parameters
    ----------
    gradient : callable
        `gradient(w, i)` returns `∇fᵢ(w)` and leaves `w` as it is. A Numba function runs in a
        compiled loop; a Python one works too.
    lipschitz : array-like of shape (n,)
        The Lipschitz constant of each `∇fᵢ`.
    w0 : array-like of shape (d,)
        The first point.
    objective : callable, optional
        `objective(w)` returns the mean of the `fᵢ`, for the history and the result.

    Examples
    --------
    >>> result = finite_sum_sgd(lambda w, i: w - i, [1, 1, 1], [0.0], sampling="cyclic",
    ...                         schedule="inverse")
    >>> result.coef.round(6)
    array([1.])
    """
    loop = Loop(step, schedule, epochs, record_every, callback)
    if not callable(gradient):
        raise TypeError(f"gradient must be callable, got {gradient!r}")
    if objective is not None and not callable(objective):
        raise TypeError(f"objective must be callable, got {objective!r}")
    constants = as_weights(lipschitz, "lipschitz", None)
    w = as_vector(w0, "w0", None, "position").copy()
    sampler = sampler_for(check_sampling(sampling), constants, options.seed(random_state))
    if not hasattr(gradient, "py_func"):  # Numba checks the types of its own functions
        gradient = _vectors_only(gradient)
    method = _FiniteSum(gradient, sampler, options.count("batch_size", batch_size), w)
    method.smoothness, method.function = float(constants.mean()), objective
    if sampling in ("importance", "tiled") and not constants.any():  # No term may be drawn.
        method.factors[:] = 0.0
    return loop.run(method)
