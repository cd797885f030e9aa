"""The design matrix, or a range of its rows: all that the solvers know of X.

The subclasses, one for each storage format, are in `layouts.py`. The arithmetic is done by a back
end, in NumPy or in compiled kernels; `_kernels/reference.py` defines each operation.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from types import ModuleType
from typing import Any, ClassVar, Self

import numpy as np

from .._kernels.arrays import Array
from .._kernels.backend import COPY_VALUES_PER_STORED, kernels_of
from .pool import Pool

# A block holds at least this many values, which is enough work to hide a Python call.
BLOCK_VALUES = 1 << 20
ROW_COST = 8  # The fixed cost of a row in a pass equals that of reading this many values.
# Larger data is cut into about this many blocks, which saves hand-overs between threads.
_BLOCKS = 32
# Blocks grow only to this many values, so that Ctrl-C acts quickly.
_MOST_BLOCK_VALUES = 4 * BLOCK_VALUES
# A chunk's dense copy holds this many values, or 1 MB, and so stays in the cache.
_CHUNK_VALUES = 1 << 17
_LEAST_CHUNK_ROWS = 256  # With fewer, a matrix product wastes most of its time.
# However sparse X is, NumPy multiplies a dense copy of this few values faster than SciPy does CSR.
_TINY_COPY_VALUES = 1 << 15
_MOST_COPY_VALUES = 1 << 21  # A dense copy may take 16 MB.
# A block holds at least this many values for each column, since it returns sums for each.
_COLUMN_COST = 8
# With factors, a block returns a whole row of sums for each level, so it needs this many.
_LEVEL_COST = 64


@dataclass(frozen=True)
class Design(ABC):
    rows: Any  # the layout that kernels take
    n: int
    d: int
    mapped: bool = False  # it lies in a file, where reads in random order are slow
    factors: tuple[range, ...] = ()  # the columns of each categorical column's levels
    compiled: bool = False  # whether its operations run in Numba
    is_sparse: ClassVar[bool] = True  # whether a row stores only some columns

    @property
    @abstractmethod
    def stored(self) -> int:
        """The number of values that a pass reads."""

    @property
    @abstractmethod
    def gram_cost(self) -> float:
        """The cost of `weighted_gram`, as a multiple of the cost of `X @ w`."""

    @abstractmethod
    def __getitem__(self, part: slice) -> Self:
        """A view of a range of rows."""

    @abstractmethod
    def take(self, chosen: Array) -> "Design":
        """A copy of some rows."""

    @abstractmethod
    def columns(self, chosen: Array) -> "Design":
        """Select some columns, usually as a copy."""

    def transposed_columns(self, chosen: Array) -> Array:
        """Copy some columns into the rows of a NumPy array, where they are quick to reduce."""
        return np.ascontiguousarray(self.columns(chosen).toarray().T)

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
    def longest_row(self) -> int:
        """The most values that a row stores. This default takes all rows to be equally long."""
        return self.stored // self.n

    @property
    def row_bytes(self) -> float:
        """The approximate memory that a row takes."""
        return (self.stored / self.n + 1) * (self.rows.data.itemsize + 4 * self.is_sparse)

    def parts(self) -> list[slice]:
        """Row ranges of like cost. They depend on the data alone, never on the thread count."""
        larger = min(max(self.d**2, self.stored // _BLOCKS), _MOST_BLOCK_VALUES)
        values = max(BLOCK_VALUES, (_LEVEL_COST if self.factors else _COLUMN_COST) * self.d, larger)
        count = min(self.n, (self.stored + ROW_COST * self.n) // values)
        if count < 2:
            return [slice(0, self.n)]
        edges = self._edges(count + count % 2, values)
        return [slice(a, b) for a, b in pairwise(np.unique(edges).tolist())]

    def _edges(self, count: int, values: int) -> Array:
        return np.linspace(0, self.n, count + 1).astype(np.int64)

    def page_in(self) -> None:
        """Have the system read these rows from their file. Only CSR is read in random runs."""
        raise NotImplementedError

    def row_major(self) -> "Design":
        """Return a layout that suits reading rows in random order."""
        return self

    def on(self, compiled: bool) -> Self:
        """The same matrix on a back end. Its views and copies keep that one."""
        return self if compiled == self.compiled else replace(self, compiled=compiled)

    @property
    def kernels(self) -> ModuleType:
        return kernels_of(self.compiled)

    @cached_property
    def operand(self) -> Any:
        """What the NumPy back end multiplies by."""
        room = max(_TINY_COPY_VALUES, COPY_VALUES_PER_STORED * self.stored)
        return self.toarray() if self.n * self.d <= min(room, _MOST_COPY_VALUES) else self.array()

    def matvec(self, w: Array, b: float = 0.0) -> Array:
        """`X @ w + b`."""
        return self.kernels.matvec(self, w, b)

    def rmatvec(self, v: Array) -> Array:
        """`A.T @ v`, where `A` is X with a last column of ones."""
        return self.kernels.rmatvec(self, v)

    def normal_matvec(self, weights: Array, theta: Array) -> Array:
        """`A.T @ (weights * (A @ theta))`."""
        return self.kernels.normal_matvec(self, weights, theta)

    def matmat(self, thetas: Array) -> Array:
        """`A @ thetas`, for one of `chunks`. BLAS and SciPy are as quick at this as a kernel."""
        product = self.operand @ thetas[:-1]
        product += thetas[-1]
        return product

    def add_rmatmat(self, vectors: Array, out: Array) -> None:
        """`out += A.T @ vectors`. It is in place because `out` may be far larger than a chunk."""
        out[:-1] += self.operand.T @ vectors
        out[-1] += vectors.sum(axis=0)

    def weighted_gram(self, centre: Array, weights: Array) -> Array:
        """The upper triangle of `A.T @ diag(weights) @ A`, for `A = [X − centre, 1]`."""
        return self.kernels.weighted_gram(self, centre, weights)

    def border(
        self, centre: Array, weights: Array, columns: Array, levels: Array
    ) -> tuple[Array, Array]:
        """The part of `weighted_gram` for `columns` and the intercept, and their products with some
        `levels` of factors. This method requires categorical columns.
        """
        return self.kernels.border(self, centre, weights, columns, levels)

    def gram_diagonal(self, centre: Array, weights: Array) -> Array:
        """The last column of `weighted_gram` and its diagonal, side by side."""
        return self.kernels.gram_diagonal(self, centre, weights)

    def squared_norms(self, centre: Array | None = None, scales: Array | None = None) -> Array:
        """For each row, `Σⱼ scalesⱼ · (xⱼ − centreⱼ)²` over its stored values."""
        return self.kernels.squared_norms(self, centre, scales)

    def projected_norms(self, thetas: Array) -> Array:
        """The squared length of each row of `A @ thetas`. In a basis that whitens the Hessian, that
        is the row's leverage for a unit weight.
        """
        norms = np.empty(self.n)
        for part in self.chunks(thetas.shape[1]):
            rows = self[part].matmat(thetas)
            norms[part] = np.einsum("ij,ij->i", rows, rows)
        return norms

    def presence(self, weights: Array) -> Array:
        """For each column, the weight of the rows that store it."""
        return self.kernels.presence(self, weights)

    def count(self, test: Callable[[Array], Array], axis: int, rows: Array | None = None) -> Array:
        """Count the values that pass `test`. It must be false for 0, as implicit zeros are skipped.

        The mask `rows` limits the count to some rows. SciPy's own comparisons would sort the
        caller's rows in place.
        """
        passed = self.array()
        passed.data = test(passed.data).astype(np.int64)
        return (passed if rows is None else passed[rows]).sum(axis=axis)

    def common_columns(self) -> Array:
        """Find the columns that over half of the rows store."""
        return np.flatnonzero(self.presence(np.ones(self.n)) > self.n / 2)

    def always_stored(self, columns: Array, weights: Array) -> Array:
        """Whether every row of positive weight stores each of `columns`."""
        return self.presence(np.sign(weights))[columns] == np.count_nonzero(weights)

    def codes(self) -> Array:
        """For each row and factor, the column of its level."""
        whole = self.array()
        return np.column_stack([whole[:, f.start : f.stop].indices + f.start for f in self.factors])

    def predict(self, w: Array, b: float, pool: Pool) -> Array:
        """`matvec` in NumPy, so that nothing is compiled."""
        out = np.empty(self.n)

        def fill(part: slice) -> None:
            block = self[part]
            for chunk in block.chunks(0):
                out[part][chunk] = block[chunk]._product(w) + b

        list(pool.map(fill, self.parts()))
        return out

    def _product(self, w: Array) -> Array:
        return self.array() @ w

    def chunks(self, width: int, results: int = 0) -> list[slice]:
        """Row ranges so short that a dense copy, with `width` more columns, stays in the cache.

        A range is lengthened if needed to hold about `results` values, the size of its output.
        """
        size = max(
            _LEAST_CHUNK_ROWS,
            max(_CHUNK_VALUES, self.d, results) // (self.stored // self.n + width + 1),
        )
        return [slice(k, min(k + size, self.n)) for k in range(0, self.n, size)]


def largest_magnitude(values: Array) -> float:
    """Return the largest absolute value, or NaN if any value is NaN."""
    return float(np.maximum(float(values.max(initial=0)), -float(values.min(initial=0))))
