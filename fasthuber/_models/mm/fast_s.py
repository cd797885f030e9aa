"""The steps of fast-S (Salibián-Barrera and Yohai, 2006), for many starts at once.

A start fits a few random rows exactly. A row that adds no new direction is passed over, so rare
dummies make no start singular (Koller and Stahel, 2017). Each refinement is one step towards the
M-scale and one of reweighted least squares, and it lowers the scale.
"""

from functools import cached_property

import numpy as np

from ..._kernels.arrays import Array
from ..._solvers.scale.m_scale import TUNING, log_step
from ..._solvers.scale.rule import GAUSSIAN_MAD

_MEDIAN_TO_THRESHOLD = TUNING / GAUSSIAN_MAD  # This holds for Gaussian noise, and is a first guess.
_NEW_DIRECTION = 1e-10  # A row adds a direction if more than this share of its square is new.
_SCALE_STEPS, _SCALE_RTOL = 50, 1e-9  # Newton's method for the M-scale usually needs 5 steps.
_ROUGH_STEPS = 2  # The scale of a raw start gets at most this many Newton steps.
# They end at a change of this share. The error is then about its square, which will do.
_ROUGH_RTOL = 0.05
_SETTLED = 1e-7  # A step that gains this share of the squared threshold ends the refinement.
_RIDGE = 1e-11  # This share of a column's square lets collinear columns be solved.
_BATCH_VALUES = 1 << 15  # The residuals of a batch of starts stay in the cache.
_MOST_PAIR_VALUES = 1 << 21  # The products of all pairs of columns may take 16 MB.


class SearchRows:
    """A few dense rows. Each method takes `thetas`, which has a row for each fit."""

    def __init__(self, A: Array, y: Array, weights: Array, share: float, least: float) -> None:
        """`A` includes any column of ones. The M-scale's mean loss is `share` of the greatest, and
        a fit whose threshold is below `least` is exact.
        """
        self.A, self.y, self.weights = A, y, weights / weights.sum()
        self._share, self._least = share, least
        self._columns = np.ascontiguousarray(A.T)

    def draw_starts(self, count: int, rng: np.random.Generator) -> Array:
        sizes = [len(batch) for batch in self._batches(np.empty(count))]
        return np.vstack([self._fit_random_rows(size, rng) for size in sizes])

    def refine(self, thetas: Array, steps: int, guess: float = 0.0) -> tuple[Array, Array]:
        """Better fits, and their thresholds. Without a `guess` at those, medians give one."""
        with np.errstate(all="ignore"):  # A start through an outlier may overflow, and then loses.
            results = [self._refine(batch.copy(), steps, guess) for batch in self._batches(thetas)]
        thetas, thresholds = map(np.concatenate, zip(*results, strict=True))
        return thetas, np.nan_to_num(thresholds, nan=np.inf)

    def _batches(self, items: Array) -> list[Array]:
        size = max(_BATCH_VALUES // max(len(self.A), self.A.shape[1] ** 2 // 8), 1)
        return [items[k : k + size] for k in range(0, len(items), size)]

    def _fit_random_rows(self, count: int, rng: np.random.Generator) -> Array:
        """By Gram and Schmidt's method, one row of each start at a time."""
        n, size = self.A.shape
        thetas, bases = np.zeros((count, size)), np.zeros((count, size, size))
        squares = np.einsum("ij,ij->i", self.A, self.A)
        for rank, rows in enumerate(rng.choice(n, (size, count), p=self.weights)):
            new = _project_out(self.A[rows], bases[:, :rank])
            stuck = np.flatnonzero(np.square(new).sum(axis=1) <= _NEW_DIRECTION * squares[rows])
            if len(stuck):  # The rows that add a direction are those that a random new one meets.
                probes = _project_out(rng.standard_normal((len(stuck), size)), bases[stuck, :rank])
                adds = np.square(probes @ self._columns) > _NEW_DIRECTION * squares
                running = np.cumsum(adds * self.weights, axis=1)
                marks = rng.random((len(stuck), 1)) * running[:, -1:]
                rows[stuck] = (running > marks).argmax(axis=1)
                new[stuck] = _project_out(self.A[rows[stuck]], bases[stuck, :rank])
            lengths = np.square(new).sum(axis=1)
            lengths[lengths <= _NEW_DIRECTION * squares[rows]] = np.inf
            misses = self.y[rows] - np.einsum("kj,kj->k", self.A[rows], thetas)
            thetas += new * (misses / lengths)[:, None]
            bases[:, rank] = new / np.sqrt(lengths)[:, None]
        return thetas

    @cached_property
    def _pairs(self) -> Array | None:
        n, size = self.A.shape
        if n * size * size > _MOST_PAIR_VALUES:
            return None
        return np.einsum("ij,ik->ijk", self.A, self.A).reshape(n, -1)

    def _grams(self, weights: Array) -> Array:
        size = self.A.shape[1]
        if self._pairs is not None:
            return (weights @ self._pairs).reshape(-1, size, size)
        return np.array([(self._columns * row) @ self.A for row in weights])

    def _refine(self, thetas: Array, steps: int, guess: float) -> tuple[Array, Array]:
        r = thetas @ self._columns - self.y
        middle = len(self.y) // 2
        medians = np.zeros(len(r)) if guess else np.partition(np.abs(r), middle)[:, middle]
        c = np.maximum(_MEDIAN_TO_THRESHOLD * medians, max(guess, self._least))
        moving, diagonal = np.arange(len(thetas)), np.arange(thetas.shape[1])
        for _ in range(steps):
            own = r[moving]
            c[moving] *= np.exp(self._log_step(own, c[moving]))
            if not (inexact := c[moving] >= self._least).all():
                moving, own = moving[inexact], own[inexact]
            if not len(moving):
                break
            weights = _root_weights(own, c[moving])
            weights *= weights
            weights *= self.weights
            grams, descents = self._grams(weights), -((weights * own) @ self.A)
            grams[:, diagonal, diagonal] *= 1 + _RIDGE
            grams[:, diagonal, diagonal] += grams[:, diagonal, diagonal] == 0
            moves = np.linalg.solve(grams, descents[..., None])[..., 0]
            thetas[moving] += moves
            own += moves @ self._columns
            r[moving] = own
            moving = moving[np.einsum("kj,kj->k", moves, descents) >= _SETTLED * c[moving] ** 2]
        return thetas, self._thresholds(
            r, c, _SCALE_RTOL if guess or steps > _ROUGH_STEPS else _ROUGH_RTOL
        )

    def _log_step(self, r: Array, c: Array) -> Array:
        roots = _root_weights(r, c)
        powers = roots * roots
        squares = powers @ self.weights
        powers *= roots
        cubes = powers @ self.weights
        return log_step((1 - cubes) / 6, squares - cubes, 1.0, self._share)

    def _thresholds(self, r: Array, c: Array, rtol: float) -> Array:
        unsettled = np.flatnonzero(c >= self._least)
        for step in range(_SCALE_STEPS):
            if not len(unsettled):
                break
            change = self._log_step(r[unsettled], c[unsettled])
            # Halving ends a cycle.
            c[unsettled] *= np.exp(change if step < _SCALE_STEPS // 2 else change / 2)
            unsettled = unsettled[(np.abs(change) >= rtol) & (c[unsettled] >= self._least)]
        return c


def _root_weights(r: Array, c: Array) -> Array:
    """`bisquare_root_weight` for a line of residuals each. It works in place, which is faster."""
    roots = r * (1 / c[:, None])
    roots *= roots
    np.subtract(1.0, roots, out=roots)
    return np.maximum(roots, 0.0, out=roots)


def _project_out(vectors: Array, bases: Array) -> Array:
    """What is left of each vector beside its own orthonormal rows of `bases`."""
    overlaps = bases @ vectors[..., None]
    return vectors - (overlaps.transpose(0, 2, 1) @ bases)[:, 0]
