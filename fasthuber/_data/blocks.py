"""A full pass is a sum over fixed row blocks, added in order.

Solvers hand in a pure function of one block. Threads, memory maps and Dask differ only in who runs
it, so results never depend on the thread count. What a pass leaves for each row, such as its
residual, comes back as an opaque state, which a later pass may take.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import cache, cached_property, reduce
from typing import Any, NamedTuple

import numpy as np

from .._kernels.arrays import Array, frozen
from .._kernels.backend import is_small_job, should_compile
from .design import Design
from .inputs import LARGEST, Data, Origin
from .layouts.stack import stack
from .pool import Pool

RowState = Sequence[Any]
# A sample cycles through this many random offsets. It is a prime, so that no period in the rows
# lines up with it.
_JITTERS = 1021


class Block(NamedTuple):
    X: Design
    y: Array
    weights: Any  # an array, or None where all are 1
    start: int  # the place of its first row among all rows

    @property
    def data(self) -> Data:
        return Data(self.X, self.y, self.weights)

    @property
    def part(self) -> slice:
        return slice(self.start, self.start + len(self.y))

    @property
    def kernels(self) -> Any:
        return self.X.kernels

    def residuals(self, theta: Array) -> Array:
        w = theta[:-1]
        r = self.X.matvec(w, theta[-1]) if w.any() else np.full(self.X.n, theta[-1])
        r -= self.y
        return r

    def local(self, rows: Array) -> Array:
        """Pick this block's rows from sorted row numbers, and count them from its start."""
        first, last = rows.searchsorted([self.start, self.part.stop])
        return rows[first:last] - self.start


class Shape(NamedTuple):
    """The facts about X by which a method is chosen. `Design` describes each."""

    n: int
    d: int
    stored: int
    gram_cost: float
    factors: tuple[range, ...]

    @classmethod
    def of(cls, X: Design) -> "Shape":
        return cls(X.n, X.d, X.stored, X.gram_cost, X.factors)

    @property
    def is_large(self) -> bool:
        return not is_small_job(self.n, self.d, self.stored)


def add(total: Any, more: Any) -> Any:
    """The sum of two summaries: anything with `+`, None, or plain tuples of those."""
    if type(total) is tuple:
        return tuple(map(add, total, more))
    if total is None or more is None:
        return more if total is None else total
    return total + more


def join(pieces: Sequence[Data]) -> Data:
    if len(pieces) == 1:
        return pieces[0]
    y, weights = np.concatenate([piece.y for piece in pieces]), None
    if any(piece.weights is not None for piece in pieces):
        each = [np.ones(len(p.y)) if p.weights is None else p.weights for p in pieces]
        weights = frozen(np.concatenate(each))
    return Data(stack([piece.X for piece in pieces]), frozen(y), weights)


@cache
def _jitters() -> Array:
    return np.random.default_rng(0).random(_JITTERS)


def spread_rows(n: int, size: int, seed: int = 0) -> Array:
    """Choose one random row from each of `size` equal stretches, which suits sorted data too."""
    if size >= n:
        return np.arange(n)
    jitters = np.random.default_rng(seed).random(size) if seed else np.resize(_jitters(), size)
    edges = np.arange(size + 1) * n // size
    return edges[:-1] + (jitters * (edges[1:] - edges[:-1])).astype(np.int64)


def sample_of(data: Data, size: int, seed: int = 0) -> Data:
    """Copy about `size` rows of positive weight."""
    if data.weights is None:
        return data if size >= len(data.y) else data.take(spread_rows(len(data.y), size, seed))
    live = np.flatnonzero(data.weights)
    return data.take(live[spread_rows(len(live), size, seed)])


def _take(block: Block, _: Any, rows: Array) -> list[Data]:
    own = block.local(rows)
    return [block.data.take(own)] if len(own) else []


class Blocks(ABC):
    shape: Shape
    compiled: bool  # whether the blocks run compiled kernels
    passes = 0  # over X so far
    rounds: int | None = None  # trips to a cluster so far
    local: Data | None = None  # all rows, where this process can read any of them
    pool = Pool()

    @abstractmethod
    def sum(self, function: Callable[..., Any], *args: Any, state: RowState | None = None) -> Any:
        """Add up `function(block, its state, *args)`."""

    @abstractmethod
    def map(
        self, function: Callable[..., tuple[Any, Any]], *args: Any, state: RowState | None = None
    ) -> tuple[Any, RowState]:
        """`sum` for a function that returns a summary and the block's new state."""

    @abstractmethod
    def derive(self, function: Callable[..., Data], *args: Any) -> "Blocks":
        """The blocks `function(block, *args)`, which has the same rows in another form."""

    @abstractmethod
    def sample(self, size: int, seed: int = 0) -> Data:
        """About `size` rows of positive weight, from all over. Their values may be unchecked."""

    @abstractmethod
    def check(self, extents: Array | None = None) -> Array:
        """Refuse values of X that aren't finite. Returns a bound on each column's magnitudes.

        A pass that has seen every value may give its `extents`, which saves another.
        """

    def distribute(self, values: Array) -> RowState:
        """Each block's part of a value for each row that was given, dropped ones included."""
        raise NotImplementedError

    def take(self, rows: Array) -> Data:
        """A copy of some rows, by rising number."""
        return join(self.sum(_take, rows))


class LocalBlocks(Blocks):
    local: Data

    def __init__(
        self, data: Data, pool: Pool, origin: Origin | None = None, large: bool | None = None
    ) -> None:
        """Without an `origin`, the values have been checked. Rows that are part of another job
        may say whether to run as a `large` one; by default their own shape decides.
        """
        self.pool, self.shape, self._origin = pool, Shape.of(data.X), origin
        self.compiled = should_compile(self.shape.is_large if large is None else large)
        self.local = data.on(self.compiled)
        self._extents: Array | None = None

    @cached_property
    def _blocks(self) -> list[Block]:
        X, y, weights = self.local
        if len(X.parts()) == 1:
            return [Block(X, y, weights, 0)]
        return [
            Block(X[part], y[part], None if weights is None else weights[part], part.start)
            for part in X.parts()
        ]

    def _results(self, function: Callable[..., Any], args: Any, state: RowState | None) -> Any:
        pairs = list(zip(self._blocks, state or [None] * len(self._blocks), strict=True))
        return self.pool.map(lambda pair: function(*pair, *args), pairs)

    def sum(self, function: Callable[..., Any], *args: Any, state: RowState | None = None) -> Any:
        return reduce(add, self._results(function, args, state))

    def map(
        self, function: Callable[..., tuple[Any, Any]], *args: Any, state: RowState | None = None
    ) -> tuple[Any, RowState]:
        total, states = None, []
        for summary, new in self._results(function, args, state):
            total = add(total, summary)
            states.append(new)
        return total, states

    def derive(self, function: Callable[..., Data], *args: Any) -> Blocks:
        extents = self.check()
        derived = LocalBlocks(
            function(Block(*self.local, 0), *args), self.pool, large=self.compiled
        )
        derived.check(extents if derived.local.X is self.local.X else None)
        return derived

    def distribute(self, values: Array) -> RowState:
        kept = self._origin.rows if self._origin else None
        values = values if kept is None else values[kept]
        return [values[block.part] for block in self._blocks]

    def sample(self, size: int, seed: int = 0) -> Data:
        return sample_of(self.local, size, seed)

    def check(self, extents: Array | None = None) -> Array:
        if self._extents is None:
            if extents is None or not extents.max() <= LARGEST:
                X = self.local.X
                largest = self._origin.check(X, self.pool) if self._origin else LARGEST
                extents = np.broadcast_to(largest, X.d)
            self._extents = extents
        return self._extents
