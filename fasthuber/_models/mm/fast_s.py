"""Take the steps of fast-S (Salibián-Barrera and Yohai, 2006), for many starts at once.

Fast-S looks for the fit with the least M-scale: the scale at which the mean bisquare loss is a
given share of the greatest. Here `r` has a row of residuals for each fit, and `c` holds each fit's
threshold, which is a fixed multiple of its scale.

A start fits a few random rows exactly. A row that adds no new direction is passed over, so rare
dummies make no start singular (Koller and Stahel, 2017). Each refinement is one step towards the
M-scale and one of reweighted least squares, and it lowers the scale.
"""

from functools import cached_property

import numpy as np

from ..._kernels.arrays import Array
from ..._solvers.scale.m_scale import TUNING, log_step
from ..._solvers.scale.rule import GAUSSIAN_MAD

# This times the median absolute residual is a first threshold, which is right for Gaussian noise.
_MEDIAN_TO_THRESHOLD = TUNING / GAUSSIAN_MAD
# A row adds a direction if more than this share of its squared length lies outside the span of the
# earlier rows.
_NEW_DIRECTION = 1e-10
# Newton's method for the M-scale usually needs 5 steps, so this limit is only a guard.
_SCALE_STEPS = 50
_SCALE_RTOL = 1e-9  # The M-scale is final once a step changes it by less than this share.
# Starts that get at most this many refinements are only being ranked, so a rough scale will do.
_ROUGH_STEPS = 2
# A rough scale is final once a step changes it by less than this share. Its error is then about the
# square of that.
_ROUGH_RTOL = 0.05
_SETTLED = 1e-7  # A step that gains this share of the squared threshold ends the refinement.
# Adding this share to a Gram matrix's diagonal lets collinear columns be solved.
_RIDGE = 1e-11
# A batch of starts has about this many residuals, so that they stay in the cache.
_BATCH_VALUES = 1 << 15
# The products of all pairs of columns are stored if they have at most this many values (16 MB).
_MOST_PAIR_VALUES = 1 << 21


class SearchRows:
    """Draws and refines fits to a few dense rows. `thetas` always has a row for each fit."""

    def __init__(
        self, A: Array, y: Array, weights: Array, share: float, least_threshold: float
    ) -> None:
        """Store the design `A`, which includes any column of ones.

        The M-scale's mean loss is `share` of the greatest. A fit whose threshold is below
        `least_threshold` is exact.
        """
        self.A, self.y, self.weights = A, y, weights / weights.sum()
        self._share, self._least_threshold = share, least_threshold
        self._columns = np.ascontiguousarray(A.T)

    def draw_starts(self, count: int, rng: np.random.Generator) -> Array:
        sizes = [len(batch) for batch in self._batches(np.empty(count))]
        return np.vstack([self._fit_random_rows(size, rng) for size in sizes])

    def refine(self, thetas: Array, steps: int, guess: float = 0.0) -> tuple[Array, Array]:
        """Refine each fit for up to `steps` steps, and return the fits and their thresholds.

        `guess` is a first threshold for all. If it is 0, each fit's median residual gives one.
        """
        with np.errstate(all="ignore"):  # A start through an outlier may overflow, and then loses.
            results = [self._refine(batch.copy(), steps, guess) for batch in self._batches(thetas)]
        thetas, thresholds = map(np.concatenate, zip(*results, strict=True))
        return thetas, np.nan_to_num(thresholds, nan=np.inf)

    def _batches(self, items: Array) -> list[Array]:
        size = max(_BATCH_VALUES // max(len(self.A), self.A.shape[1] ** 2 // 8), 1)
        return [items[k : k + size] for k in range(0, len(items), size)]

    def _fit_random_rows(self, count: int, rng: np.random.Generator) -> Array:
        """Return `count` fits, each of which passes exactly through its own random rows.

        Each round adds a row to every fit. By Gram-Schmidt, the fit moves only along the part of
        that row which is orthogonal to the earlier ones, so those stay fitted.
        """
        n, n_columns = self.A.shape
        thetas, bases = np.zeros((count, n_columns)), np.zeros((count, n_columns, n_columns))
        squares = np.einsum("ij,ij->i", self.A, self.A)
        for rank, rows in enumerate(rng.choice(n, (n_columns, count), p=self.weights)):
            new = _project_out(self.A[rows], bases[:, :rank])
            stuck = np.flatnonzero(np.square(new).sum(axis=1) <= _NEW_DIRECTION * squares[rows])
            if len(stuck):
                # Draw again among the rows that add a direction. They are the ones that aren't
                # orthogonal to a random probe from outside the span of the earlier rows.
                probes = _project_out(
                    rng.standard_normal((len(stuck), n_columns)), bases[stuck, :rank]
                )
                adds = np.square(probes @ self._columns) > _NEW_DIRECTION * squares
                cumulative = np.cumsum(adds * self.weights, axis=1)
                draws = rng.random((len(stuck), 1)) * cumulative[:, -1:]
                rows[stuck] = (cumulative > draws).argmax(axis=1)
                new[stuck] = _project_out(self.A[rows[stuck]], bases[stuck, :rank])
            new_squares = np.square(new).sum(axis=1)
            # If no row adds a direction, dividing by infinity leaves the fit as it is.
            new_squares[new_squares <= _NEW_DIRECTION * squares[rows]] = np.inf
            misses = self.y[rows] - np.einsum("kj,kj->k", self.A[rows], thetas)
            thetas += new * (misses / new_squares)[:, None]
            bases[:, rank] = new / np.sqrt(new_squares)[:, None]
        return thetas

    @cached_property
    def _pairs(self) -> Array | None:
        """Return each row's outer product, flattened, or None if they would take too much room."""
        n, n_columns = self.A.shape
        if n * n_columns * n_columns > _MOST_PAIR_VALUES:
            return None
        return np.einsum("ij,ik->ijk", self.A, self.A).reshape(n, -1)

    def _grams(self, weights: Array) -> Array:
        """Return the weighted Gram matrix of `A` for each row of `weights`."""
        n_columns = self.A.shape[1]
        if self._pairs is not None:
            return (weights @ self._pairs).reshape(-1, n_columns, n_columns)
        return np.array([(self._columns * row) @ self.A for row in weights])

    def _refine(self, thetas: Array, steps: int, guess: float) -> tuple[Array, Array]:
        """Refine one batch in place. A fit leaves `moving` once it is exact or has settled."""
        r = thetas @ self._columns - self.y
        middle = len(self.y) // 2
        medians = np.zeros(len(r)) if guess else np.partition(np.abs(r), middle)[:, middle]
        c = np.maximum(_MEDIAN_TO_THRESHOLD * medians, max(guess, self._least_threshold))
        moving = np.arange(len(thetas))
        diagonal = np.arange(thetas.shape[1])
        for _ in range(steps):
            moving_r = r[moving]
            # Take one Newton step towards the M-scale.
            c[moving] *= np.exp(self._log_step(moving_r, c[moving]))
            if not (inexact := c[moving] >= self._least_threshold).all():
                moving, moving_r = moving[inexact], moving_r[inexact]
            if not len(moving):
                break
            # Take one step of reweighted least squares.
            weights = _root_weights(moving_r, c[moving])
            weights *= weights
            weights *= self.weights
            grams = self._grams(weights)
            descents = -((weights * moving_r) @ self.A)
            grams[:, diagonal, diagonal] *= 1 + _RIDGE
            # A column that no weighted row has gets a 1 on the diagonal, and so doesn't move.
            grams[:, diagonal, diagonal] += grams[:, diagonal, diagonal] == 0
            moves = np.linalg.solve(grams, descents[..., None])[..., 0]
            thetas[moving] += moves
            moving_r += moves @ self._columns
            r[moving] = moving_r
            moving = moving[np.einsum("kj,kj->k", moves, descents) >= _SETTLED * c[moving] ** 2]
        return thetas, self._thresholds(
            r, c, _SCALE_RTOL if guess or steps > _ROUGH_STEPS else _ROUGH_RTOL
        )

    def _log_step(self, r: Array, c: Array) -> Array:
        """Return Newton's step in `log c` towards each fit's M-scale.

        With `t = max(1 − (r/c)², 0)`, a row's loss is `c² (1 − t³) / 6`, and `ψ(r) · r` is `c² (t²
        − t³)`. Both are passed on in units of `c²`.
        """
        roots = _root_weights(r, c)
        powers = roots * roots
        squares = powers @ self.weights
        powers *= roots
        cubes = powers @ self.weights
        return log_step((1 - cubes) / 6, squares - cubes, 1.0, self._share)

    def _thresholds(self, r: Array, c: Array, rtol: float) -> Array:
        """Solve for each fit's threshold by Newton's method, starting from `c` and in place."""
        unsettled = np.flatnonzero(c >= self._least_threshold)
        for step in range(_SCALE_STEPS):
            if not len(unsettled):
                break
            change = self._log_step(r[unsettled], c[unsettled])
            # Late steps are halved, in case Newton's method is going round in a cycle.
            c[unsettled] *= np.exp(change if step < _SCALE_STEPS // 2 else change / 2)
            unsettled = unsettled[
                (np.abs(change) >= rtol) & (c[unsettled] >= self._least_threshold)
            ]
        return c


def _root_weights(r: Array, c: Array) -> Array:
    """Return `max(1 − (r/c)², 0)`, the square root of the bisquare weight, with no temporaries."""
    roots = r * (1 / c[:, None])
    roots *= roots
    np.subtract(1.0, roots, out=roots)
    return np.maximum(roots, 0.0, out=roots)


def _project_out(vectors: Array, bases: Array) -> Array:
    """Remove from each vector its projection on the orthonormal rows of its entry in `bases`."""
    overlaps = bases @ vectors[..., None]
    return vectors - (overlaps.transpose(0, 2, 1) @ bases)[:, 0]
