"""Record a fit's progress after each step, for `history_` and the progress bar."""

import time
from collections.abc import Callable

from .problem import Problem
from .state import Record, State


class History:
    def __init__(self, problem: Problem, report: Callable[[Record], None] | None = None) -> None:
        """Start counting time and passes. Create this before the fit first reads the data."""
        self._problem, self._report = problem, report
        self._start_time = time.perf_counter()
        self._passes_at_start = problem.passes
        self.records: list[Record] = []
        self.iterations = 0

    def add(self, state: State, last: bool) -> None:
        """Record a state.

        Its excess is how far the objective is above its minimum, in the relative unit of `tol`. The
        `last` record holds a bound on that, and the others an estimate.
        """
        self.iterations += state.iterations
        passes = self._problem.passes - self._passes_at_start
        # The keys are public. An "epoch" is any solver's iteration, and an access is one row read.
        # A smoothed quantile loss is minimised as a multiple, `factor`, of the one that users see.
        record = {
            "epoch": float(self.iterations),
            "n_accesses": round(passes * self._problem.shape.n),
            "objective": state.value / state.objective.factor,
            "seconds": time.perf_counter() - self._start_time,
            "delta": state.delta,
            "excess": state.excess if last else state.estimated_excess,
        }
        self.records.append(record)
        if self._report:
            self._report(record)
