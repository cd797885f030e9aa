"""Minimise the Huber loss by stochastic and mini-batch gradient descent."""

from typing import Any

import numpy as np

from .._data import options
from .._data.alias import AliasTable, check_sampling
from .._data.inputs import as_data
from .._data.pool import Pool
from .._data.sampling import Sampler, sampler_for
from .._kernels.arrays import Array
from .._kernels.compiled import sgd as kernels
from .._kernels.compiled.sgd import Rule
from .batches import LargeBatches, count_shares
from .functions import Objective, row_constants
from .loop import Callback, Loop, Method, Result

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
        self, objective: Objective, sampler: Sampler, targets: Array, rule: Rule, theta: Array
    ) -> None:
        self.objective, self.sampler, self.targets, self.rule = objective, sampler, targets, rule
        X = objective.X
        self.X, self.n, self.batch = X.rows, X.n, rule.batch
        per_row = X.stored // X.n + 1
        rows = max(
            min(_BLOCK_ROWS, _BLOCK_VALUES // per_row), min(X.d // per_row, _WIDE_BLOCK_ROWS)
        )
        self.block = max(1, rows // self.batch)
        total = np.zeros(X.d if rule.average else 0)
        scalars = np.array([1.0, theta[-1], 0.0])  # the scale, the intercept and its total
        self.iterate = kernels.Iterate(theta[:-1].copy(), total, scalars, np.empty(self.batch))
        self.taken = 0  # steps so far
        self.tails = np.empty(0)
        self.ahead = 0.0  # `total` already holds this many future copies of the iterate

    def start_epoch(self) -> None:
        self.sampler.next_epoch()

    def start_block(self, steps: Array) -> None:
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
    w0 : array-like of shape (d,), optional
        The first coefficients; zeros by default.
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
        objective = Objective(data._replace(X=matrix), delta, alpha, pool)
        constants = row_constants(matrix, objective.weights, fit_intercept, pool)
        batch = min(batch, matrix.n)
        rule = Rule(objective.loss, objective.alpha, float(fit_intercept), batch, average)
        sampler = sampler_for(sampling, constants, seed, matrix)
        # Each row's target lies beside its gradient's multiplier, so both cost one cache miss.
        targets = np.empty((matrix.n, 2))
        targets[:, 0] = objective.y
        sampler.factors(objective.weights, out=targets[:, 1])
        kind = LargeBatches if count_shares(matrix, batch) > 1 else _Sgd
        method = kind(objective, sampler, targets, rule, objective.start(w0))
        method.smoothness = float(constants.mean()) + objective.alpha
        return loop.run(method)
