"""The fitting loop: it steps a solver, moves the threshold, keeps the history and stops."""

import copy
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from .._data.blocks import LocalBlocks
from .._data.inputs import Data, as_matrix
from .._data.matrix import frozen
from .._kernels.jit import Array
from .choice import make_solver, solver_name, wants_gram
from .penalty import Penalty
from .problem import Probe, Problem
from .solver import Aim, Progress, Settings, Solver
from .threshold import Threshold

Record = dict[str, Any]
_PATIENCE = 5000  # passes without progress, after which Newton's method gives up
_SMALL = 20_000  # stored values up to which a few more steps cost nothing


class Outcome(NamedTuple):
    theta: Array
    delta: float
    at_floor: bool
    solver: str
    n_iter: int
    converged: bool
    excess: float
    mismatch: float
    probe: Probe  # at `theta`, until the problem's next pass
    history: list[Record]


class Fit:
    """Fits one problem. A later `run` starts where the last one ended, as a path needs."""

    def __init__(
        self, problem: Problem, threshold: Threshold, settings: Settings, start: Array | None = None
    ) -> None:
        self.problem, self.threshold, self.settings = problem, threshold, settings
        self._start = start
        self.solver: Any = None

    def run(self, penalty: Penalty, report: Callable[[Record], None] | None = None) -> Outcome:
        self._given, self._report, self._clock = penalty, report, time.perf_counter()
        self._history: list[Record] = []
        self._n_iter, self._passes = 0, 0.0
        resting = self._begin()
        if resting:
            return self._outcome(self.solver.theta, resting)
        threshold, most = self.threshold, self.settings.max_iter
        best = np.inf, self.solver.theta, threshold.delta
        polish, progressed, lowest = 0, 0.0, np.inf
        while True:
            progress = self._step(self.solver.step, self._aim(), most - self._n_iter)
            self._look(progress.probe)
            if self._settled() and self._excess(progress, progress.estimate) <= self.settings.tol:
                progress = self._step(self.solver.certify, self._aim(), progress)
            excess = self._record(progress)
            spent = self._n_iter >= most
            if self._done(progress):
                # Small fits are compared digit by digit with other programs'.
                small = self.problem.blocks.stored <= _SMALL and self.solver.name == "newton"
                polish += 1
                if spent or not small or polish > 6 or threshold.mismatch <= self.settings.tol:
                    return self._outcome(self.solver.theta, progress)
            rank = max(excess, threshold.mismatch**2)
            newton = self.solver.name == "newton"
            if rank < 0.9 * best[0] or threshold.delta < lowest / 2:
                progressed, lowest = self._passes, min(lowest, threshold.delta)
            if rank <= best[0] or (newton and threshold.delta == best[2]):
                best = min(rank, best[0]), self.solver.theta, threshold.delta
            if spent or self.solver.stuck or (newton and self._passes > progressed + _PATIENCE):
                return self._give_up(*best[1:])
            if polish or threshold.mismatch > self._rtol / 2:
                # With many rows a column, the median hardly feels the error of a Newton step.
                threshold.move(progress.estimate / 100 if self._tall else progress.estimate)
            if self._should_switch():
                self._use("newton", self.solver.theta, True)

    @property
    def _rtol(self) -> float:
        return min(self.settings.tol**0.5, 0.1) / 2

    @property
    def _tall(self) -> bool:
        return self.solver.name == "newton" and self.problem.blocks.n > 200 * self.problem.d

    def _begin(self) -> Progress | None:
        """Set up a solver. Returns the progress of a warm start that is already optimal."""
        problem, penalty = self.problem, self._given
        name = solver_name(self.settings, penalty, problem.blocks)
        if self.solver:
            self.threshold.begin(problem, self.solver.theta)
            leapt = self.solver.leap(self._aim()) if self._tall else None
            if leapt:
                self._passes += 1
                self._look(leapt)
                self.threshold.adopt()
            return None
        theta = self._start
        if theta is None and name == "newton":
            theta = self._fit_sample()
        near = theta is not None
        if theta is None:
            theta = np.append(np.zeros(problem.d), problem.level if problem.fit_intercept else 0.0)
        w = np.maximum(theta[:-1], 0.0) if penalty.positive else theta[:-1]
        theta = np.append(w, theta[-1] if problem.fit_intercept else 0.0)
        self.threshold.begin(problem, theta)
        warm = self._start is not None
        probe = self._use("newton" if warm else name, theta, near)
        progress = Progress(probe, np.inf, np.inf)
        if near:
            self._look(probe)
        if warm and self._settled():
            progress = self._step(self.solver.check, self._aim(), 10 * self._aim().goal)
        self._record(progress)
        if warm and self._done(progress):
            self.solver.name = name
            return progress
        if warm and name != "newton":
            self._use(name, theta, True)
        if near and not self.threshold.at_floor:
            self.threshold.adopt()
        return None

    def _fit_sample(self) -> Array | None:
        """On tall data, most of the way can be gone on a small share of the rows."""
        blocks, d = self.problem.blocks, self.problem.d
        if not (isinstance(blocks, LocalBlocks) and wants_gram(blocks, self._given)):
            return None
        X, y, weights = blocks.data
        size = min(X.n // 8, max(150 * d, 4000), (1 << 21) * X.n // (X.stored + X.n))
        if size < max(10 * d, 1000):
            return None
        rows = np.arange(size) * (X.n // size)
        rows += np.random.default_rng(0).integers(X.n // size, size=size)
        weights = None if weights is None else frozen(weights[rows])
        if weights is not None and np.count_nonzero(weights) < 5 * d:
            return None
        data = Data(as_matrix(X.take(rows), blocks.pool), frozen(y[rows]), weights)
        sample = Problem(LocalBlocks(data, blocks.pool), self.problem.fit_intercept)
        threshold = copy.copy(self.threshold)
        outcome = Fit(sample, threshold, Settings("newton", tol=1e-3, max_iter=30)).run(self._given)
        if threshold.at_floor or not outcome.converged:
            return None
        self.threshold.delta = threshold.delta
        return outcome.theta

    def _use(self, name: str, theta: Array, near: bool) -> Probe:
        threshold = self.threshold
        probe = self.problem.move_to(theta, threshold.delta, threshold.guess, near)
        penalty = threshold.penalty(self._given)
        self.solver = make_solver(
            name, self.problem, theta, threshold.delta, penalty, self.settings
        )
        self._passes += self.solver.passes + bool(theta[:-1].any())
        self._unit = self._unit_at(probe)
        return probe

    def _should_switch(self) -> bool:
        """Whether "auto" should leave SDCA, whose steady rate tells how long it will need."""
        if self.settings.solver != "auto" or self.solver.name != "sdca" or self._n_iter < 15:
            return False
        now = self._history[-1]
        before = next(r for r in reversed(self._history) if r["epoch"] <= now["epoch"] - 10)
        if self.threshold.mismatch**2 > now["excess"] or now["excess"] <= 0:
            return False
        fall = np.log(max(before["excess"], 1e-300) / now["excess"])
        rate = fall / (now["epoch"] - before["epoch"])
        return bool(np.log(now["excess"] / self.settings.tol) > 150 * rate)

    def _step(self, action: Callable[..., Progress], *args: Any) -> Progress:
        solver: Solver = self.solver
        self._n_iter, self._passes = self._n_iter - solver.iterations, self._passes - solver.passes
        progress = action(*args)
        self._n_iter, self._passes = self._n_iter + solver.iterations, self._passes + solver.passes
        self._unit = self._unit_at(progress.probe)
        return progress

    def _aim(self) -> Aim:
        threshold = self.threshold
        final = threshold.mismatch <= 4 * self._rtol
        goal = self.settings.tol * self._unit
        return Aim(threshold.delta, threshold.penalty(self._given), goal, final, threshold.guess)

    def _look(self, probe: Probe) -> None:
        self.threshold.look(self.problem, probe, self.solver.theta, self._rtol)

    def _settled(self) -> bool:
        return self.threshold.mismatch <= self._rtol

    def _done(self, progress: Progress) -> bool:
        return self._settled() and self._excess(progress, progress.bound) <= self.settings.tol

    def _unit_at(self, probe: Probe) -> float:
        """Half the mean of ψ², kept above what rounding lets a solver resolve."""
        theta = self.solver.theta
        noise = self.problem.rounding(theta) / max(self.settings.tol, 1e-6) ** 0.5
        size = max(probe.squares**0.5, noise)
        # Only an exact fit needs the threshold's floor, which gross outliers can set.
        return (size if probe.beyond else self.problem.floored(size, theta)) ** 2 / 2

    def _objective(self, probe: Probe) -> float:
        return probe.loss + self.threshold.penalty(self._given).value(self.solver.theta[:-1])

    def _excess(self, progress: Progress, gap: float) -> float:
        """The optimum's unit is at least `(√unit − √gap)²`, and its objective at least 0."""
        share = max(min(gap, self._objective(progress.probe)), 0.0) / self._unit
        return share / (1 - min(share**0.5, 0.5)) ** 2

    def _record(self, progress: Progress) -> float:
        done = self._done(progress)
        record = {
            "epoch": float(self._n_iter),
            "n_accesses": round(self._passes * self.problem.blocks.n),
            "objective": self._objective(progress.probe),
            "seconds": time.perf_counter() - self._clock,
            "delta": self.threshold.delta,
            "excess": self._excess(progress, progress.bound if done else progress.estimate),
        }
        self._history.append(record)
        if self._report:
            self._report(record)
        return record["excess"]

    def _give_up(self, theta: Array, delta: float) -> Outcome:
        """Measure the best point properly."""
        name, self.threshold.delta = self.solver.name, delta
        self._use("newton", theta, True)
        checks = [self.solver.check(self._aim())]
        while len(checks) < 3 and checks[-1].bound > self._aim().goal:  # dual values improve
            checks.append(self.solver.check(self._aim(), 0.0))
        progress = min(checks, key=lambda check: check.bound)
        self._look(progress.probe)
        return self._outcome(self.solver.theta, progress)._replace(solver=name)

    def _outcome(self, theta: Array, progress: Progress) -> Outcome:
        threshold = self.threshold
        return Outcome(
            theta,
            threshold.delta,
            threshold.at_floor,
            self.solver.name,
            self._n_iter,
            self._done(progress),
            self._excess(progress, progress.bound),
            threshold.mismatch,
            progress.probe,
            self._history,
        )
