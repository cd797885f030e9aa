"""What the per-row solvers share: centred rows, epochs, and bounds on the excess."""

from typing import Any

import numpy as np

from .._data.blocks import Block, LocalBlocks
from .._data.matrix import frozen
from .._kernels import passes
from .._kernels.jit import Array
from .curvature import FINEST, Curvature, Moments, Past, moments
from .newton import Newton
from .penalty import Penalty, dot
from .problem import Probe, Problem, State
from .solver import Aim, Settings, Solver

_CALL_VALUES = 1 << 22  # work for one kernel call


def _squares(block: Block, state: State, centre: Array) -> Moments:
    return moments(block.X, centre, state.s, False)


def _room(_: Block, state: State, delta: float) -> tuple[float, float]:
    return dot(state.s, state.nu), dot(state.s, delta - np.abs(state.nu))


def _balance(block: Block, state: State, delta: float, shift: float) -> tuple[Array, State]:
    nu = state.nu - shift * (delta - np.abs(state.nu))
    forces = state.s * nu
    return np.append(block.X.pull_back(forces), forces.sum()), state._replace(nu=nu)


class Stochastic(Solver):
    """Kernels see columns about their means, where all rows store them, and `w` in those terms."""

    def __init__(self, problem: Problem, theta: Array, settings: Settings, full: bool) -> None:
        assert isinstance(problem.blocks, LocalBlocks)
        self.problem, self.settings, self.blocks = problem, settings, problem.blocks
        X, y, weights = self.blocks.data
        self.X = X.row_major()
        self.table = np.zeros((X.n, 4))  # side by side, a row's values cost one cache miss
        self.table[:, 1] = (1.0 if weights is None else weights) / problem.weight
        columns = Curvature.of(self.blocks.sum(_squares, problem.centre), problem.centre)
        self.columns = columns if problem.fit_intercept else columns.about_origin()
        self.usable = self.columns.scatter > 0
        self.centre = self.columns.mean * problem.full
        self.squares = self.columns.scatter + (self.columns.mean - self.centre) ** 2
        self.kernel_centre = frozen(self.centre) if self.centre.any() else None
        self.w = np.append(theta[:-1] * self.usable, 0.0)
        self._level = theta[-1] + dot(self.centre, theta[:-1])  # kept apart, or it eats digits
        self.table[:, 0] = y - self._level
        self.theta = self.point(self.w)
        self.penalty: Penalty | None = None
        self.passes, self._full = 1.0, full

    def uncentred(self, w: Array) -> Array:
        return np.append(w[:-1], w[-1] - dot(self.centre, w[:-1]))

    def point(self, w: Array) -> Array:
        theta = self.uncentred(w)
        theta[-1] += self._level
        return theta

    def past(self, penalty: Penalty, probe: Probe) -> Past:
        w = self.theta[:-1]
        gradient = np.append(-penalty.l2 * w - penalty.l1 * np.sign(w), 0.0)
        return Past(self.theta, gradient, self.columns * max(1 - probe.beyond, 0.01))

    def row_constants(self, reach: Array) -> Array:
        """Each row's weight times its squared norm, with `reach` as the columns' weights."""
        out = np.empty(self.X.n)

        def run(part: slice) -> None:
            passes.scaled_norms(self.X[part].rows, self.kernel_centre, reach, out[part])

        list(self.blocks.pool.map(run, self.X.parts()))
        out += reach[-1]
        out *= self.table[:, 1]
        self.passes += 1
        return out

    def stretches(self, sampler: Any, most: int, batch: int = 1) -> Any:
        """One epoch's rows, in stretches of whole batches and about `most` rows at most."""
        n = sampler.n
        size = min(most, _CALL_VALUES // (self.X.stored // self.X.n + 8))
        size = max(1, size // batch) * batch
        sampler.next_epoch()
        self.iterations, self.passes = self.iterations + 1, self.passes + 1
        return (sampler.rows(start, min(start + size, n)) for start in range(0, n, size))

    def gaps(self, aim: Aim) -> tuple[float, float]:
        """The duality gap at the blocks' dual values, and a hopeful estimate of the excess.

        A free intercept needs dual values that sum to 0, so each gives up a share of the room
        between it and its bound.
        """
        total, room = self.blocks.sum(_room, aim.delta) if self.problem.fit_intercept else (0, 0)
        balanced = abs(total) <= room
        shift = total / room if room and balanced else 0.0
        gradient = self.blocks.update(_balance, aim.delta, shift)
        self.passes += 1
        pull = self.columns.mean * gradient[-1] - gradient[:-1]
        rows, w = self.problem.probe(0.0, aim.delta, None).gap, self.theta[:-1]
        least = self.columns.stiffness(aim.penalty.l2, FINEST)
        hopeful = rows + aim.penalty.gap(w, pull, np.maximum(least, self.columns.scatter))
        if not balanced:
            return np.inf, hopeful + total**2 / 2
        return rows + aim.penalty.gap(w, pull, least), hopeful

    def newton_bound(self, aim: Aim) -> float:
        """A Newton step, which is not taken, gives far better dual values than ψ."""
        self.problem.move_to(self.theta, aim.delta, None)
        newton = Newton(self.problem, self.theta, aim.delta, self._full)
        bound = newton.check(aim).bound
        self.passes += newton.passes + 1
        return bound
