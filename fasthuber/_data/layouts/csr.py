"""Convert any SciPy sparse matrix to a design in CSR (compressed sparse row) format.

Kernels don't check bounds and neither do SciPy's conversions, so the structure is checked first.
"""

import mmap
from dataclasses import replace
from typing import Any, Self

import numpy as np
import scipy.sparse as sp

from ..._kernels.arrays import Array, frozen
from ..._kernels.layouts import Csr, Renumbered
from ..arrays import check_kind, float_type
from ..design import Design, largest_magnitude
from ..pool import Pool
from .dense import is_mapped


class Sparse(Design):
    """A CSR design. A view of some rows slices only `indptr`, which then need not start at 0."""

    @property
    def stored(self) -> int:
        return int(self.rows.indptr[-1]) - int(self.rows.indptr[0])

    @property
    def gram_cost(self) -> float:
        return self.stored / self.n / 2

    @property
    def _span(self) -> slice:
        """The part of `data` and `indices` that belongs to these rows."""
        return slice(int(self.rows.indptr[0]), int(self.rows.indptr[-1]))

    @property
    def longest_row(self) -> int:
        return int(np.diff(self.rows.indptr).max())

    def __getitem__(self, part: slice) -> Self:
        rows = self.rows._replace(indptr=self.rows.indptr[part.start : part.stop + 1])
        return type(self)(
            rows, part.stop - part.start, self.d, self.mapped, self.factors, self.compiled
        )

    def _edges(self, count: int, values: int) -> Array:
        """Return the row numbers that cut X into `count` blocks of about `values` stored values.

        Equal numbers of rows can give very unequal blocks, as when rows are sorted by length. If
        a block would hold over twice `values`, cuts at equal numbers of values are added.
        """
        edges, indptr = super()._edges(count, values), self.rows.indptr
        if np.diff(indptr[edges]).max() <= 2 * values:
            return edges
        marks = np.linspace(int(indptr[0]), int(indptr[-1]), count + 1).astype(indptr.dtype)
        return np.append(edges, np.searchsorted(indptr, marks[:-1]))

    def page_in(self) -> None:
        """Touch each page in order, which makes the system read ahead in long runs."""
        for array in self.rows.data, self.rows.indices:
            array[self._span].view(np.uint8)[:: mmap.PAGESIZE].sum()

    def _columns_at(self, places: Array | slice) -> Array:
        """The columns of some stored values."""
        indices = self.rows.indices[places]
        if not isinstance(self.rows, Renumbered):
            return indices
        self.kernels.renumber(frozen(indices), self.rows.ranks, new := np.empty(len(indices), "u4"))
        return new

    def take(self, chosen: Array) -> Design:
        data, indptr = self.rows.data, self.rows.indptr
        starts = indptr[chosen].astype(np.int64)
        counts = indptr[chosen + 1].astype(np.int64) - starts
        ends = np.append(0, np.cumsum(counts))
        # Find where each value of the result lies in the original arrays.
        places = np.repeat(starts - ends[:-1], counts) + np.arange(ends[-1])
        arrays = data[places], self._columns_at(places), ends.astype(indptr.dtype)
        rows = Csr(*map(frozen, arrays))
        return Sparse(rows, len(chosen), self.d, False, self.factors, self.compiled)

    def columns(self, chosen: Array) -> Design:
        return trusted_csr(self.array()[:, chosen]).on(self.compiled)

    def array(self) -> Any:
        rows, indices = self.rows, self._columns_at(self._span)
        signed = f"i{indices.itemsize}"
        indptr = (rows.indptr - rows.indptr[0]).astype(signed if self.stored < 2**31 else "i8")
        arrays = rows.data[self._span], indices.view(signed), indptr
        return sp.csr_array(arrays, shape=(self.n, self.d))

    def toarray(self) -> Array:
        return self.array().toarray()

    def largest(self) -> float:
        return largest_magnitude(self.rows.data[self._span])


def trusted_csr(X: Any, factors: tuple[range, ...] = ()) -> Design:
    """Wrap a CSR array that this package built, without checking it."""
    rows = Csr(frozen(X.data), _unsigned(X.indices, "indices"), _unsigned(X.indptr, "indptr"))
    return Sparse(rows, int(X.shape[0]), int(X.shape[1]), False, factors)


def sparse_design(X: Any, pool: Pool) -> Design:
    """Check a caller's sparse matrix and wrap it. Duplicate entries are summed, in a copy."""
    check_kind(X.dtype, "X")
    X = X if X.format == "csr" else _convert(X)
    matrix = _checked(X.data, X.indices, X.indptr, X.shape, "row", "column")
    data: Array = np.ascontiguousarray(X.data, float_type(X.dtype))
    rows = matrix.rows._replace(data=frozen(data))
    matrix = replace(matrix, rows=rows, mapped=is_mapped(X.data))

    def any_duplicates(part: slice) -> bool:
        block = matrix[part]
        return any(_has_duplicates(block[chunk]) for chunk in block.chunks(0))

    if any(list(pool.map(any_duplicates, matrix.parts()))):
        merged = matrix.array().copy()
        merged.sum_duplicates()
        return trusted_csr(merged)
    return matrix


def _convert(X: Any) -> Any:
    """Convert another format to CSR, after checking the indices of CSC, BSR and COO."""
    if X.format == "csc":
        _checked(X.data, X.indices, X.indptr, X.shape[::-1], "column", "row")
    elif X.format == "bsr":
        shape = tuple(np.floor_divide(X.shape, X.blocksize).tolist())
        _checked(X.data[:, 0, 0], X.indices, X.indptr, shape, "block row", "block column")
    elif X.format == "coo":
        for axis, places, size in zip(("row", "column"), (X.row, X.col), X.shape, strict=True):
            bad = places[(places < 0) | (places >= size)]
            if len(bad):
                raise ValueError(f"X has the {axis} index {bad[0]}, outside 0 to {size - 1}")
        # Duplicates must add up as floats: as booleans or small integers they would wrap.
        X = sp.coo_array((X.data.astype(float_type(X.dtype)), (X.row, X.col)), shape=X.shape)
    return X.tocsr()


def _unsigned(array: Array, name: str) -> Array:
    """Return indices as read-only unsigned integers of 4 or 8 bytes, which the kernels take."""
    if array.ndim != 1 or array.dtype.kind not in "iu":
        raise ValueError(f"X.{name} must be a 1-D array of integers, got dtype {array.dtype}")
    itemsize = 4 if array.itemsize <= 4 else 8
    return frozen(np.ascontiguousarray(array, f"i{itemsize}").view(f"u{itemsize}"))


def _checked(
    data: Array, indices: Array, indptr: Array, shape: Any, major: str, minor: str
) -> Sparse:
    """Check the arrays of a compressed matrix, and wrap them as if they were CSR.

    In messages, `major` names the axis that `indptr` runs along, and `minor` that of `indices`.
    """
    n, d = map(int, shape)
    rows = Csr(data, _unsigned(indices, "indices"), _unsigned(indptr, "indptr"))
    if len(indptr) != n + 1 or indptr[0] != 0:
        raise ValueError(f"X.indptr must start at 0 and have {n + 1} entries, one a {major} and 1")
    falls = np.flatnonzero(indptr[1:] < indptr[:-1])
    if len(falls):
        raise ValueError(f"X.indptr falls at {major} {falls[0]}")
    if data.ndim != 1 or len(data) != len(indices) or indptr[-1] > len(indices):
        raise ValueError(
            f"X.indptr counts {indptr[-1]} values, but X.indices has {len(indices)} "
            f"and X.data has shape {data.shape}"
        )
    stored = rows.indices[: indptr[-1]]
    if len(stored) and stored.max() >= d:  # As unsigned numbers, negative ones are huge.
        k = int(np.argmax(stored >= d))
        raise ValueError(
            f"X has the {minor} index {indices[k]}, outside 0 to {d - 1}, "
            f"in {major} {np.searchsorted(indptr, k, 'right') - 1}"
        )
    return Sparse(rows, n, d)


def _has_duplicates(X: Design) -> bool:
    """Tell whether any row stores the same column twice."""
    starts = X.rows.indptr.astype(np.int64)
    indices = X.rows.indices[starts[0] : starts[-1]]
    starts = starts - starts[0]
    # Mark each index that doesn't exceed the one before it in its row. `starts` includes the first
    # and the last position, so clearing the rows' starts also fills the two unwritten flags.
    out_of_order = np.empty(len(indices) + 1, bool)
    np.less_equal(indices[1:], indices[:-1], out=out_of_order[1:-1])
    out_of_order[starts] = False
    if not out_of_order.any():
        return False
    # Number the cells as `row · d + column`, and sort them so that duplicates are neighbours.
    kind = np.uint32 if X.n * X.d < 2**32 else np.uint64  # Short numbers sort faster.
    cells = np.repeat((np.arange(X.n) * X.d).astype(kind), np.diff(starts))
    cells += indices.astype(kind, copy=False)
    cells.sort()
    return bool((cells[1:] == cells[:-1]).any())
