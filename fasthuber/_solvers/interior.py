"""Fit a quantile's exact loss by an interior-point method (Portnoy and Koenker, 1997).

A quantile's fit passes through as many rows as it has columns. Where that is a large share of the
rows, Newton's method on a smoothed loss finds them a few at a time, in a hundred steps or more.
This method takes about twenty, whatever their number, with Mehrotra's predictor and corrector.

A residual is split into two positive parts, `r = above − below`. Its dual value `ν` lies between
the loss's two slopes, with the slacks `high − ν` and `ν − low`. Each part pairs with one slack. At
the optimum the pairs' products are 0, and the steps lower them all together.
"""

import numpy as np
from scipy.linalg import lapack

from .._data.blocks import Block
from .._kernels.arrays import Array, dot
from .._kernels.loss import Loss
from .._linalg.penalty import rows_gap
from .first_order import FirstOrder, weighted_sum
from .state import State, evaluate
from .task import Goal, Patience

_SIGNS = np.array([[-1.0], [1.0]])  # how the two slacks change with the dual value
_TO_BOUNDARY = 0.9995  # A step goes at most this share of the way to where a part or a slack is 0.
# This share of the diagonal is added to the Gram matrix, so that collinear columns stay still.
_LEAST_DAMPING = 1e-14
_REFINEMENTS = 3  # Balancing the dual values this often leaves only rounding error.


def _gram(block: Block, centre: Array, curvatures: Array) -> Array:
    return block.X.weighted_gram(centre, block.weights * curvatures[block.part])


def _fitted(block: Block, theta: Array) -> list[Array]:
    return [block.X.matvec(theta[:-1], theta[-1])]


class InteriorPoint(FirstOrder):
    name = "newton"
    patience = Patience(trial=30, budget=60)
    bounds_itself = True

    def start(self, theta: Array, goal: Goal, near: bool) -> State:
        """Start where all products are equal, which keeps a gross outlier from dominating them."""
        problem, loss = self.problem, goal.objective.loss
        self._shares = problem.local.weights_or_ones / problem.weight
        self._centre = problem.centre * problem.fit_intercept
        self._ridge = np.append(np.full(problem.d, goal.objective.penalty.curvature), 0.0)
        self._theta = theta
        point = evaluate(problem, theta, loss, None)
        r = np.concatenate([line.r for line in point.lines]) * (self._shares > 0)
        least = goal.objective.delta / 2
        lesser = least + 2 * least**2 / (np.abs(r) + np.hypot(r, 2 * least))
        self._parts = lesser + np.maximum([r, -r], 0.0)
        self._slacks = least * goal.objective.delta / self._parts
        return State(goal.objective, point)

    def step(self, last: State, goal: Goal) -> State:
        objective, parts, slacks = goal.objective, self._parts, self._slacks
        self._factorise()

        # The predictor aims at products of 0. How far it gets sets the corrector's aim.
        products = parts * slacks
        _, part_moves, slack_moves = self._direction(-products, objective.loss)
        t = self._longest(part_moves, slack_moves)
        reached = (parts + t * part_moves) * (slacks + t * slack_moves)
        now, then = (dot(self._shares, values.sum(axis=0)) / 2 for values in (products, reached))
        aim = now * (then / now) ** 3
        changes = aim - products - part_moves * slack_moves
        move, part_moves, slack_moves = self._direction(changes, objective.loss)
        t = self._longest(part_moves, slack_moves)
        self._theta = self._theta + t * move
        self._parts, self._slacks = parts + t * part_moves, slacks + t * slack_moves

        point = evaluate(
            self.problem, self._theta, objective.loss, None, self._duals(objective.loss)
        )
        # Products far below the goal show that only rounding stands between the fit and a proof.
        return State(objective, point, 1, rows_gap(point.totals), failed=not now > 1e-6 * goal.gap)

    def certify(self, state: State, goal: Goal) -> None:
        """Balance the dual values for every column, by the last system, and bound the gap."""
        if not state.iterations:
            return
        duals = self._duals(state.objective.loss)
        for _ in range(_REFINEMENTS):
            duals += self._curvatures * self._least_squares(duals)[1]
        state.bound = self.gaps(state.objective, state.point, duals)[0]

    def _duals(self, loss: Loss) -> Array:
        """Take each dual value from its nearer bound, which keeps its digits."""
        to_high, to_low = self._slacks
        return np.where(to_high < to_low, loss.high - to_high, loss.low + to_low)

    def _longest(self, part_moves: Array, slack_moves: Array) -> float:
        shrinking = max((-part_moves / self._parts).max(), (-slack_moves / self._slacks).max())
        return _TO_BOUNDARY / max(shrinking, _TO_BOUNDARY)

    def _direction(self, changes: Array, loss: Loss) -> tuple[Array, Array, Array]:
        """Return Newton's moves of theta, the parts and the slacks, for these `changes` of the
        products.
        """
        parts, slacks, has_weight = self._parts, self._slacks, self._shares > 0
        offsets = changes[0] / slacks[0] - changes[1] / slacks[1]
        move, fitted = self._least_squares(self._duals(loss) - self._curvatures * offsets)
        slack_moves = _SIGNS * (has_weight * self._curvatures * (fitted - offsets))
        return move, has_weight * (changes - parts * slack_moves) / slacks, slack_moves

    def _factorise(self) -> None:
        """Factorise the Hessian of least squares in which a row near the fit weighs most."""
        problem = self.problem
        self._curvatures = 1 / (self._parts / self._slacks).sum(axis=0)
        gram = problem.scan(_gram, self._centre, self._curvatures)  # Its upper triangle counts.
        may_move = np.append(self.usable, problem.fit_intercept)
        self._scales = may_move / np.sqrt(np.where(may_move, gram.diagonal() + self._ridge, 1.0))
        gram *= self._scales
        gram *= self._scales[:, None]
        damping, failed = _LEAST_DAMPING, True
        while failed and damping < 1:
            np.fill_diagonal(gram, 1 + damping)
            self._factor, failed = lapack.dpotrf(gram.T, lower=True, clean=False)
            damping *= 100

    def _least_squares(self, slopes: Array) -> tuple[Array, Array]:
        """Return the move that cancels the gradient of these `slopes`, and its fitted values."""
        gradient = self.problem.scan(weighted_sum, slopes) + self._ridge * self._theta
        gradient[:-1] -= self._centre * gradient[-1]
        move = -self._scales * lapack.dpotrs(self._factor, self._scales * gradient, lower=True)[0]
        move[-1] -= dot(self._centre, move[:-1])
        return move, np.concatenate(self.problem.scan(_fitted, move))
