"""The design matrix, or a range of its rows: all that the solvers know of X.

`layouts/` has its kinds. What is written here goes through the kernels' row interface, and so
serves all of them.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, ClassVar, Self

import numpy as np

from .._kernels import moments, passes
from .._kernels.jit import Array
from .._kernels.panels import DEPTH, SPARE
from .._kernels.tiles import Tile
from .._kernels.vectors import LANES, PANEL_COLUMNS
from .pool import Pool

BLOCK_VALUES = 1 << 20  # enough work to hide a Python call
ROW_COST = 8  # what a row costs a pass, counted in values
_BLOCKS = 32  # larger data gets larger blocks, for fewer hand-overs between threads ...
_MOST_BLOCK_VALUES = 4 * BLOCK_VALUES  # ... up to this size, so that Ctrl-C is heard
_CHUNK_VALUES = 1 << 17  # 1 MB
_COLUMN_COST = 8  # a block returns sums for each column, which must cost little beside its rows
TILE_ROWS = 3 * DEPTH // 2 + LANES  # a sweep's most; as no power of 2, it spreads over cache sets


def frozen(array: Array) -> Array:
    """A read-only view. Kernels get only these, or each would be compiled twice."""
    view = array.view(np.ndarray)
    view.flags.writeable = False
    return view


def aligned_zeros(height: int, width: int) -> Array:
    """They start on a cache line, since a vector that straddles two costs twice as much."""
    flat = np.zeros(height * width + LANES)
    skip = -flat.__array_interface__["data"][0] // flat.itemsize % LANES
    return flat[skip : skip + height * width].reshape(height, width)


@dataclass(frozen=True)
class Design(ABC):
    rows: Any  # the layout that kernels take
    n: int
    d: int
    mapped: bool = False  # it lies in a file, where reads in random order are slow
    factors: tuple[range, ...] = ()  # the columns of each categorical column's levels
    scatters: ClassVar[bool] = True  # whether a row stores only some columns

    @property
    @abstractmethod
    def stored(self) -> int:
        """The number of values that a pass reads."""

    @property
    @abstractmethod
    def gram_cost(self) -> float:
        """The time that `sandwich` takes, in products with X."""

    @abstractmethod
    def __getitem__(self, part: slice) -> Self:
        """A view of a range of rows."""

    @abstractmethod
    def take(self, chosen: Array) -> "Design":
        """A copy of some rows."""

    @abstractmethod
    def columns(self, chosen: Array) -> "Design":
        """Some columns, mostly as a copy."""

    @abstractmethod
    def array(self) -> Any:
        """The same values as a NumPy array or a SciPy CSR array; a view where that can be."""

    @abstractmethod
    def toarray(self) -> Array:
        """The same values as a NumPy array."""

    @abstractmethod
    def largest(self) -> float:
        """The largest magnitude of any value, or NaN."""

    def __sizeof__(self) -> int:
        """Dask's scheduler reads this, and sends the work to the block and not the reverse."""
        return sum(field.nbytes for field in self.rows if isinstance(field, np.ndarray))

    @property
    def row_bytes(self) -> float:
        """About what a row takes in memory."""
        return (self.stored / self.n + 1) * (self.rows.data.itemsize + 4 * self.scatters)

    def parts(self) -> list[slice]:
        """Row ranges of like cost. They depend on the data alone, never on the thread count."""
        larger = min(max(self.d**2, self.stored // _BLOCKS), _MOST_BLOCK_VALUES)
        values = max(BLOCK_VALUES, _COLUMN_COST * self.d, larger)
        count = min(self.n, (self.stored + ROW_COST * self.n) // values)
        if count < 2:
            return [slice(0, self.n)]
        edges = self._edges(count + count % 2, values)
        return [slice(a, b) for a, b in pairwise(np.unique(edges).tolist())]

    def _edges(self, count: int, values: int) -> Array:
        return np.linspace(0, self.n, count + 1).astype(np.int64)

    def row_major(self) -> "Design":
        """For reads of rows in random order."""
        return self

    def matvec(self, w: Array, b: float = 0.0, out: Array | None = None) -> Array:
        """`X @ w + b`."""
        out = np.empty(self.n) if out is None else out
        passes.multiply(self.rows, frozen(w), float(b), out)
        return out

    def rmatvec(self, v: Array) -> Array:
        """`A.T @ v`, where `A` is X with a last column of ones."""
        out = np.zeros(self.d + 1)
        passes.add_rows(self.rows, frozen(v), out)
        out[-1] = v.sum()
        return out

    def group_sums(self, v: Array, groups: Array) -> Array:
        """`rmatvec` within each group of rows, a line each. `groups` count from 0."""
        out = np.zeros((int(groups.max()) + 1, self.d + 1))
        passes.add_to_groups(self.rows, frozen(v), frozen(groups.astype(np.int64)), out)
        return out

    def normal_matvec(self, weights: Array, theta: Array) -> Array:
        """`A.T @ (weights * (A @ theta))`."""
        out = np.zeros(self.d + 1)
        out[-1] = passes.normal_multiply(self.rows, frozen(weights), frozen(theta), theta[-1], out)
        return out

    def normal_matmat(self, centre: Array, weights: Array, thetas: Array) -> Array:
        """`normal_matvec` for several `thetas`, with `A = [X − centre, 1]`. It suits short rows."""
        out, given = np.empty(thetas.shape), (self.rows, frozen(centre), frozen(weights))
        for first in range(0, thetas.shape[1], LANES):
            part, count = slice(first, first + LANES), min(LANES, thetas.shape[1] - first)
            own, sums, z = (aligned_zeros(height, LANES) for height in (len(out), len(out), 1))
            own[:, :count] = thetas[:, part]
            passes.normal_multiply_many(*given, own, z[0], sums)
            out[:, part] = sums[:, :count]
        return out

    def tile(self, centre: Array) -> Tile:
        """Scratch space for the kernels' tile interface."""
        unused = np.zeros((0, 0))
        return Tile(frozen(centre), unused, aligned_zeros(PANEL_COLUMNS, TILE_ROWS), unused)

    def complete(self, tile: Tile, out: Array, places: Array | None = None) -> Array:
        """`out`, with any part of the Gram matrix that `add_gram` has left in the tile."""
        return out

    def _gram(self, centre: Array, weights: Array, places: Array | None, out: Array) -> Array:
        scratch, tile = (np.empty(TILE_ROWS, np.int64), np.empty(TILE_ROWS)), self.tile(centre)
        moments.add_sandwich(self.rows, frozen(weights), *scratch, tile, places, out)
        return self.complete(tile, out, places)

    def sandwich(self, centre: Array, weights: Array) -> Array:
        """The upper triangle of `A.T @ diag(weights) @ A`, for `A = [X − centre, 1]`."""
        out = np.zeros((self.d + 1 + SPARE,) * 2)
        return self._gram(centre, weights, None, out)[:-SPARE, :-SPARE]

    def border(
        self, centre: Array, weights: Array, columns: Array, factor: range
    ) -> tuple[Array, Array]:
        """The part of `sandwich` for `columns` and the intercept, and their products with
        the levels of `factor`. Only a design that has factors serves it.
        """
        size = len(columns) + 1  # also the place of all other columns
        places = np.full(self.d + 1, size, np.int32)
        places[np.append(columns, -1)] = np.arange(size)
        places[factor.start : factor.stop] = size + 1 + np.arange(len(factor))
        out = np.zeros((size + 1 + len(factor), size + 1))
        out = self._gram(centre, weights, frozen(places), out)
        return out[:size, :size].T, out[size + 1 :, :size]

    def sandwich_diagonal(self, centre: Array, weights: Array) -> Array:
        """The last column of `sandwich` and its diagonal, side by side."""
        out = np.zeros((self.d + 1, 2))
        moments.add_squares(
            self.rows, frozen(centre) if centre.any() else None, frozen(weights), out
        )
        out[-1] = weights.sum()
        return out

    def presence(self, weights: Array) -> Array:
        """For each column, the weight of the rows that store it."""
        out = np.zeros(self.d)
        passes.add_presence(self.rows, frozen(weights), out)
        return out

    def count(self, test: Callable[[Array], Array], axis: int) -> Array:
        """Of the values that pass a test which 0 fails. SciPy's comparisons sort rows in place."""
        passed = self.array()
        passed.data = test(passed.data).astype(np.int64)
        return passed.sum(axis=axis)

    def common_columns(self) -> Array:
        """Those that over half of the rows store."""
        return np.flatnonzero(self.presence(np.ones(self.n)) > self.n / 2)

    def always_stored(self, columns: Array, weights: Array) -> Array:
        """Whether every row of positive weight stores each of `columns`."""
        return self.presence(np.sign(weights))[columns] == np.count_nonzero(weights)

    def codes(self) -> Array:
        """For each row and factor, the column of its level."""
        whole = self.array()
        return np.column_stack([whole[:, f.start : f.stop].indices + f.start for f in self.factors])

    def predict(self, w: Array, b: float, pool: Pool) -> Array:
        """`matvec`, block by block."""
        out = np.empty(self.n)
        list(pool.map(lambda part: self[part].matvec(w, b, out[part]), self.parts()))
        return out

    def squared_norms(self, pool: Pool) -> Array:
        out = np.empty(self.n)
        list(pool.map(lambda p: passes.squared_norms(self[p].rows, out[p]), self.parts()))
        return out

    def chunks(self, width: int, results: int = 0) -> list[slice]:
        """Row ranges so short that a dense copy, with `width` more columns, stays in the cache.

        They are longer where they would otherwise hold fewer values than their `results`.
        """
        size = max(
            DEPTH, max(_CHUNK_VALUES, self.d, results) // (self.stored // self.n + width + 1)
        )
        return [slice(k, min(k + size, self.n)) for k in range(0, self.n, size)]

    def matmat(self, thetas: Array) -> Array:
        """`A @ thetas`, for one of `chunks`."""
        out = np.empty((self.n, thetas.shape[1]))
        passes.multiply_many(self.rows, frozen(np.ascontiguousarray(thetas)), out)
        return out

    def add_rmatmat(self, vectors: Array, out: Array) -> None:
        """`out += A.T @ vectors`, likewise. It is in place since `out` may be far larger."""
        passes.add_rows_many(self.rows, frozen(np.ascontiguousarray(vectors)), out)
        out[-1] += vectors.sum(axis=0)
