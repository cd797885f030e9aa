"""The course of a fit."""

import time
from collections.abc import Callable
from typing import Any

from .problem import Problem
from .stopping import Status

Record = dict[str, Any]


class History:
    def __init__(self, problem: Problem, report: Callable[[Record], None] | None = None) -> None:
        """Make it before the first pass: it counts from then."""
        self._problem, self._report = problem, report
        self._clock, self._passes = time.perf_counter(), problem.passes
        self.records: list[Record] = []
        self.iterations = 0

    def add(self, status: Status, last: bool) -> None:
        """The excess is an estimate until the `last` record."""
        step = status.step
        self.iterations += step.iterations
        record = {
            "epoch": float(self.iterations),
            "n_accesses": (self._problem.passes - self._passes) * self._problem.shape.n,
            "objective": step.objective.value(step.point.theta, step.point.totals.loss)
            / step.objective.factor,
            "seconds": time.perf_counter() - self._clock,
            "delta": step.objective.delta,
            "excess": status.excess if last else status.estimate,
        }
        self.records.append(record)
        if self._report:
            self._report(record)
