"""Run the epochs of `sgd`, `gradient_descent` and `finite_sum_sgd`.

The loop applies the step schedule, records progress, calls the callback and detects divergence. An
access is the reading of one row, and an epoch has `n` of them. `L` is the Lipschitz constant of the
gradient, and `1/L` is the default step.
"""

import math
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from .._data import options
from .._data.inputs import LARGEST
from .._kernels.arrays import Array
from .functions import Objective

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
        Its value at the result. None for `finite_sum_sgd`.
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
    """An optimisation method. The loop runs it in fixed blocks of steps, and pauses to record."""

    n: int  # the number of rows
    batch: int  # rows in a step
    block: int  # steps in a block
    smoothness: float  # the Lipschitz constant L
    objective: Objective | None = None
    searched = 0  # rows read by line searches
    accepted: float | None = None  # the last step of a line search

    def start_epoch(self) -> None:  # noqa: B027
        pass

    def start_block(self, steps: Array) -> None:  # noqa: B027
        pass

    @abstractmethod
    def advance(self, start: int, stop: int, steps: Array) -> None:
        """Take the block's next steps, over the epoch's accesses from `start` to `stop`."""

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
        """Take each epoch's steps block by block, splitting a block where a record is due."""
        method = self._method
        n, batch = method.n, method.batch
        per_epoch = -(-n // batch)
        # `due` is the count of accesses at the next record, or -1 once the callback says to stop.
        due = math.inf if self._every == math.inf else self._record()
        for epoch in range(self._epochs):
            method.start_epoch()
            for first in range(0, per_epoch, method.block):
                count = min(method.block, per_epoch - first)
                k = np.arange(self._n_steps, self._n_steps + count, dtype=np.float64)
                steps = self._step * self._schedule(k, per_epoch * self._epochs)
                method.start_block(steps)
                while len(steps):
                    if due < 0:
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
        """Add a record. Return the count of accesses at which the next is due, or -1 to stop."""
        paused = time.perf_counter()
        theta, value = self._evaluate()
        record = {
            "epoch": self._accesses / self._method.n,
            "n_accesses": self._accesses + self._method.searched,
            "objective": value,
            "seconds": paused - self._clock,
        }
        self._history.append(record)
        stop = self._callback is not None and self._callback(dict(record), theta[:-1])
        self._clock += time.perf_counter() - paused
        interval = max(self._every * self._method.n, 1.0)
        due = (math.floor((self._accesses + _RECORD_SLACK_ROWS) / interval) + 1) * interval
        return -1 if stop else max(math.ceil(due - _RECORD_SLACK_ROWS), self._accesses + 1)

    def _evaluate(self) -> tuple[Array, float | None]:
        theta = self._finite(self._method.point())
        objective = self._method.objective
        with np.errstate(over="ignore", invalid="ignore"):
            return theta, self._finite(objective.value(theta)) if objective else None

    def _finite(self, value: Any) -> Any:
        """Return `value`, or raise `DivergenceError` if it isn't finite."""
        if not np.isfinite(value).all():
            raise DivergenceError(
                f"The iterates or their objective stopped being finite by epoch "
                f"{-(-self._accesses // self._method.n)}, with step={self._step:.3g}; "
                f"1/L is {self._safe_step:.3g}"
            )
        return value
