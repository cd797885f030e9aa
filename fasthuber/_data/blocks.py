"""Compute each pass over the data as a sum over fixed blocks of rows, added in order.

Solvers hand in a pure function of one block, whose result is called a summary. Threads, memory maps
and Dask differ only in who runs it, so results never depend on the thread count. What a pass leaves
for each row, such as its residual, comes back as a `RowState`. Given that as an argument, a later
pass hands each block its own entry.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache, cached_property, reduce
from types import ModuleType
from typing import Any, NamedTuple, TypeVar

import numpy as np

from .._kernels.arrays import Array, frozen
from .._kernels.backend import is_small_job, kernels_of, should_compile
from .design import Design
from .inputs import LARGEST, Origin
from .layouts import stack
from .pool import Pool

T = TypeVar("T")
# A sample with seed 0 cycles through this many random offsets. The count is a prime, so that a
# period in the rows is unlikely to line up with it.
_JITTERS = 1021

# The dummies of a small factor are treated as numeric columns, whose dense products are quicker.
_MOST_SMALL_LEVELS = 256  # A small factor has at most this many levels.
# A small factor's table against the largest factor has at most this many cells for each row of X.
_CELLS_PER_ROW = 2
# However few the rows, a small factor's table may have this many cells. Their products take about
# 2 ms, which is less than the Python calls of a sparse solve.
_CHEAP_CELLS = 1 << 18


class RowState(list[Any]):
    """A value for each block, which stays where the block is."""


class Block(NamedTuple):
    """Some rows of X with their targets and weights: all of a fit's, a range, or a sample."""

    X: Design
    y: Array
    weights: Any  # an array, or None where all are 1
    start: int = 0  # for a range, the place of its first row among all rows

    @property
    def part(self) -> slice:
        return slice(self.start, self.start + len(self.y))

    @property
    def kernels(self) -> ModuleType:
        return kernels_of(self.X.compiled)

    @property
    def weights_or_ones(self) -> Array:
        return np.ones(len(self.y)) if self.weights is None else self.weights

    def on(self, compiled: bool) -> "Block":
        return Block(self.X.on(compiled), self.y, self.weights, self.start)

    def take(self, rows: Array) -> "Block":
        weights = None if self.weights is None else frozen(self.weights[rows])
        return Block(self.X.take(rows), frozen(self.y[rows]), weights)

    def residuals(self, theta: Array) -> Array:
        """Return fitted values minus targets. `theta` has the coefficients, then the intercept."""
        w = theta[:-1]
        r = self.X.matvec(w, theta[-1]) if w.any() else np.full(self.X.n, theta[-1])
        r -= self.y
        return r

    def local(self, rows: Array) -> Array:
        """Pick this block's rows from sorted row numbers, and count them from its start."""
        first, last = rows.searchsorted([self.start, self.part.stop])
        return rows[first:last] - self.start


class Shape(NamedTuple):
    """The facts about X, of `n` rows and `d` columns, by which a method is chosen."""

    n: int
    d: int
    stored: int  # the number of values that a pass reads
    gram_cost: float  # the cost of a weighted Gram matrix, as a multiple of that of `X @ w`
    factors: tuple[range, ...]  # the columns of each categorical column's levels

    @classmethod
    def of(cls, X: Design) -> "Shape":
        return cls(X.n, X.d, X.stored, X.gram_cost, X.factors)

    @property
    def is_large(self) -> bool:
        return not is_small_job(self.n, self.d, self.stored)

    @property
    def is_sparse(self) -> bool:
        return self.stored < self.n * self.d

    @property
    def large_factors(self) -> list[range]:
        """The largest factor, and the others that aren't small, by falling number of levels."""
        ordered = sorted(self.factors, key=len, reverse=True)
        cells = max(_CELLS_PER_ROW * self.n, _CHEAP_CELLS)
        return ordered[:1] + [
            f for f in ordered[1:] if len(f) > min(cells / len(ordered[0]), _MOST_SMALL_LEVELS)
        ]


def outside(factors: Iterable[range], d: int) -> Array:
    """Mark those of `d` columns that are levels of none of the `factors`."""
    mask = np.ones(d, bool)
    for factor in factors:
        mask[factor.start : factor.stop] = False
    return mask


def add(total: Any, more: Any) -> Any:
    """Add two summaries. Lists are joined, tuples are added field by field, and None is 0."""
    if total is None or more is None:
        return more if total is None else total
    if type(total).__add__ is not tuple.__add__:
        return total + more
    fields = map(add, total, more)
    return tuple(fields) if type(total) is tuple else type(total)(*fields)


def join(pieces: Sequence[Block]) -> Block:
    if len(pieces) == 1:
        return pieces[0]
    y = np.concatenate([piece.y for piece in pieces])
    weights = None
    if any(piece.weights is not None for piece in pieces):
        weights = frozen(np.concatenate([piece.weights_or_ones for piece in pieces]))
    return Block(stack([piece.X for piece in pieces]), frozen(y), weights)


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


def sample_of(data: Block, size: int, seed: int = 0) -> Block:
    """Copy about `size` rows of positive weight."""
    if data.weights is None:
        return data if size >= len(data.y) else data.take(spread_rows(len(data.y), size, seed))
    weighted = np.flatnonzero(data.weights)
    return data.take(weighted[spread_rows(len(weighted), size, seed)])


def _take(block: Block, rows: Array) -> list[Block]:
    local_rows = block.local(rows)
    return [block.take(local_rows)] if len(local_rows) else []


class Blocks(ABC):
    shape: Shape
    compiled: bool  # whether the blocks run compiled kernels
    passes = 0.0  # how many times X has been read so far
    rounds: int | None = None  # the number of round trips to a cluster so far, if there is one
    local: Block | None = None  # all rows, where this process can read any of them
    origin: Origin | None = None  # None for rows that the package made, such as a sample
    pool = Pool()

    @abstractmethod
    def sum(self, function: Callable[..., T], *args: Any) -> T:
        """Add up `function(block, *args)`."""

    @abstractmethod
    def map(self, function: Callable[..., tuple[T, Any]], *args: Any) -> tuple[T, RowState]:
        """Run `sum` for a function that returns a summary and the block's new state."""

    @abstractmethod
    def derive(self, function: Callable[..., Block], *args: Any) -> "Blocks":
        """Make new blocks from `function(block, *args)`, which gives its rows in another form."""

    @abstractmethod
    def sample(self, size: int, seed: int = 0) -> Block:
        """Take about `size` rows of positive weight from all over. Values may be unchecked."""

    @abstractmethod
    def check(self, largest: float = np.nan) -> float:
        """Refuse values of X that aren't finite, and return a bound on their magnitudes.

        A pass that has seen every value may give such a bound as `largest`, which saves a pass.
        """

    def distribute(self, values: Array) -> RowState:
        """Split one value for each row given, dropped rows included, into each block's part."""
        raise NotImplementedError

    def take(self, rows: Array) -> Block:
        """Copy some rows, whose numbers must be sorted."""
        return join(self.sum(_take, rows))


class LocalBlocks(Blocks):
    """Blocks that this process reads, from memory or from a memory map."""

    local: Block

    def __init__(
        self, data: Block, pool: Pool, origin: Origin | None = None, large: bool | None = None
    ) -> None:
        """Without an `origin`, the values count as checked.

        `large` says whether the job is large enough for compiled kernels. By default the shape of
        `data` decides, but rows that are part of another job may follow that job.
        """
        self.pool, self.origin = pool, origin
        self.shape = Shape.of(data.X)
        self.compiled = should_compile(self.shape.is_large if large is None else large)
        self.local = data.on(self.compiled)
        self._largest: float | None = None

    @cached_property
    def _blocks(self) -> list[Block]:
        X, y, weights, _ = self.local
        if len(X.parts()) == 1:
            return [self.local]
        return [
            Block(X[part], y[part], None if weights is None else weights[part], part.start)
            for part in X.parts()
        ]

    def _results(self, function: Callable[..., T], args: tuple[Any, ...]) -> Iterator[T]:
        def run(k: int) -> T:
            own = (arg[k] if isinstance(arg, RowState) else arg for arg in args)
            return function(self._blocks[k], *own)

        return self.pool.map(run, range(len(self._blocks)))

    def sum(self, function: Callable[..., T], *args: Any) -> T:
        return reduce(add, self._results(function, args))

    def map(self, function: Callable[..., tuple[T, Any]], *args: Any) -> tuple[T, RowState]:
        total: Any = None
        states = RowState()
        for summary, new in self._results(function, args):
            total = add(total, summary)
            states.append(new)
        return total, states

    def derive(self, function: Callable[..., Block], *args: Any) -> Blocks:
        largest = self.check()
        derived = LocalBlocks(function(self.local, *args), self.pool, self.origin, self.compiled)
        derived.check(largest if derived.local.X is self.local.X else np.nan)
        return derived

    def distribute(self, values: Array) -> RowState:
        values = self.origin.kept(values) if self.origin else values
        return RowState(values[block.part] for block in self._blocks)

    def sample(self, size: int, seed: int = 0) -> Block:
        return sample_of(self.local, size, seed)

    def check(self, largest: float = np.nan) -> float:
        if self._largest is None:
            if not largest <= LARGEST:
                largest = self.origin.check(self.local.X, self.pool) if self.origin else LARGEST
            self._largest = largest
        return self._largest
