"""The records of a fit's progress, which become `history_` and feed the progress bar."""

import time
from collections.abc import Callable

from .problem import Problem
from .state import Record, State


class History:
    def __init__(self, problem: Problem, report: Callable[[Record], None] | None = None) -> None:
        """Make it before the first pass: it counts from then."""
        self._problem, self._report = problem, report
        self._clock, self._passes = time.perf_counter(), problem.passes
        self.records: list[Record] = []
        self.iterations = 0

    def add(self, state: State, last: bool) -> None:
        """The excess is an estimate until the `last` record."""
        self.iterations += state.iterations
        record = {
            "epoch": float(self.iterations),
            "n_accesses": (self._problem.passes - self._passes) * self._problem.shape.n,
            "objective": state.value / state.objective.factor,
            "seconds": time.perf_counter() - self._clock,
            "delta": state.delta,
            "excess": state.excess if last else state.estimated_excess,
        }
        self.records.append(record)
        if self._report:
            self._report(record)
