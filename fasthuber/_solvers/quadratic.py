"""Newton's subproblem: the minimum of a quadratic model of the loss, plus the penalty.

The intercept is eliminated by centring, and columns are scaled by the model's diagonal, both
implicitly. With the Gram matrix at hand the model is solved by Cholesky's method. Otherwise, and
where that matrix is too near singular to be trusted, conjugate gradients multiply by X itself.
"""

from collections.abc import Callable

import numpy as np
from scipy.linalg import lapack

from .._kernels.jit import Array
from .curvature import FINEST, Curvature, diagonal_of
from .penalty import Penalty, dot

_RIDGE = 1e-11  # above the rounding of a scaled Gram matrix
_WORKING_SET = 800  # columns up to which an L1 step on wide data forms their Gram matrix
_ROUGH = 0.1  # a rough solve ends when its latest gain is this share of the mean gain


class Quadratic:
    """`times` multiplies by the loss's curvature, and `gram` gives it whole for a few columns.

    `gram` is None where some rows are gone. A duality gap of `goal` is small enough.
    """

    def __init__(
        self,
        curvature: Curvature,
        times: Callable[[Array], Array],
        gram: Callable[[Array], Curvature] | None,
        penalty: Penalty,
        goal: float,
    ) -> None:
        self.mean, self.diagonal = curvature.mean, diagonal_of(curvature.scatter)
        self.matrix = curvature.scatter if curvature.scatter.ndim == 2 else None
        resolution = 1e-20 if penalty.smooth else 1e-15
        resolution = resolution if gram and self.matrix is not None else 1e-12
        self.stiffness = curvature.stiffness(penalty.l2, resolution)
        self.usable = self.diagonal > 0
        self._times, self._gram, self.penalty, self.goal = times, gram, penalty, goal
        self._noise = np.where(self.usable, 1e-28 * curvature.total * self.mean**2, 1.0)
        self._noise += 1e-28 * self.diagonal
        self._curvature, self._damped = curvature, self.diagonal
        self._heavy: tuple[Array, Array] | None = None

    def couple(self, dense: Array) -> None:
        """Without the whole Gram matrix, use that of the largest `dense` columns.

        Such columns, a start and an end time for example, can be far nearer collinear than
        sparse ones ever are.
        """
        columns = np.flatnonzero(dense & self.usable)
        if self.matrix is not None or not self._gram or len(columns) < 2:
            return
        columns = np.sort(columns[np.argsort(self.diagonal[columns])[-64:]])
        self._heavy = columns, self._gram(columns).scatter
        size = np.sqrt(self.diagonal[columns])
        least = min(max(np.linalg.eigvalsh(self._heavy[1] / size / size[:, None])[0], 1e-12), 1.0)
        finer = self._curvature.stiffness(self.penalty.l2, max(1e-12 * least, FINEST))
        self.stiffness[columns], self._damped = finer[columns], self.diagonal.copy()
        self._damped[columns] *= least

    def solve(self, w: Array, pull: Array, finish: float) -> tuple[Array, Array]:
        """The move from `w`, where `pull` is minus the loss's gradient; and the pull after it.

        Iterations stop early unless the model falls by less than `finish`: then the fit may be
        over, and the answer must be exact enough to prove that.
        """
        if not self.penalty.smooth:
            return self._solve_orthants(w, pull, finish)
        move, bend = self._solve_linear(pull - self.penalty.l2 * w, self.usable, 0.0, finish)
        return move, pull - bend

    def _by_rows(self, move: Array) -> Array:
        out = self._times(np.append(move, -dot(self.mean, move)))
        return out[:-1] - out[-1] * self.mean

    def _product(self, move: Array) -> Array:
        return self._by_rows(move) if self.matrix is None else np.einsum("ij,j", self.matrix, move)

    def _solve_linear(
        self, force: Array, free: Array, damping: float, finish: float
    ) -> tuple[Array, Array]:
        """The best move of the `free` columns, and the loss's curvature times it."""
        force = force * free
        ridge = self._noise + self.penalty.l2
        if damping:
            ridge += damping * self._damped
        if not force.any():
            return force, np.zeros_like(force)
        if self.matrix is None:
            return self._iterate(force, free, ridge, self._inverse(free, ridge), finish, 5000)
        factor = _Factor(self.matrix, ridge, free)
        move = factor.solve(force, self.penalty.smooth)
        bend = self._product(move)
        left = (force - bend - ridge * move) * free
        if damping or self._gap(left) <= max(self.goal / 4, 1e-3 * dot(force, move)):
            return move, bend
        return self._iterate(force, free, ridge, factor.apply, np.inf, 100)

    def _inverse(self, free: Array, ridge: Array) -> Callable[[Array], Array]:
        """A preconditioner."""
        scales = free / (self.diagonal + ridge)
        if not (self._heavy and free[self._heavy[0]].any()):
            return lambda force: scales * force
        columns, matrix = self._heavy
        factor = _Factor(matrix, ridge[columns], free[columns])

        def apply(force: Array) -> Array:
            out = scales * force
            out[columns] = factor.apply(force[columns])
            return out

        return apply

    def _gap(self, left: Array) -> float:
        return dot(left, left / self.stiffness) / 2

    def _iterate(
        self,
        left: Array,
        free: Array,
        ridge: Array,
        inverse: Callable[[Array], Array],
        finish: float,
        most: int,
    ) -> tuple[Array, Array]:
        """Preconditioned conjugate gradients. `left` is the force, and is used up."""
        move, bend, search = np.zeros_like(left), np.zeros_like(left), inverse(left)
        size, gained, exact = dot(left, search), 0.0, False
        least = np.where(free, self.stiffness, 0.0)
        for count in range(1, most + 1):
            product = self._by_rows(search)
            bent = dot(search, product) + dot(search, ridge * search)
            if not (size > 0 and 2 * bent > dot(search, search * least)):
                # X is flat this way, so the force is rounding, and following it would never end.
                if self.matrix is not None and size <= self.goal:
                    bend += left
                break
            length = size / bent
            move += length * search
            product *= length
            bend += product
            left -= (product + length * ridge * search) * free
            gained += length * size / 2
            if self._gap(left) <= self.goal / 4:
                break
            if not exact and count * length * size / 2 <= _ROUGH * gained:
                exact = gained <= finish
                if not exact:
                    break
            scaled, before = inverse(left), size
            size = dot(left, scaled)
            search *= size / before
            search += scaled
        return move, bend

    def _solve_orthants(self, w: Array, start: Array, finish: float) -> tuple[Array, Array]:
        """An active-set method: guess the signs, solve, and drop the columns that cross zero.

        Dropping them all at once is quick, but may fail. With the Gram matrix they are then
        dropped one at a time, which can't; without it, the step is damped.
        """
        direct, careful = self.matrix is not None, False
        now, pull, gained, damping = w, start, 0.0, 1e-12 if direct else 1e-3
        for _ in range(100 if direct else 30):
            if self.penalty.gap(now, pull, self.stiffness) <= self.goal / 2 or damping > 1e12:
                break
            move = self._try_signs(now, pull, damping, finish - gained, careful)
            bend = self._product(move)
            gain = dot(move, pull - bend / 2) - self.penalty.rise(now, move)
            if gain <= 0 and -gain < 1e-6 * self.goal:
                gain = 0.0  # rounding hides the gain of a last correction
            elif gain <= 0:
                damping = damping if direct and not careful else max(damping * 30, 1e-4)
                careful = direct
                continue
            now, pull, gained = now + move, pull - bend, gained + gain
            damping = max(damping / 30, 1e-14)
            if gained > finish and gain <= (1e-4 if direct else 1.0) * gained:
                break
        return now - w, pull

    def _try_signs(
        self, now: Array, pull: Array, damping: float, finish: float, careful: bool
    ) -> Array:
        l2, l1, positive = self.penalty
        urge = (pull if positive else np.abs(pull)) - l1
        entering = np.flatnonzero((now == 0) & (urge > 0) & self.usable)
        active = int(np.count_nonzero(now))
        room = max(4, active // 8) if careful else max(64, active)
        if len(entering) > room:
            strength = urge[entering] / np.sqrt(self.diagonal[entering] + l2)
            entering = entering[np.argpartition(strength, -room)[-room:]]
        signs = np.sign(now)
        signs[entering] = np.sign(pull[entering])
        total, free = np.zeros_like(now), signs != 0
        if self.matrix is None and self._gram and 0 < np.count_nonzero(free) <= _WORKING_SET:
            gram = self._gram(np.flatnonzero(free))
            few = Quadratic(gram, gram.times, self._gram, self.penalty, self.goal / 4)
            total[free] = few.solve(now[free], pull[free], finish)[0]
            return total
        for left in range(2 if self.matrix is None else 200 if careful else 20, -1, -1):
            trial = now + total
            force = pull - l2 * trial - l1 * signs - damping * self._damped * total
            move, bend = self._solve_linear(force, free, damping, finish)
            crossed = (trial + move) * signs < 0
            if careful and crossed.any():
                lengths = -trial[crossed] / move[crossed]
                crossed[crossed] = lengths == lengths.min()
                move, bend = move * lengths.min(), bend * lengths.min()
            overshoot = (trial + move) * crossed
            total = np.where(crossed, -now, total + move)
            if not (left and crossed.any()):
                break
            pull, free = pull - bend, free & ~crossed
            if not careful:
                pull += self._product(overshoot)
        return total


class _Factor:
    """Cholesky's factor of `matrix + diag(ridge)` on the `free` columns, scaled, made definite."""

    def __init__(self, matrix: Array, ridge: Array, free: Array) -> None:
        self._free = free
        self._scale = 1 / np.sqrt((np.diagonal(matrix) + ridge)[free])
        self._scaled = (matrix if free.all() else matrix[np.ix_(free, free)]) * self._scale
        self._scaled *= self._scale[:, None]
        self._shift, failed = _RIDGE / 100, True
        while failed:
            self._shift *= 100
            np.fill_diagonal(self._scaled, 1 + self._shift)
            self._factor, failed = lapack.dpotrf(self._scaled.T, clean=False)

    def _spread(self, scaled: Array) -> Array:
        out = np.zeros(len(self._free))
        out[self._free] = scaled * self._scale
        return out

    def apply(self, force: Array) -> Array:
        return self._spread(lapack.dpotrs(self._factor, force[self._free] * self._scale)[0])

    def solve(self, force: Array, smooth: bool) -> Array:
        """`apply`, without the shift's bias. Unless `smooth`, forces do act where X is flat."""
        first = move = lapack.dpotrs(self._factor, force[self._free] * self._scale)[0]
        for _ in range(2):
            move = first + lapack.dpotrs(self._factor, self._shift * move)[0]
        if smooth and len(move) <= 64 and np.diagonal(self._factor).min() < 1e-3:
            # Where it is cheap, keep rounding noise out of combinations that are constant.
            values, vectors = np.linalg.eigh(self._scaled)
            flat = vectors[:, values < 1.2 * self._shift]
            move = move - flat @ (flat.T @ move)
        return self._spread(move)
