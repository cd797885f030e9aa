"""Any SciPy sparse matrix, as CSR that kernels can trust.

Kernels don't check bounds and neither do SciPy's conversions, so the structure is checked first.
"""

from dataclasses import replace
from typing import Any, Self

import numpy as np
import scipy.sparse as sp

from ..._kernels import scan
from ..._kernels.jit import Array
from ..._kernels.rows import Csr
from ..arrays import check_kind, float_type
from ..design import Design, frozen
from ..pool import Pool
from .dense import is_mapped

_MOST_COMPRESSED = 1 << 30  # values, so that offsets take 32 bits


class Sparse(Design):
    @property
    def stored(self) -> int:
        return int(self.rows.indptr[-1]) - int(self.rows.indptr[0])

    @property
    def gram_cost(self) -> float:
        return self.stored / self.n / 2

    def __getitem__(self, part: slice) -> Self:
        rows = self.rows._replace(indptr=self.rows.indptr[part.start : part.stop + 1])
        return type(self)(rows, part.stop - part.start, self.d, self.mapped, self.factors)

    def _edges(self, count: int, values: int) -> Array:
        """Rows may be sorted by their length."""
        edges, indptr = super()._edges(count, values), self.rows.indptr
        if np.diff(indptr[edges]).max() <= 2 * values:
            return edges
        marks = np.linspace(int(indptr[0]), int(indptr[-1]), count + 1).astype(indptr.dtype)
        return np.append(edges, np.searchsorted(indptr, marks[:-1]))

    def take(self, chosen: Array) -> Design:
        data, indices, indptr = self.rows
        starts = indptr[chosen].astype(np.int64)
        counts = indptr[chosen + 1].astype(np.int64) - starts
        ends = np.append(0, np.cumsum(counts))
        places = np.repeat(starts - ends[:-1], counts) + np.arange(ends[-1])
        rows = Csr(*map(frozen, (data[places], indices[places], ends.astype(indptr.dtype))))
        return Sparse(rows, len(chosen), self.d, False, self.factors)

    def columns(self, chosen: Array) -> Design:
        return trusted_csr(self.array()[:, chosen])

    def array(self) -> Any:
        rows = self.rows
        values = slice(int(rows.indptr[0]), int(rows.indptr[-1]))
        signed = f"i{rows.indices.itemsize}"
        indptr = (rows.indptr - rows.indptr[0]).astype(signed if self.stored < 2**31 else "i8")
        arrays = rows.data[values], rows.indices[values].view(signed), indptr
        return sp.csr_array(arrays, shape=(self.n, self.d))

    def toarray(self) -> Array:
        return self.array().toarray()

    def largest(self) -> float:
        return scan.largest_size(self.rows.data[int(self.rows.indptr[0]) :], 0, self.stored, 1)


def trusted_csr(X: Any, factors: tuple[range, ...] = ()) -> Design:
    """From a CSR array that this package built."""
    rows = Csr(frozen(X.data), _unsigned(X.indices, "indices"), _unsigned(X.indptr, "indptr"))
    return Sparse(rows, int(X.shape[0]), int(X.shape[1]), False, factors)


def compressed(X: Array, most: int) -> Design | None:
    """A dense matrix as CSR, unless over `most` of its values are nonzero."""
    n, d = X.shape
    room = min(most, _MOST_COMPRESSED) + d
    rows = Csr(np.empty(room), np.empty(room, np.uint32), np.zeros(n + 1, np.uint32))
    return Sparse(Csr(*map(frozen, rows)), n, d) if scan.compress(X, *rows) else None


def sparse_design(X: Any, pool: Pool) -> Design:
    check_kind(X.dtype, "X")
    X = X if X.format == "csr" else _convert(X)
    matrix, unsorted = _checked(X.data, X.indices, X.indptr, X.shape, "row", "column", pool)
    data: Array = np.ascontiguousarray(X.data, float_type(X.dtype))
    rows = matrix.rows._replace(data=frozen(data))
    matrix = replace(matrix, rows=rows, mapped=is_mapped(X.data))
    if any(scan.has_duplicates(rows.indices, p, np.full(matrix.d, -1)) for p in unsorted):
        merged = matrix.array().copy()
        merged.sum_duplicates()
        return trusted_csr(merged)
    return matrix


def _convert(X: Any) -> Any:
    if X.format == "csc":
        _checked(X.data, X.indices, X.indptr, X.shape[::-1], "column", "row", Pool())
    elif X.format == "bsr":
        shape = tuple(np.floor_divide(X.shape, X.blocksize).tolist())
        _checked(X.data[:, 0, 0], X.indices, X.indptr, shape, "block row", "block column", Pool())
    elif X.format == "coo":
        for axis, places, size in zip(("row", "column"), (X.row, X.col), X.shape, strict=True):
            bad = places[(places < 0) | (places >= size)]
            if len(bad):
                raise ValueError(f"X has the {axis} index {bad[0]}, outside 0 to {size - 1}")
        # Duplicates must add up as floats: as booleans or small integers they would wrap.
        X = sp.coo_array((X.data.astype(float_type(X.dtype)), (X.row, X.col)), shape=X.shape)
    return X.tocsr()


def _unsigned(array: Array, name: str) -> Array:
    if array.ndim != 1 or array.dtype.kind not in "iu":
        raise ValueError(f"X.{name} must be a 1-D array of integers, got dtype {array.dtype}")
    size = 4 if array.itemsize <= 4 else 8
    return frozen(np.ascontiguousarray(array, f"i{size}").view(f"u{size}"))


def _checked(
    data: Array, indices: Array, indptr: Array, shape: Any, major: str, minor: str, pool: Pool
) -> tuple[Design, list[Array]]:
    """The matrix, and the pieces of `indptr` whose rows aren't sorted."""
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
    matrix = Sparse(rows, n, d)
    pieces = [rows.indptr[part.start : part.stop + 1] for part in matrix.parts()]
    orders = list(pool.map(lambda piece: scan.index_order(rows.indices, piece, d), pieces))
    if scan.OUT_OF_RANGE in orders:
        piece = pieces[orders.index(scan.OUT_OF_RANGE)]
        k = int(piece[0]) + int(np.argmax(rows.indices[piece[0] : piece[-1]] >= d))
        raise ValueError(
            f"X has the {minor} index {indices[k]}, outside 0 to {d - 1}, "
            f"in {major} {np.searchsorted(indptr, k, 'right') - 1}"
        )
    return matrix, [p for p, order in zip(pieces, orders, strict=True) if order == scan.UNSORTED]
