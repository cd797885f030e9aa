"""Wrap a dense array as a `Design`. It may be in C or Fortran order, in memory or in a mapped file.

The array is copied only if neither its rows nor its columns are contiguous and aligned.
"""

import mmap
from collections.abc import Callable
from typing import Any, Self

import numpy as np
from numpy.lib.stride_tricks import as_strided

from ..._kernels.arrays import Array, frozen
from ..._kernels.layouts import Columns, Dense
from ..design import Design, largest_magnitude

# Forming a dense Gram matrix of d columns takes about as long as d / 16 products `X @ w`.
GRAM_COLUMNS_PER_PRODUCT = 16


class RowMajor(Design):
    """A dense design in which each row is contiguous, as in C order."""

    is_sparse = False

    @property
    def stored(self) -> int:
        return self.n * self.d

    @property
    def gram_cost(self) -> float:
        return self.d / GRAM_COLUMNS_PER_PRODUCT

    @property
    def _strides(self) -> tuple[int, int]:
        """The distances to the next row and to the next column, counted in values."""
        return self.rows.stride, 1

    def __getitem__(self, part: slice) -> Self:
        rows = self.rows._replace(data=self.rows.data[part.start * self._strides[0] :])
        return type(self)(rows, part.stop - part.start, self.d, self.mapped, (), self.compiled)

    def take(self, chosen: Array) -> Design:
        whole = self.array()
        # `take` is over twice as quick as indexing, but would copy all of a strided array first.
        rows = whole.take(chosen, 0) if whole.flags.c_contiguous else whole[chosen]
        return dense_design(rows).on(self.compiled)

    def columns(self, chosen: Array) -> Design:
        return dense_design(np.ascontiguousarray(self.array()[:, chosen])).on(self.compiled)

    def transposed_columns(self, chosen: Array) -> Array:
        return self.array().T[chosen]

    def array(self) -> Array:
        data = self.rows.data
        strides = self._strides[0] * data.itemsize, self._strides[1] * data.itemsize
        return np.ndarray((self.n, self.d), data.dtype, data, 0, strides)

    def toarray(self) -> Array:
        return self.array()

    def largest(self) -> float:
        return largest_magnitude(self.array())

    def _product(self, w: Array) -> Array:
        """Return `X @ w`. Unlike BLAS, `einsum` rounds a row alike wherever it stands in X."""
        return np.einsum("ij,j", self.array().astype(np.float64, copy=False), w)

    def presence(self, weights: Array) -> Array:
        return np.full(self.d, weights.sum())

    def count(self, test: Callable[[Array], Array], axis: int, rows: Array | None = None) -> Array:
        passed = test(self.array())
        return (passed if rows is None else passed[rows]).sum(axis=axis)

    def common_columns(self) -> Array:
        return np.arange(self.d)

    def always_stored(self, columns: Array, weights: Array) -> Array:
        return np.ones(len(columns), bool)


class ColumnMajor(RowMajor):
    """A dense design in which each column is contiguous, as in Fortran order."""

    @property
    def _strides(self) -> tuple[int, int]:
        return 1, self.rows.stride

    def row_major(self) -> Design:
        """Return a row-major copy, unless the array is mapped from a file."""
        if self.mapped:
            return self
        copy = np.empty((self.n, self.d), self.rows.data.dtype)
        for part in self.parts():
            copy[part] = self[part].array()
        return dense_design(copy).on(self.compiled)


def is_mapped(array: Any) -> bool:
    """Tell whether an array is a view of a memory-mapped file."""
    while isinstance(array, np.ndarray):
        array = array.base
    return isinstance(array, mmap.mmap)


def dense_design(X: Array) -> Design:
    """Wrap X as a view if its rows or its columns are contiguous, and as a copy otherwise."""
    n, d = X.shape
    itemsize = X.itemsize
    if X.flags.c_contiguous and X.flags.aligned:
        return RowMajor(Dense(frozen(X).reshape(-1), d, d), n, d, is_mapped(X))
    # A slice of a larger array can be viewed too, if one axis is contiguous and both run forwards.
    is_viewable = itemsize in X.strides and all(
        stride > 0 and stride % itemsize == 0 for stride in X.strides
    )
    if not (X.flags.aligned and (X.flags.f_contiguous or is_viewable)):
        return dense_design(np.array(X, order="C"))
    # These steps count values. NumPy's stride along an axis of length 1 is arbitrary.
    row_step = X.strides[0] // itemsize if n > 1 else 1
    column_step = X.strides[1] // itemsize if d > 1 else 1
    # The kernels take one flat array, which runs from X's first value to its last.
    length = (n - 1) * row_step + (d - 1) * column_step + 1
    flat = frozen(as_strided(X, (length,), [itemsize]))
    if column_step == 1:
        return RowMajor(Dense(flat, row_step, d), n, d, is_mapped(X))
    return ColumnMajor(Columns(flat, column_step, d), n, d, is_mapped(X))
