"""Define `Problem`, through which solvers pass over the rows, and draw samples of it.

A problem caches the facts that no fit changes. Those of X, such as the columns' medians, keep the
digits of sums. Those of y set the first point, the rounding error of a residual and the threshold's
floor. The targets' spread is the median of their nonzero distances from their median.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache, partial
from types import ModuleType
from typing import Any, TypeVar

import numpy as np

from .._kernels.arrays import ROUNDING, Array, Weighted, dot, frozen
from .._kernels.backend import kernels_of
from .._kernels.operands import Distribution
from .blocks import Block, Blocks, LocalBlocks, RowState, Shape, join, outside, spread_rows
from .design import Design, largest_magnitude
from .inputs import LARGEST, Origin

T = TypeVar("T")
_TYPICAL_ROWS = 31  # The median of this many rows lies well within a column's bulk.
FLOOR = 1e-8  # The least threshold is this share of the targets' spread.
_LEAST_RANGE = 1e-100  # If targets varied by less, squares would underflow in a duality gap.
_LEAST_ROUNDING = 1e-140  # The square of this is still a normal number.
_EXACT_IN_FLOAT32 = 1e-6  # An exact fit to float32 data leaves this share of the targets' spread.
# The spread is first sought down to the targets' range over this, since it is seldom smaller.
_RANGE_PER_SPREAD = 4000
_SPREAD_RTOL = 0.01  # The spread is found to this share: it only sets floors and first guesses.

# Sums over a block
# -----------------


def _count_weight(block: Block) -> tuple[float, int]:
    if block.weights is None:
        return float(block.X.n), block.X.n
    return float(block.weights.sum()), int(np.count_nonzero(block.weights))


@lru_cache(maxsize=4)
def _equal_shares(n: int, total: float) -> Array:
    return frozen(np.full(n, 1 / total))


def _with_shares(total: float, function: Callable[..., Any], block: Block, *args: Any) -> Any:
    X, y, weights, start = block
    shares = _equal_shares(X.n, total) if weights is None else frozen(weights / total)
    return function(Block(X, y, shares, start), *args)


def _count_incomplete(block: Block, columns: Array) -> Array:
    """Give 1 for each of `columns` that some weighted row of the block doesn't store, else 0."""
    return 1 - block.X.always_stored(columns, block.weights)


def _presence(block: Block) -> Array:
    return block.X.presence(block.weights)


def _moments(block: Block, centre: Array) -> Array:
    return block.X.gram_diagonal(centre, block.weights)


def _target_range(block: Block) -> tuple[list[float], list[float]]:
    y = block.y if block.weights is None else block.y[block.weights > 0]
    return [float(y.min(initial=np.inf))], [float(y.max(initial=-np.inf))]


def _target_sum(block: Block) -> float:
    return float(block.y.sum()) if block.weights is None else dot(block.weights, block.y)


def _targets(block: Block) -> Weighted:
    return Weighted(block.y, block.weights)


def _target_deviations(block: Block, middle: float) -> Weighted:
    return Weighted(np.abs(block.y - middle), block.weights * (block.y != middle))


def _distribution(
    function: Callable[..., Weighted], low: float, high: float, block: Block, *args: Any
) -> Distribution:
    return block.kernels.distribution(*function(block, *args), low, high)


def median(
    add_up: Callable[..., Distribution],
    function: Callable[..., Weighted],
    *args: Any,
    window: tuple[float, float] = (0.0, np.inf),
    rtol: float = 0.0,
    first: Distribution | None = None,
    others: Weighted | None = None,
) -> float:
    """Find the median of the values and weights that `function(block, *args)` returns.

    `add_up` is the `sum` of a problem, or that of a point, which passes the residuals too. The
    median is expected within `window`, and is 0 if nothing has weight. `first` is the values'
    distribution, if a pass has it already. `others` are more values and weights to count.
    """

    def with_others(own: Distribution) -> Distribution:
        return own.including(*others) if others else own

    def zoom(low: float, high: float) -> Distribution:
        return with_others(add_up(partial(_distribution, function, low, high), *args))

    return (zoom(*window) if first is None else with_others(first)).median(zoom, rtol)


# The problem
# -----------


@dataclass(frozen=True, eq=False)
class Problem:
    """The rows of a fit: it runs passes over them, and caches what no fit changes."""

    blocks: Blocks
    fit_intercept: bool
    pinned: Array = field(default_factory=lambda: np.empty(0, np.intp))  # columns held at 0
    earlier_weight: float = 0.0  # the total weight of a stream's earlier rows, no longer held
    target_cap: float = np.inf  # In the threshold's floor, targets count as no larger than this.
    _cache: dict[object, Any] = field(default_factory=dict, init=False)

    def __post_init__(self) -> None:
        if not self.count:
            raise ValueError("sample_weight is zero in every row")

    @property
    def shape(self) -> Shape:
        return self.blocks.shape

    @property
    def d(self) -> int:
        return self.blocks.shape.d

    @property
    def is_local(self) -> bool:
        """Whether this process can read any row, as it can't those on a cluster."""
        return self.blocks.local is not None

    @property
    def local(self) -> Block:
        """All rows, with their weights as given."""
        assert self.blocks.local
        return self.blocks.local

    @property
    def origin(self) -> Origin:
        assert self.blocks.origin
        return self.blocks.origin

    @property
    def kernels(self) -> ModuleType:
        return kernels_of(self.blocks.compiled)

    @property
    def passes(self) -> float:
        """How many times X has been read so far."""
        return self.blocks.passes

    @cached_property
    def _weight_and_count(self) -> tuple[float, int]:
        weight, count = self.blocks.sum(_count_weight)
        return weight + self.earlier_weight, count

    @property
    def weight(self) -> float:
        return self._weight_and_count[0]

    @property
    def count(self) -> int:
        """The number of rows that have weight."""
        return self._weight_and_count[1]

    def sum(self, function: Callable[..., T], *args: Any) -> T:
        """Run `Blocks.sum`, with each block's weights as shares."""
        return self.blocks.sum(partial(_with_shares, self.weight, function), *args)

    def map(self, function: Callable[..., tuple[T, Any]], *args: Any) -> tuple[T, RowState]:
        """Run `sum` for a function that also returns the block's new state, and keep the states."""
        return self.blocks.map(partial(_with_shares, self.weight, function), *args)

    def scan(self, function: Callable[..., T], *args: Any) -> T:
        """Run `sum` for a function that reads X, and count the pass."""
        self.blocks.passes += 1
        return self.sum(function, *args)

    def scan_map(self, function: Callable[..., tuple[T, Any]], *args: Any) -> tuple[T, RowState]:
        """Run `map` for a function that reads X, and count the pass."""
        self.blocks.passes += 1
        return self.map(function, *args)

    @cached_property
    def typical_rows(self) -> Design:
        """A few rows from all over the data."""
        return self.blocks.sample(min(_TYPICAL_ROWS, self.count)).X.on(compiled=False)

    @cached_property
    def dense_columns(self) -> Array:
        """The columns that most rows store."""
        return self.typical_rows.common_columns()

    @cached_property
    def _sorted_typical_values(self) -> Array:
        rows, columns = self.typical_rows, self.dense_columns
        if not len(columns):
            return np.empty((rows.n, 0))
        values = (rows if len(columns) == self.d else rows.columns(columns)).toarray()
        if not largest_magnitude(values) <= LARGEST:
            self.blocks.check()  # This raises an error that names the row and the column.
        return np.sort(values.astype(np.float64), axis=0)

    @property
    def column_medians(self) -> Array:
        """A rough median of each of the `dense_columns`."""
        return self._sorted_typical_values[self.typical_rows.n // 2]

    @cached_property
    def column_deviations(self) -> Array:
        """A rough median absolute deviation of each of the `dense_columns`."""
        deviations = np.abs(self._sorted_typical_values - self.column_medians)
        return np.sort(deviations, axis=0)[len(deviations) // 2]

    @cached_property
    def always_stored(self) -> Array:
        """A mask of the columns that every row stores. Only those can be centred row by row."""
        rows, shape = self.typical_rows, self.shape
        mask = np.zeros(self.d, bool)
        # The typical rows give the candidates. Unless X is full, all rows must confirm them.
        candidates = self.dense_columns[rows.always_stored(self.dense_columns, np.ones(rows.n))]
        if len(candidates) and shape.is_sparse:
            candidates = candidates[self.sum(_count_incomplete, candidates) == 0]
        mask[candidates] = True
        return mask

    @cached_property
    def centre(self) -> Array:
        """The rough median of each column that every row stores, and 0 for the other columns.

        Sums are taken about this point, so that a column with a large offset keeps its digits.
        """
        centre = np.zeros(self.d)
        centre[self.dense_columns] = self.column_medians * self.always_stored[self.dense_columns]
        return centre

    def note_extents(self, extents: Array) -> None:
        """Take from a pass a bound on each column's distance from `centre`, and so check X."""
        self.blocks.check(float(np.max(extents + np.abs(self.centre))))
        self._cache["extents"] = extents

    def deviation_bounds(self) -> Array:
        """Bound how far each of the `dense_columns` strays from its median."""
        columns, medians = self.dense_columns, self.column_medians
        if "extents" not in self._cache:
            return self.blocks.check() + np.abs(medians)
        return self._cache["extents"][columns] + np.abs(medians - self.centre[columns])

    @property
    def collinear(self) -> Array:
        """Directions `v`, one a column, for which `X @ v` is known to be constant.

        Each factor's columns add up to 1. Without an intercept the constant must be 0, so the
        directions are the differences between factors.
        """
        sums = np.zeros((self.d, len(self.shape.factors)))
        for k, factor in enumerate(self.shape.factors):
            sums[factor.start : factor.stop, k] = 1.0
        return sums if self.fit_intercept else np.diff(sums)

    @cached_property
    def level_weights(self) -> Array:
        """For each column, the share of the rows that store it."""
        return self.sum(_presence)

    @cached_property
    def column_moments(self) -> Array:
        """Each column's mean and mean square about `centre`, side by side."""
        return self.scan(_moments, self.centre)

    def cached(self, function: Callable[["Problem"], T]) -> T:
        """Compute `function(self)` once, for a fact about the rows that another layer defines."""
        if function not in self._cache:
            self._cache[function] = function(self)
        return self._cache[function]

    def on_rows(self, data: Block, large: bool | None = None) -> "Problem":
        """Pose the same model on other rows, such as a sample.

        `large` is passed to `LocalBlocks`, where it bears on the choice of compiled kernels.
        """
        if not data.X.largest() <= LARGEST:
            self.blocks.check()
        return Problem(
            LocalBlocks(data, self.blocks.pool, large=large), self.fit_intercept, self.pinned
        )

    def derive(self, function: Callable[..., Block], *args: Any) -> "Problem":
        """Pose the same model on the blocks that `function(block, *args)` returns."""
        return Problem(self.blocks.derive(function, *args), self.fit_intercept, self.pinned)

    def with_pinned(self, columns: Array) -> "Problem":
        return replace(self, pinned=columns)

    @cached_property
    def _range(self) -> tuple[float, float]:
        """The least and the greatest target."""
        lows, highs = self.blocks.sum(_target_range)
        low, high = min(lows), max(highs)
        if 0 < high - low < _LEAST_RANGE:
            raise ValueError(f"y varies by less than {_LEAST_RANGE:g}: rescale it")
        return low, high

    @cached_property
    def _extent(self) -> float:
        low, high = self._range
        return high - low

    @cached_property
    def mean_target(self) -> float:
        return self.blocks.sum(_target_sum) / self.weight

    @cached_property
    def median_target(self) -> float:
        return median(self.sum, _targets, window=self._range)

    @cached_property
    def target_spread(self) -> float:
        """The median of the nonzero `|y − median_target|`."""
        window = self._extent / _RANGE_PER_SPREAD, self._extent
        return median(
            self.sum, _target_deviations, self.median_target, window=window, rtol=_SPREAD_RTOL
        )

    def constant_fit(self) -> Array:
        """Return the theta that predicts the median target, or 0 if there is no intercept."""
        return np.append(np.zeros(self.d), self.median_target if self.fit_intercept else 0.0)

    @property
    def constant_fit_error(self) -> float:
        """The approximate median of the constant fit's absolute residuals."""
        return max(self.target_spread, 0.0 if self.fit_intercept else abs(self.median_target))

    @property
    def least_rounding(self) -> float:
        """The rounding error that the targets' own size gives to any residual."""
        low, high = self._range
        magnitude = min(max(low, -high), self.target_cap)
        return max(ROUNDING * magnitude, _LEAST_ROUNDING)

    def rounding(self, theta: Array) -> float:
        """Estimate the rounding error of a typical residual at `theta`."""
        columns = self.dense_columns
        magnitude = abs(float(theta[-1])) + dot(
            np.abs(theta[columns]), np.abs(self.centre[columns])
        )
        return max(ROUNDING * magnitude, self.least_rounding)

    def unavoidable_rounding(self, theta: Array, residual_size: float) -> float:
        """Return the part of `rounding` that comes from the data's size, not from cancellation.

        An error that is negligible beside `residual_size` counts in full.
        """
        rounding = self.rounding(theta)
        if rounding <= max(_EXACT_IN_FLOAT32 * residual_size, self.least_rounding):
            return rounding
        of_constant = self.rounding(np.append(np.zeros(self.d), self.median_target))
        return min(rounding, max(_EXACT_IN_FLOAT32 * self.target_spread, 2 * of_constant))

    def floored(self, delta: float, theta: Array) -> float:
        """Return the threshold `delta`, or the least threshold if that is higher."""
        # The range bounds the spread, so most fits never need to compute that.
        if delta < FLOOR * min(self._extent, self.target_cap):
            delta = max(delta, FLOOR * min(self.target_spread, self.target_cap))
        return max(delta, self.rounding(theta))


# Samples
# -------
# A uniform sample misses rare levels and rare directions. So the rows that have them are drawn with
# a higher chance, and each row is weighted by one over its chance.

# This many rows give a level's effect to about a quarter of the noise. Twice as many save no step.
_ROWS_PER_LEVEL = 20
RareRows = Callable[..., tuple[Array, Array]]


def _draw(block: Block, chance: float, seed: int, rare_rows: RareRows, *args: Any) -> list[Block]:
    rare, chances = rare_rows(block, chance, *args)
    is_usual = block.weights > 0
    is_usual[rare] = False
    usual = spread_rows(block.X.n, math.ceil(chance * block.X.n), seed)
    usual = usual[is_usual[usual]]
    drawn = np.random.default_rng(block.start + seed).random(len(rare)) < chances
    rows = np.append(usual, rare[drawn])
    if not len(rows):
        return []
    sample = block.take(rows)
    chances = np.append(np.full(len(usual), chance), chances[drawn])
    return [sample._replace(weights=frozen(sample.weights / chances))]


def weighted_sample(
    problem: Problem, rows: int, seed: int, rare_rows: RareRows, *args: Any
) -> Block:
    """Draw about `rows` rows from all over, and more of the rare ones.

    `rare_rows(block, chance, *args)` lists those that need a higher chance, and their chances.
    """
    return join(problem.sum(_draw, rows / problem.count, seed, rare_rows, *args))


def _rows_of_rare_levels(block: Block, chance: float, level_chances: Array) -> tuple[Array, Array]:
    """A row has the chance of its rarest level."""
    codes, is_rare = block.X.codes(), level_chances > chance
    in_rare_level = np.zeros(block.X.n, bool)
    for column, factor in zip(codes.T, block.X.factors, strict=True):
        if is_rare[factor.start : factor.stop].any():
            in_rare_level |= is_rare.take(column)
    rows = np.flatnonzero(in_rare_level)
    return rows, level_chances[codes[rows]].max(axis=1)


def stratified_sample(problem: Problem, rows: int) -> Block:
    """Draw about `rows` rows, and more from the levels of which those would hold too few."""
    if problem.shape.factors:
        counts = problem.level_weights * problem.count
        is_level = ~outside(problem.shape.factors, problem.d) & (counts > 0)
        chances = np.minimum(_ROWS_PER_LEVEL / np.maximum(counts, 1), 1) * is_level
        if chances.max() > rows / problem.count:
            return weighted_sample(problem, rows, 0, _rows_of_rare_levels, chances)
    return problem.blocks.sample(rows)
