"""Define the public objective and its gradient, the textbook loop, and gradient descent.

The textbook methods run exactly as stated, with no rescaling, stopping rule or hidden averaging.
"""

import math
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from .._data import options
from .._data.blocks import Block, LocalBlocks, Shape
from .._data.design import Design
from .._data.encoding import Encoding
from .._data.inputs import (
    LARGEST,
    Origin,
    as_design,
    as_vector,
    as_weights,
    check_indexes,
    require_targets,
)
from .._data.pool import Pool
from .._data.problem import Problem
from .._data.table import as_table
from .._kernels.arrays import Array, frozen
from .._kernels.backend import should_compile
from .._kernels.loss import Huber
from .._linalg.penalty import Penalty

# The objective
# -------------


def as_matrix(X: Any, pool: Pool) -> Design:
    """Convert purely numeric input, and check it at once."""
    table = as_table(X)
    matrix = as_design(table.split().numbers, pool)
    Origin(Encoding(matrix.d, table.names, {})).check(matrix, pool)
    return matrix.on(should_compile(Shape.of(matrix).is_large))


def _relative_weights(weights: Any, n: int) -> Array | None:
    """Check the weights, and scale them to a mean of 1."""
    if weights is None:
        return None
    weights = as_weights(weights, "sample_weight", n)
    if not weights.any():
        raise ValueError("sample_weight is zero in every row")
    return frozen(weights / weights.sum() * n)


def as_data(X: Any, y: Any, weights: Any, pool: Pool) -> Block:
    """Convert and check the rows. Any weights get a mean of 1."""
    matrix = as_matrix(X, pool)
    targets = as_vector(require_targets(y), "y", matrix.n)
    data = Block(matrix, targets, _relative_weights(weights, matrix.n))
    check_indexes(X=X, y=y, sample_weight=weights)
    return data


def _loss(block: Block, loss: Huber, theta: Array) -> float:
    return block.kernels.total_loss(loss, block.weights, block.residuals(theta))


def _gradient(block: Block, loss: Huber, theta: Array) -> Array:
    return block.X.rmatvec(block.weights * loss.derivative(block.residuals(theta)))


def _difference(block: Block, loss: Huber, theta: Array, move: Array) -> float:
    change = block.X.matvec(move[:-1], move[-1])
    return block.kernels.total_difference(loss, block.weights, block.residuals(theta), change)


class RidgeObjective:
    """The mean Huber loss plus an L2 penalty."""

    def __init__(self, data: Block, delta: float, alpha: float, pool: Pool) -> None:
        self.data, self.pool = data, pool
        self.delta = options.number("delta", delta)
        self.loss = Huber(-self.delta, self.delta)
        self.alpha = options.number("alpha", alpha, include_low=True, high=LARGEST)
        self._problem, self._penalty = Problem(LocalBlocks(data, pool), True), Penalty(self.alpha)

    def value(self, theta: Array) -> float:
        return self._problem.sum(_loss, self.loss, theta) + self._penalty.value(theta[:-1])

    def gradient(self, theta: Array) -> Array:
        of_penalty = np.append(self._penalty.gradient(theta[:-1]), 0.0)
        return self._problem.sum(_gradient, self.loss, theta) + of_penalty

    def difference(self, theta: Array, move: Array) -> float:
        """Return the objective's change from `theta` to `theta + move`.

        It is taken row by row, so that no gross outlier rounds it away.
        """
        of_penalty = self._penalty.difference(theta[:-1], move[:-1])
        return self._problem.sum(_difference, self.loss, theta, move) + of_penalty

    def start(self, w0: Any, fit_intercept: bool) -> Array:
        """Return the first theta. `w0` has the coefficients, and perhaps a fitted intercept."""
        d = self.data.X.d
        if w0 is None:
            return np.zeros(d + 1)
        if fit_intercept and np.ndim(w0) == 1 and len(w0) == d + 1:
            return as_vector(w0, "w0", d + 1, "position").copy()
        return np.append(as_vector(w0, "w0", d, "column"), 0.0)


def row_constants(X: Design, weights: Array | None, fit_intercept: bool, pool: Pool) -> Array:
    """Return the Lipschitz constant of each row's gradient. `weights` must have a mean of 1."""
    constants = np.concatenate(list(pool.map(lambda part: X[part].squared_norms(), X.parts())))
    if options.flag("fit_intercept", fit_intercept):
        constants += 1.0
    if weights is not None:
        constants *= weights
    return constants


def _objective_and_theta(
    X: Any, y: Any, coef: Any, intercept: float, weights: Any, delta: float, alpha: float
) -> tuple[RidgeObjective, Array]:
    """Check a caller's arguments, and return the objective and the point to evaluate it at."""
    data = as_data(X, y, weights, Pool())
    intercept = options.number("intercept", intercept, low=-LARGEST, high=LARGEST)
    theta = np.append(as_vector(coef, "coef", data.X.d, "column"), intercept)
    return RidgeObjective(data, delta, alpha, Pool()), theta


def objective(
    X: Any,
    y: Any,
    coef: Any,
    intercept: float = 0.0,
    *,
    delta: float = 1.0,
    alpha: float = 0.0,
    sample_weight: Any = None,
) -> float:
    """The weighted mean Huber loss of `X @ coef + intercept − y`, plus `alpha/2 · ‖coef‖²`.

    Parameters
    ----------
    X : array, frame or sparse matrix of shape (n, d)
        The features.
    y : array-like of shape (n,)
        The targets.
    coef : array-like of shape (d,)
        The coefficients.
    intercept : float
        The intercept, which is not penalised.
    delta : float
        The residual at which the loss turns from quadratic to linear.
    alpha : float
        The strength of the L2 penalty.
    sample_weight : array-like of shape (n,), optional
        Frequencies of the rows.

    Examples
    --------
    >>> objective([[1.0], [1.0]], [0.5, 3.0], [0.0])
    1.3125
    """
    function, theta = _objective_and_theta(X, y, coef, intercept, sample_weight, delta, alpha)
    return function.value(theta)


def gradient(
    X: Any,
    y: Any,
    coef: Any,
    intercept: float = 0.0,
    *,
    delta: float = 1.0,
    alpha: float = 0.0,
    sample_weight: Any = None,
) -> tuple[Array, float]:
    """The gradient of `objective`, with the same arguments: for `coef`, and for the intercept.

    Examples
    --------
    >>> gradient([[2.0], [2.0]], [0.5, 3.0], [0.0])
    (array([-1.5]), -0.75)
    """
    function, theta = _objective_and_theta(X, y, coef, intercept, sample_weight, delta, alpha)
    both = function.gradient(theta)
    return both[:-1], float(both[-1])


def lipschitz(X: Any, *, fit_intercept: bool = False, sample_weight: Any = None) -> Array:
    """The Lipschitz constant Lᵢ of each row's gradient: `‖xᵢ‖²` times its relative weight.

    Parameters
    ----------
    X : array, frame or sparse matrix of shape (n, d)
        The features.
    fit_intercept : bool
        Whether to add 1 to each `‖xᵢ‖²`.
    sample_weight : array-like of shape (n,), optional
        Frequencies `s` of the rows. Row `i` counts `n sᵢ / Σs` times.

    Examples
    --------
    >>> lipschitz([[3.0, 4.0], [1.0, 0.0]])
    array([25.,  1.])
    """
    matrix = as_matrix(X, Pool())
    weights = _relative_weights(sample_weight, matrix.n)
    check_indexes(X=X, sample_weight=sample_weight)
    return row_constants(matrix, weights, fit_intercept, Pool())


# The loop
# --------
# The loop applies the step schedule, records progress, calls the callback and detects divergence.
# An access is the reading of one row, and an epoch has `n` of them. `L`, the mean of the rows'
# constants plus `alpha`, bounds the gradient's Lipschitz constant, and `1/L` is the default step.

Callback = Callable[[dict[str, Any], Array], Any]

# Two objectives that agree to this share are compared row by row, since the rounding of a huge
# outlier's loss could hide their difference.
_CANCELLATION_RTOL = 1e-9
# A rise below this share of the first objective, or of the squared threshold if that is less, is
# taken for rounding.
_ROUNDING = 1e-14
# This slack, in rows, keeps the rounding of `record_every * n` from moving a record.
_RECORD_SLACK_ROWS = 1e-4
_TINY = 1e-300  # A Lipschitz constant below this counts as 0, since its reciprocal might overflow.

# Each schedule gives the step's multiplier at the steps numbered `k`, out of `total`.
_SCHEDULES: dict[str, Callable[[Array, int], Array]] = {
    "constant": lambda k, total: np.ones_like(k),
    "inverse": lambda k, total: 1 / (k + 1),
    "inverse_sqrt": lambda k, total: 1 / np.sqrt(k + 1),
    "linear": lambda k, total: (total - k) * (1 / total),
}


@options.public
class DivergenceError(ArithmeticError):
    """The iterates stopped being finite. The message names the epoch, the step and `1/L`."""


@options.public
@dataclass(frozen=True, eq=False)
class Result:
    """What `sgd`, `gradient_descent` and `finite_sum_sgd` return.

    Attributes
    ----------
    coef : ndarray of shape (d,)
        The last iterate, or the mean of the iterates with `average=True`.
    intercept : float
        0 unless it was fitted.
    objective : float or None
        Its value at the result. None for `finite_sum_sgd` without `objective`.
    step : float
        The step that the schedule started from, or the last one that a line search accepted.
    n_steps : int
        Updates made.
    n_accesses : int
        Rows read for updates and line searches.
    history : list of dict
        With `record_every` or `callback`: records of `epoch`, `n_accesses`, `objective` and
        `seconds`, which leaves out the time spent on recording.
    """

    coef: Array
    intercept: float
    objective: float | None
    step: float
    n_steps: int
    n_accesses: int
    history: list[dict[str, Any]] = field(repr=False)


class Method(ABC):
    """An optimisation method. The loop runs it in calls of fixed length, and pauses to record."""

    n: int  # the number of rows
    batch: int  # rows in a step
    steps_per_call: int
    smoothness: float  # L
    objective: RidgeObjective | None = None
    searched = 0  # rows read by line searches
    accepted: float | None = None  # the last step of a line search

    def start_epoch(self) -> None:  # noqa: B027
        pass

    def start_call(self, steps: Array) -> None:  # noqa: B027
        pass

    def value(self, theta: Array) -> float | None:
        """Return the objective at `theta`, if it is known."""
        return self.objective.value(theta) if self.objective else None

    @abstractmethod
    def advance(self, start: int, stop: int, steps: Array) -> None:
        """Take the call's next steps, over the epoch's accesses from `start` to `stop`."""

    @abstractmethod
    def point(self) -> Array:
        """Return a copy of the coefficients and then the intercept, without changing the run."""


class Loop:
    """Checks the options that all three methods share, and runs a method under them.

    Build it first, so that its clock times the set-up too.
    """

    def __init__(
        self,
        step: float | None,
        schedule: str,
        epochs: int,
        record_every: float | None,
        callback: Callback | None,
    ) -> None:
        self._clock = time.perf_counter()
        if isinstance(step, str):
            raise TypeError(f"step must be a number, got {step!r}: only gradient_descent searches")
        self._given_step = None if step is None else options.number("step", step)
        self._schedule = _SCHEDULES[options.choice("schedule", schedule, _SCHEDULES)]
        self._epochs = options.count("epochs", epochs, 0)
        if callback is not None and not callable(callback):
            raise TypeError(f"callback must be callable, got {callback!r}")
        self._callback = callback
        self._every = math.inf if callback is None else 1.0
        if record_every is not None:
            self._every = min(options.number("record_every", record_every), LARGEST)
        self._history: list[dict[str, Any]] = []
        self._n_steps = self._accesses = 0
        self._stopped = False  # whether the callback has asked for that

    def run(self, method: Method) -> Result:
        """Run all epochs, and warn if the objective ends above where it started."""
        self._method = method
        self._safe_step = 1 / method.smoothness if method.smoothness > _TINY else 1.0
        self._step = self._given_step or self._safe_step
        first = method.point()
        self._iterate()
        theta, value = self._evaluate()
        step = method.accepted or self._step
        if method.objective and value is not None:
            before = method.objective.value(first)
            unclear = abs(value - before) <= _CANCELLATION_RTOL * before
            change = (
                method.objective.difference(first, theta - first) if unclear else value - before
            )
            delta = method.objective.delta
            if change > _ROUNDING * min(before, delta * delta):  # `**` would raise on overflow
                options.warn(
                    f"The run ended above its starting objective ({value:.6g} against "
                    f"{before:.6g}): try more epochs, or a step below {step:.3g} "
                    f"(1/L is {self._safe_step:.3g})",
                    RuntimeWarning,
                )
        accesses = self._accesses + method.searched
        return Result(
            theta[:-1], float(theta[-1]), value, step, self._n_steps, accesses, self._history
        )

    def _iterate(self) -> None:
        """Take each epoch's steps call by call, and split a call where a record is due."""
        method = self._method
        n, batch = method.n, method.batch
        per_epoch = -(-n // batch)
        # `due` is the count of accesses at the next record.
        due = math.inf if self._every == math.inf else self._record()
        for epoch in range(self._epochs):
            method.start_epoch()
            for first in range(0, per_epoch, method.steps_per_call):
                count = min(method.steps_per_call, per_epoch - first)
                k = np.arange(self._n_steps, self._n_steps + count, dtype=np.float64)
                steps = self._step * self._schedule(k, per_epoch * self._epochs)
                method.start_call(steps)
                while len(steps):
                    if self._stopped:
                        return
                    start = self._accesses - epoch * n
                    n_steps = math.ceil(min(len(steps), (due - self._accesses) / batch))
                    stop = min(start + n_steps * batch, n)
                    with np.errstate(over="ignore", invalid="ignore"):
                        method.advance(start, stop, steps[:n_steps])
                    steps = steps[n_steps:]
                    self._n_steps += n_steps
                    self._accesses += stop - start
                    if self._accesses >= due:
                        due = self._record()
            self._finite(method.point())

    def _record(self) -> float:
        """Add a record. Return the count of accesses at which the next is due."""
        paused = time.perf_counter()
        theta, value = self._evaluate()
        record = {
            "epoch": self._accesses / self._method.n,
            "n_accesses": self._accesses + self._method.searched,
            "objective": value,
            "seconds": paused - self._clock,
        }
        self._history.append(record)
        self._stopped = bool(self._callback and self._callback(dict(record), theta[:-1]))
        self._clock += time.perf_counter() - paused
        interval = max(self._every * self._method.n, 1.0)
        due = (math.floor((self._accesses + _RECORD_SLACK_ROWS) / interval) + 1) * interval
        return max(math.ceil(due - _RECORD_SLACK_ROWS), self._accesses + 1)

    def _evaluate(self) -> tuple[Array, float | None]:
        theta = self._finite(self._method.point())
        with np.errstate(over="ignore", invalid="ignore"):
            value = self._method.value(theta)
        return theta, None if value is None else self._finite(value)

    def _finite(self, value: Any) -> Any:
        """Return `value`, or raise `DivergenceError` if it isn't finite."""
        if not np.isfinite(value).all():
            raise DivergenceError(
                f"The iterates or their objective stopped being finite by epoch "
                f"{-(-self._accesses // self._method.n)}, with step={self._step:.3g}; "
                f"1/L is {self._safe_step:.3g}"
            )
        return value


# Gradient descent
# ----------------

# A step must gain this share of the decrease that the gradient predicts. Every step up to 1/L then
# passes, where L is the gradient's Lipschitz constant, so halving ends by 1/(2L).
_ARMIJO = 0.5
_LONGEST = 1e300  # No step is longer, since halving an infinite one would never end.


class _Descent(Method):
    objective: RidgeObjective
    steps_per_call = 1

    def __init__(
        self, objective: RidgeObjective, intercept: bool, search: bool, theta: Array
    ) -> None:
        self.objective, self.intercept, self.search = objective, intercept, search
        self.n = self.batch = objective.data.X.n
        self.theta = theta
        constants = row_constants(
            objective.data.X, objective.data.weights, intercept, objective.pool
        )
        self.smoothness = float(constants.mean()) + objective.alpha

    def advance(self, start: int, stop: int, steps: Array) -> None:
        gradient = self.objective.gradient(self.theta)
        gradient[-1] *= 1.0 if self.intercept else 0.0
        step = self._backtrack(gradient, steps[0]) if self.search else steps[0]
        self.theta -= step * gradient

    def _backtrack(self, gradient: Array, safe: float) -> float:
        """Double the last step, then halve it until it gains enough or is at most `safe`, 1/L."""
        slope = np.square(gradient).sum()
        step = self.accepted or safe
        if slope > 0:
            step = min(2 * step, _LONGEST)
            while True:
                self.searched += self.n
                change = self.objective.difference(self.theta, -step * gradient)
                if change <= -_ARMIJO * step * slope or step <= safe:
                    break
                step /= 2
        self.accepted = float(step)
        return step

    def point(self) -> Array:
        return self.theta.copy()


def gradient_descent(
    X: Any,
    y: Any,
    *,
    delta: float = 1.0,
    alpha: float = 0.0,
    fit_intercept: bool = False,
    sample_weight: Any = None,
    step: float | str | None = None,
    schedule: str = "constant",
    epochs: int = 100,
    w0: Any = None,
    n_jobs: int | None = 1,
    record_every: float | None = None,
    callback: Callback | None = None,
) -> Result:
    """Minimise `objective` by gradient descent, exactly as stated: one step an epoch.

    The arguments are those of `sgd`, and one more kind of step.

    Parameters
    ----------
    step : float or "line_search", optional
        By default `1/L`. `"line_search"` is Armijo backtracking: it tries twice the last accepted
        step (at first `2/L`), and halves it until the objective falls by `step · ‖∇f‖² / 2`. It
        takes only the constant schedule. Its trials count in `n_accesses`, and not in `epochs`.

    Examples
    --------
    >>> gradient_descent([[1.0], [2.0]], [2.0, 4.0], step="line_search").coef.round(6)
    array([2.])
    """
    search = isinstance(step, str)
    if search:
        options.choice("step", step, ["line_search"])
        if schedule != "constant":
            raise ValueError(f"schedule must be 'constant' for a line search, got {schedule!r}")
    loop = Loop(None if isinstance(step, str) else step, schedule, epochs, record_every, callback)
    with Pool(n_jobs) as pool:
        function = RidgeObjective(as_data(X, y, sample_weight, pool), delta, alpha, pool)
        theta = function.start(w0, fit_intercept)
        return loop.run(_Descent(function, fit_intercept, search, theta))
