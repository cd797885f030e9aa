"""Run passes over the rows with weights scaled by their total, and cache facts about X.

The facts, such as the columns' medians and moments, are those that no fit changes. A share is a
row's weight over the total. A row "stores" a column unless sparse storage leaves that entry out. A
factor is a categorical column, which X holds as one 0/1 column for each level.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import Any

import numpy as np

from .._kernels.arrays import Array, frozen
from .._kernels.backend import kernels_of
from .blocks import Block, Blocks, RowState, Shape
from .crosstab import find_cells, large_factors
from .design import Design, largest_magnitude
from .inputs import LARGEST

_TYPICAL_ROWS = 31  # The median of this many rows lies well within a column's bulk.


def _count_weight(block: Block, _state: Any) -> tuple[float, int]:
    if block.weights is None:
        return float(block.X.n), block.X.n
    return float(block.weights.sum()), int(np.count_nonzero(block.weights))


@lru_cache(maxsize=4)
def _equal_shares(n: int, total: float) -> Array:
    return frozen(np.full(n, 1 / total))


def _with_shares(block: Block, state: Any, total: float, function: Any, *args: Any) -> Any:
    X, y, weights, start = block
    shares = _equal_shares(X.n, total) if weights is None else frozen(weights / total)
    return function(Block(X, y, shares, start), state, *args)


def _count_incomplete(block: Block, _state: Any, columns: Array) -> Array:
    """Give 1 for each of `columns` that some weighted row of the block doesn't store, else 0."""
    return 1 - block.X.always_stored(columns, block.weights)


def _presence(block: Block, _state: Any) -> Array:
    return block.X.presence(block.weights)


def _moments(block: Block, _state: Any, centre: Array) -> Array:
    return block.X.sandwich_diagonal(centre, block.weights)


@dataclass(frozen=True, eq=False)
class Passes:
    """The half of `Problem` that concerns X, which is all that the linear algebra needs."""

    blocks: Blocks
    fit_intercept: bool
    pinned: Array = field(default_factory=lambda: np.empty(0, np.intp))  # columns held at 0
    earlier_weight: float = 0.0  # the total weight of a stream's earlier rows, no longer held

    @property
    def shape(self) -> Shape:
        return self.blocks.shape

    @property
    def d(self) -> int:
        return self.blocks.shape.d

    @property
    def kernels(self) -> Any:
        return kernels_of(self.blocks.compiled)

    @property
    def passes(self) -> float:
        """How many times X has been read so far."""
        return self.blocks.passes

    @cached_property
    def _weight_and_count(self) -> tuple[float, int]:
        weight, count = self.blocks.sum(_count_weight)
        if not count:
            raise ValueError("sample_weight is zero in every row")
        return weight + self.earlier_weight, count

    @property
    def weight(self) -> float:
        return self._weight_and_count[0]

    @property
    def count(self) -> int:
        """The number of rows that have weight."""
        return self._weight_and_count[1]

    def sum(self, function: Callable[..., Any], *args: Any, state: RowState | None = None) -> Any:
        """Add up `function(block, its state, *args)`, with the block's weights as shares."""
        return self.blocks.sum(_with_shares, self.weight, function, *args, state=state)

    def map(self, function: Callable[..., Any], *args: Any, state: RowState | None = None) -> Any:
        """Run `sum` for a function that also returns the block's new state, and keep the states."""
        return self.blocks.map(_with_shares, self.weight, function, *args, state=state)

    def scan(self, function: Callable[..., Any], *args: Any, state: RowState | None = None) -> Any:
        """Run `sum` for a function that reads X, and count the pass."""
        self.blocks.passes += 1
        return self.sum(function, *args, state=state)

    def scan_map(
        self, function: Callable[..., Any], *args: Any, state: RowState | None = None
    ) -> Any:
        """Run `map` for a function that reads X, and count the pass."""
        self.blocks.passes += 1
        return self.map(function, *args, state=state)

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
        if len(candidates) and shape.stored < shape.n * shape.d:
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

    @cached_property
    def cells(self) -> RowState:
        """Where each block's rows fall in the table of the large factors' levels."""
        return self.blocks.map(find_cells, large_factors(self.shape))[1]
