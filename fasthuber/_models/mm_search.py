"""Search a sample for the start of an S-estimate, by fast-S (Salibián-Barrera and Yohai, 2006).

The S-estimate has the least M-scale. Its bisquare threshold is a fixed multiple of that scale, so
fits are compared by their thresholds.
"""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from .._data.blocks import Block, LocalBlocks, spread_rows
from .._data.design import Design
from .._data.layouts import dense_design
from .._data.pool import Pool
from .._data.problem import Problem, weighted_sample
from .._kernels.arrays import Array, weighted_median
from .._solvers.task import Guess, Task
from .._solvers.threshold import GAUSSIAN_MAD, TUNING, MedianRule, log_step
from .solve import solve

# The sample
# ----------
# A uniform sample misses a column that is mostly 0, or two columns that rarely differ. So rows are
# also drawn in proportion to their leverage (Drineas, Mahoney and Muthukrishnan, 2006), and
# weighted by one over their chance. Each row is first scaled to unit length, or a few huge values
# would take all of their column's leverage and hide its other rows.

# A direction that few rows share gets about this many of them. Its outliers are then very unlikely
# to be the majority of the sample unless they nearly are in the data.
_ROWS_PER_DIRECTION = 80
_ENOUGH_VALUES = 30  # This many nonzero values of a uniform sample show a column's typical size.
# An eigenvalue of the Gram matrix below this share of the trace is taken for rounding.
_LEAST_EIGENVALUE = 1e-11


class Scaling(NamedTuple):
    """Centres some columns, divides them by their typical sizes, and appends the intercept's."""

    columns: Array
    centre: Array
    units: Array
    intercept: bool

    def apply(self, X: Design) -> Array:
        rows = np.empty((X.n, len(self.columns) + 1), order="F")  # NumPy is slow along short rows.
        np.subtract(_dense(X, self.columns), self.centre, out=rows[:, :-1])
        rows[:, -1] = self.intercept
        rows *= 1 / np.append(self.units, 1.0)
        return rows


def _dense(X: Design, columns: Array) -> Array:
    return (X if len(columns) == X.d else X.columns(columns)).toarray()


def typical_sizes(deviations: Array) -> Array:
    """Return the lower quartile of each column's nonzero absolute values, or 1 if it has none.

    Huge outliers hardly move that quartile.
    """
    magnitudes = np.sort(np.abs(deviations), axis=0)
    zero_counts = (magnitudes == 0).sum(axis=0)
    places = np.minimum(zero_counts + (len(magnitudes) - zero_counts) // 4, len(magnitudes) - 1)
    units = magnitudes[places, np.arange(len(places))]
    return np.where(units > 0, units, 1.0)


def _nonzero_values(block: Block, columns: Array, centre: Array) -> tuple[list[Array], ...]:
    """Collect each column's nonzero deviations from its centre, which are few."""
    found: tuple[list[Array], ...] = tuple([] for _ in columns)
    for part in block.X.chunks(len(columns)):
        deviations = _dense(block.X[part], columns) - centre
        for pieces, column in zip(found, deviations.T, strict=True):
            pieces.append(column[column != 0])
    return found


def _scaling(problem: Problem, columns: Array, uniform: Block, numeric: Array) -> Scaling:
    """Take the columns' centres and typical sizes from the `uniform` sample.

    A numeric column that seldom leaves its centre there gets its typical size from all rows.
    """
    values = _dense(uniform.X, columns).astype(np.float64)
    centre = np.median(values, axis=0) if problem.fit_intercept else np.zeros(len(columns))
    units = typical_sizes(values - centre)
    rare = ((values != centre).sum(axis=0) < _ENOUGH_VALUES) & np.isin(columns, numeric)
    if rare.any():
        found = problem.scan(_nonzero_values, columns[rare], centre[rare])
        units[rare] = [
            typical_sizes(np.concatenate([[0.0], *pieces])[:, None])[0] for pieces in found
        ]
    return Scaling(columns, centre, units, problem.fit_intercept)


def unit_rows(rows: Array) -> Array:
    """Scale each row to unit length. Rows of zeros stay as they are."""
    lengths = np.sqrt(np.einsum("ij,ij->i", rows, rows))
    return rows * (1 / np.where(lengths > 0, lengths, 1.0))[:, None]


def inverse_root(gram: Array) -> Array:
    """Return a matrix R such that `R @ R.T` is the pseudo-inverse of `gram`."""
    values, axes = np.linalg.eigh(gram)
    seen = values > _LEAST_EIGENVALUE * gram.trace()
    return axes[:, seen] / np.sqrt(values[seen])


def _leverages(rows: Array, root: Array) -> Array:
    """Return the leverage that each row has at unit length, where `root` whitens such rows."""
    whitened, squares = rows @ root, np.einsum("ij,ij->i", rows, rows)
    return np.einsum("ij,ij->i", whitened, whitened) / np.where(squares > 0, squares, 1.0)


def _gram(block: Block, scaling: Scaling) -> Array:
    """Sum the outer products of the block's rows of positive weight, each at unit length."""
    gram = np.zeros((len(scaling.columns) + 1,) * 2)
    for part in block.X.chunks(len(gram)):
        rows = unit_rows(scaling.apply(block.X[part]))
        rows = rows if block.weights[part].all() else rows[block.weights[part] > 0]
        gram += rows.T @ rows
    return gram


def _high_leverage_rows(
    block: Block, chance: float, scaling: Scaling, root: Array
) -> tuple[Array, Array]:
    """A row's chance is in proportion to its leverage. `root` whitens the rows at unit length."""
    chances = np.empty(block.X.n)
    for part in block.X.chunks(len(root)):
        chances[part] = _ROWS_PER_DIRECTION * _leverages(scaling.apply(block.X[part]), root)
    rows = np.flatnonzero((chances > chance) & (block.weights > 0))
    return rows, np.minimum(chances[rows], 1.0)


def search_sample(problem: Problem, columns: Array, numeric: Array, rows: int, seed: int) -> Block:
    """Draw about `rows` rows uniformly, and more of those with high leverage in `columns`."""
    uniform = problem.blocks.sample(rows, seed | 1)
    if uniform.X.n >= problem.count:
        return uniform
    scaling = _scaling(problem, columns, uniform, numeric)
    root = inverse_root(problem.scan(_gram, scaling))
    return weighted_sample(problem, rows, seed | 1, _high_leverage_rows, scaling, root)


# The steps
# ---------
# Many starts take their steps at once: `r` has a row of residuals for each, and `c` a threshold.
#
# A start fits a few random rows exactly. A row that adds no new direction is passed over, so rare
# dummies make no start singular (Koller and Stahel, 2017). Each refinement is one step towards the
# M-scale and one of reweighted least squares, and it lowers the scale.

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


# The search
# ----------
# Random starts are ranked by the scale, on which a direction that few rows share has little effect.
# So the best of them may be wrong along such a direction. Each rejected row then proposes the least
# change that would fit it, and a proposal is kept if it lowers the scale.

STARTS = 500  # As in R's lmrob, this many random starts are tried.
_GROUPS = 5  # They are split into this many groups, each with its own rows.
_KEPT = 2  # Each group keeps this many of its best starts.
# A sample with at most this many rows has many local minima, and its starts are cheap.
_SMALL_ROWS = 100
# A small sample gets this many times as many starts.
_SMALL_FACTOR = 4
_FIRST_STEPS = 2  # Every start is refined for this many steps, which is enough to rank it.
# The last refinement takes up to this many steps, which is enough to settle.
_LAST_STEPS = 200
_RANKING_STEPS = 10  # The best starts are ranked again after this many steps.
# Only this many starts get the last refinement, since their order seldom changes in it.
_POLISHED = 4
_GROUP_ROWS = 400  # A group of starts runs on this many rows, as in lmrob.
# A group runs on this many rows per column instead, if that is more.
_ROWS_PER_COLUMN = 10
# A row may propose a change of the fit if it lies this many thresholds off it, which the final loss
# would nearly reject.
_REJECTED = 2.0
# A row lies along a rare direction if its leverage is more than this many times the mean.
_RARE_LEVERAGE = 2.0
# The rows of rare directions get this relative weight when the size of a proposed change is
# measured.
_RARE_WEIGHT = 1e-5
_PROPOSALS = 16  # A round tries this many rows' proposals, and corrects one direction.
_ROUNDS_PER_COLUMN = 3  # There are at most this many rounds for each column.
_LEAST_GAIN = 1e-5  # A proposal must lower the scale by this share.
_DIFFERENT = 0.25  # Fits that differ by this many thresholds, on average, are different minima.


def sample_rows(columns: int) -> int:
    """Return how many rows the sample needs for all groups of starts."""
    return _GROUPS * max(_GROUP_ROWS, _ROWS_PER_COLUMN * (columns + 1))


def are_different(differences: Array, weights: Array | None, threshold: float) -> bool:
    """Judge from the differences of their fitted values whether two fits are different minima. A
    few huge differences decide nothing.
    """
    return bool(
        np.average(np.minimum(np.abs(differences), threshold), weights=weights)
        > _DIFFERENT * threshold
    )


def _huber_start(A: Array, y: Array, weights: Array) -> Array:
    """Fit Huber's loss roughly, at the usual 1.345 scales. `A` includes the intercept's column."""
    problem = Problem(LocalBlocks(Block(dense_design(A), y, weights), Pool(), large=False), False)
    task = Task(MedianRule(1.345), tol=1e-4, max_iter=20, certified=False)
    return solve(problem, task).theta[:-1]


class RandomSearch:
    """Searches a sample for the fits with the least scale.

    Columns are scaled to a typical size of 1, so that their units don't decide whether a row adds a
    new direction.
    """

    def __init__(
        self, sample: Block, intercept: bool, share: float, least_threshold: float
    ) -> None:
        """Prepare the sample. The scale is that at which the mean loss is `share` of the greatest,
        and a fit whose threshold is below `least_threshold` is exact.
        """
        values = sample.X.toarray()
        weights = sample.weights_or_ones
        centre = np.median(values, axis=0).astype(np.float64) if intercept else np.zeros(sample.X.d)
        units = typical_sizes(values - centre)
        self._scaling = Scaling(np.arange(sample.X.d), centre, units, intercept)
        self._offset = weighted_median(sample.y, weights) if intercept else 0.0
        self._share = share
        self._least_threshold = least_threshold
        self._whole = SearchRows(
            self._scaling.apply(sample.X), sample.y - self._offset, weights, share, least_threshold
        )

    def minima(self, seed: int, pool: Pool) -> list[Guess]:
        """Return the different local minima that are found, with their thresholds, best first.

        The best random starts of each group compete on the whole sample with three other starts:
        Huber's fit, least squares, and Huber's fit of the central rows.
        """
        whole = self._whole
        seeds = np.random.default_rng(seed).integers(1, 2**62, _GROUPS)
        starts = list(pool.map(self._group, seeds.tolist()))
        roots = np.sqrt(whole.weights)
        least_squares = np.linalg.lstsq(whole.A * roots[:, None], whole.y * roots)[0]
        starts += [_huber_start(whole.A, whole.y, whole.weights), least_squares, self._central]
        thetas, thresholds = whole.refine(np.vstack(starts), _RANKING_STEPS)
        if whole.A.size > _GROUP_ROWS * _ROWS_PER_COLUMN:  # With few rows, ranks may still change.
            thetas = thetas[self._different(thetas, thresholds)[:_POLISHED]]
        thetas, thresholds = whole.refine(thetas, _LAST_STEPS)
        return [
            Guess(self._unscaled(thetas[k]), float(thresholds[k]))
            for k in self._different(thetas, thresholds)
        ]

    def central_fit(self) -> Array:
        """Return Huber's fit of the central rows, in the units of the original columns."""
        return self._unscaled(self._central)

    @cached_property
    def _central(self) -> Array:
        """Fit Huber's loss to the half of the rows that is nearest to the columns' centre.

        With many columns, those rows are the likeliest to be free of outliers.
        """
        whole = self._whole
        distances = np.square(whole.A).sum(axis=1)
        return _huber_start(
            whole.A,
            whole.y,
            whole.weights * (distances <= weighted_median(distances, whole.weights)),
        )

    def _group(self, seed: int) -> Array:
        """Draw one group of random starts, refine them briefly, and return the best few."""
        rows = self._whole
        n, n_columns = rows.A.shape
        count = STARTS // _GROUPS * (_SMALL_FACTOR if n <= _SMALL_ROWS else 1)
        group_rows = max(_GROUP_ROWS, _ROWS_PER_COLUMN * n_columns)
        if n > 2 * group_rows:
            chosen = spread_rows(n, group_rows, seed)
            rows = SearchRows(
                rows.A[chosen],
                rows.y[chosen],
                rows.weights[chosen],
                self._share,
                self._least_threshold,
            )
        thetas, thresholds = rows.refine(
            rows.draw_starts(count, np.random.default_rng(seed)), _FIRST_STEPS
        )
        return thetas[np.argsort(thresholds, kind="stable")[:_KEPT]]

    def _different(self, thetas: Array, thresholds: Array) -> list[int]:
        """Return the index of the best fit in each local minimum, best first."""
        fitted, weights = thetas @ self._whole.A.T, self._whole.weights
        chosen: list[int] = []
        for k in np.argsort(thresholds, kind="stable").tolist():
            if all(are_different(fitted[j] - fitted[k], weights, thresholds[k]) for j in chosen):
                chosen.append(k)
        return chosen

    def refine_rare_directions(self, start: Guess, seed: int) -> Guess:
        """Improve `start` along rare directions, by the proposals of the rows that it rejects."""
        w, threshold = start.theta[:-1], start.delta
        rng = np.random.default_rng(seed)
        # Express the start in the scaled columns.
        theta = np.append(
            w * self._scaling.units, start.theta[-1] + self._scaling.centre @ w - self._offset
        )
        whole = self._whole
        unit = unit_rows(whole.A)
        root = inverse_root(unit.T @ (whole.weights[:, None] * unit))
        # A row of a rare direction has a far higher leverage than the mean, which is the rank.
        untried = _leverages(unit, root) > _RARE_LEVERAGE * root.shape[1]
        # A move must leave the common rows as they are, however far it takes the rare ones.
        weights = whole.weights * np.where(untried, _RARE_WEIGHT, 1.0)
        root = inverse_root(unit.T @ (weights[:, None] * unit))
        for _ in range(_ROUNDS_PER_COLUMN * len(theta)):
            r = whole.A @ theta - whole.y
            rejected = np.flatnonzero(untried & (np.abs(r) > _REJECTED * threshold))
            if threshold < self._least_threshold or not len(rejected):
                break
            rows = rng.permutation(rejected)[:_PROPOSALS]
            # Each move is the least change of the fit that makes one row's residual 0.
            moves = unit[rows] @ root @ root.T
            moves *= (r[rows] / np.einsum("kj,kj->k", moves, whole.A[rows]))[:, None]
            thetas, thresholds = whole.refine(
                np.vstack([theta, theta - moves]), _FIRST_STEPS, threshold
            )
            # The first fit is `theta` after the same refinement, which makes the comparison fair.
            is_better = thresholds[1:] < (1 - _LEAST_GAIN) * thresholds[0]
            untried[rows[~is_better]] = False
            if is_better.any():
                thetas, thresholds = whole.refine(
                    thetas[[thresholds.argmin()]], _RANKING_STEPS, threshold
                )
                theta, threshold = thetas[0], thresholds[0]
        return Guess(self._unscaled(theta), float(threshold))

    def _unscaled(self, theta: Array) -> Array:
        """Express a fit of the scaled columns in the original ones."""
        w = theta[:-1] / self._scaling.units
        return np.append(w, theta[-1] + self._offset - self._scaling.centre @ w)
