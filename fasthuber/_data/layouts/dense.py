"""A dense array as a `Design`. It may be in either order, and in memory or in a mapped file.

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
        return dense_design(self.array()[chosen]).on(self.compiled)

    def columns(self, chosen: Array) -> Design:
        return dense_design(np.ascontiguousarray(self.array()[:, chosen])).on(self.compiled)

    def array(self) -> Array:
        data, size = self.rows.data, self.rows.data.itemsize
        strides = self._strides[0] * size, self._strides[1] * size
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

    def count(self, test: Callable[[Array], Array], axis: int) -> Array:
        return test(self.array()).sum(axis=axis)

    def common_columns(self) -> Array:
        return np.arange(self.d)

    def always_stored(self, columns: Array, weights: Array) -> Array:
        return np.ones(len(columns), bool)


class ColumnMajor(RowMajor):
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
    while isinstance(array, np.ndarray):
        array = array.base
    return isinstance(array, mmap.mmap)


def dense_design(X: Array) -> Design:
    """Wrap X as a view if its rows or its columns are contiguous, and as a copy otherwise."""
    size, (n, d) = X.itemsize, X.shape
    if X.flags.c_contiguous and X.flags.aligned:
        return RowMajor(Dense(frozen(X).reshape(-1), d, d), n, d, is_mapped(X))
    has_runs = size in X.strides and all(step > 0 and step % size == 0 for step in X.strides)
    if not (X.flags.aligned and (X.flags.f_contiguous or has_runs)):
        return dense_design(np.array(X, order="C"))
    down, across = (stride // size for stride in X.strides)
    down, across = (down if n > 1 else 1), (across if d > 1 else 1)
    flat = frozen(as_strided(X, ((n - 1) * down + (d - 1) * across + 1,), [size]))
    if across == 1:
        return RowMajor(Dense(flat, down, d), n, d, is_mapped(X))
    return ColumnMajor(Columns(flat, across, d), n, d, is_mapped(X))
