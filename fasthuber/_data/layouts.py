"""Implement `Design` for each way of storing X."""

import mmap
from collections.abc import Callable, Sequence
from dataclasses import replace
from types import ModuleType
from typing import Any, Self

import numpy as np
import scipy.sparse as sp
from numpy.lib.stride_tricks import as_strided

from .._kernels.arrays import Array, frozen
from .._kernels.backend import is_small_job, kernels_of, should_compile
from .._kernels.operands import Coded, Columns, Csr, Dense, Renumbered, ranks_of
from .design import BLOCK_VALUES, Design, largest_magnitude
from .pool import Pool
from .table import check_kind, float_type

# Dense
# -----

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


# Sparse
# ------
# Kernels don't check bounds and neither do SciPy's conversions, so the structure is checked first.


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

    def array(self) -> sp.csr_array:
        rows, indices = self.rows, self._columns_at(self._span)
        signed = f"i{indices.itemsize}"
        indptr = (rows.indptr - rows.indptr[0]).astype(signed if self.stored < 2**31 else "i8")
        arrays = rows.data[self._span], indices.view(signed), indptr
        return sp.csr_array(arrays, shape=(self.n, self.d))

    def toarray(self) -> Array:
        return self.array().toarray()

    def largest(self) -> float:
        return largest_magnitude(self.rows.data[self._span])


def trusted_csr(X: sp.csr_array, factors: tuple[range, ...] = ()) -> Design:
    """Wrap a CSR array that this package built, without checking it."""
    rows = Csr(frozen(X.data), _unsigned(X.indices, "indices"), _unsigned(X.indptr, "indptr"))
    return Sparse(rows, int(X.shape[0]), int(X.shape[1]), False, factors)


def sparse_design(X: sp.sparray, pool: Pool) -> Design:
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


def _convert(X: sp.sparray) -> sp.csr_array:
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
    data: Array, indices: Array, indptr: Array, shape: Sequence[int], major: str, minor: str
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


# Numbers beside codes
# --------------------
# A row stores its numbers, and one code for each factor: the column of X in which it has a 1.


class Categorical(Design):
    """A design of numbers and codes. `rows.numeric` lists the columns that hold the numbers, and
    `rows.factors` is the number of factors.
    """

    @property
    def _numbers(self) -> Array:
        width = len(self.rows.numeric)
        return self.rows.data[: self.n * width].reshape(self.n, width)

    def codes(self) -> Array:
        return self.rows.codes[: self.n * self.rows.factors].reshape(self.n, self.rows.factors)

    @property
    def stored(self) -> int:
        return self.n * (len(self.rows.numeric) + self.rows.factors)

    @property
    def gram_cost(self) -> float:
        return self.stored / self.n / 2

    def _with_rows(self, numbers: Array, codes: Array) -> Self:
        """Return a design with the same columns and other rows."""
        rows = self.rows._replace(data=frozen(numbers.reshape(-1)), codes=frozen(codes.reshape(-1)))
        return replace(self, rows=rows, n=len(codes))

    def __getitem__(self, part: slice) -> Self:
        return self._with_rows(self._numbers[part], self.codes()[part])

    def take(self, chosen: Array) -> Design:
        return self._with_rows(self._numbers.take(chosen, 0), self.codes().take(chosen, 0))

    def columns(self, chosen: Array) -> Design:
        if np.array_equal(chosen, self.rows.numeric):
            return dense_design(self._numbers).on(self.compiled)
        if self._is_numeric(chosen).all():
            places = np.searchsorted(self.rows.numeric, chosen)
            return dense_design(self._numbers.take(places, 1)).on(self.compiled)
        return trusted_csr(self.array()[:, chosen]).on(self.compiled)

    def matmat(self, thetas: Array) -> Array:
        product = self._numbers @ thetas[self.rows.numeric]
        for column in self.codes().T:
            product += thetas.take(column, axis=0)
        product += thetas[-1]  # the intercepts
        return product

    def presence(self, weights: Array) -> Array:
        sums = np.zeros(self.d)
        sums[self.rows.numeric] = weights.sum()
        for column in self.codes().T:
            sums += np.bincount(column, weights, self.d)
        return sums

    def _product(self, w: Array) -> Array:
        product = np.einsum("ij,j", self._numbers, w[self.rows.numeric])
        for column in self.codes().T:
            product += w.take(column)
        return product

    def array(self) -> sp.csr_array:
        """Build the CSR array. Each row holds its numbers, and then a 1 for each factor."""
        numbers, codes = self._numbers, self.codes()
        per_row = self.stored // self.n
        n_numeric = numbers.shape[1]
        index_type = np.int32 if self.stored < 2**31 else np.int64
        data = np.ones((self.n, per_row))
        data[:, :n_numeric] = numbers
        indices = np.empty((self.n, per_row), index_type)
        indices[:, :n_numeric] = self.rows.numeric
        indices[:, n_numeric:] = codes
        starts = np.arange(0, self.stored + 1, per_row, dtype=index_type)
        return sp.csr_array((data.ravel(), indices.ravel(), starts), shape=(self.n, self.d))

    def toarray(self) -> Array:
        out = np.zeros((self.n, self.d))
        out[:, self.rows.numeric] = self._numbers
        out[np.arange(self.n)[:, None], self.codes()] = 1.0
        return out

    def largest(self) -> float:
        return float(np.maximum(largest_magnitude(self._numbers), 1.0))

    def common_columns(self) -> Array:
        return self.rows.numeric.astype(np.intp)

    def always_stored(self, columns: Array, weights: Array) -> Array:
        return self._is_numeric(columns)

    def _is_numeric(self, columns: Array) -> Array:
        mask = np.zeros(self.d, bool)
        mask[self.rows.numeric] = True
        return mask[columns]


def coded_design(numbers: Array, codes: Array, factors: tuple[range, ...], d: int) -> Design:
    """Build a design of `d` columns from numbers and codes, which both have a row per row of X.

    `factors` gives the range of columns of each factor, and its codes must lie in that range. The
    numbers fill the other columns, in order.
    """
    # The numeric columns are the gaps before, between and after the factors.
    gap_starts = [0, *(f.stop for f in factors)]
    gap_stops = [*(f.start for f in factors), d]
    numeric = np.concatenate(list(map(np.arange, gap_starts, gap_stops)))
    arrays = np.asarray(numbers, np.float64), numeric, codes
    data, numeric, flat_codes = (frozen(np.ascontiguousarray(a).reshape(-1)) for a in arrays)
    rows = Coded(data, numeric, flat_codes.view("u4"), len(factors))
    return Categorical(rows, len(codes), d, mapped=False, factors=factors)


def stack(designs: Sequence[Design]) -> Design:
    """Put designs one above the other. The result is dense if all are, and CSR otherwise."""
    if len(designs) == 1:
        return designs[0]
    arrays = [design.array() for design in designs]
    if not any(map(sp.issparse, arrays)):
        return dense_design(np.vstack(arrays))
    whole = sp.vstack([sp.csr_array(array, dtype=np.float64) for array in arrays], format="csr")
    return trusted_csr(whole, designs[-1].factors)


# Used columns
# ------------
# Hashing leaves most columns empty. A fit sees only the used ones, in which some row stores a
# value. `used` lists their numbers in X. It is None if X stays as it is.

_LARGE_COPY = 1 << 22  # A copy of this many indices takes 16 MB.
_FIRST_VALUES = 1 << 14  # These few values usually show that narrow data has no empty column.


def _kernels(X: Design) -> ModuleType:
    return kernels_of(should_compile(not is_small_job(X.n, X.d, X.stored)))


def _stretches(X: Design) -> list[slice]:
    """Cut the stored values into stretches so short that Ctrl-C acts quickly."""
    start, stop = int(X.rows.indptr[0]), int(X.rows.indptr[-1])
    return [slice(k, min(k + BLOCK_VALUES, stop)) for k in range(start, stop, BLOCK_VALUES)]


def used_columns(X: Design, known: Array | None = None) -> Array | None:
    """List the columns that X uses or that are `known` already. Return None to keep all.

    They keep their order. Putting the frequent ones first saves under a tenth of an epoch's time.
    """
    if not isinstance(X, Sparse) or X.factors:
        return None
    first = X.rows.indices[int(X.rows.indptr[0]) : int(X.rows.indptr[-1])][:_FIRST_VALUES]
    if X.d <= len(first) and len(np.unique(first)) == X.d:
        return None
    is_used = np.zeros(X.d, bool)
    for part in _stretches(X):
        _kernels(X).mark_columns(X.rows.indices[part], is_used)
    if known is not None:
        is_used[known] = True
    is_used[0] |= not is_used.any()  # A fit needs a column, even if X stores nothing.
    # In a large matrix, a few empty columns cost less than a copy of the indices would.
    is_full = is_used.mean() > 0.9 if X.stored > _LARGE_COPY else is_used.all()
    return None if is_full else np.flatnonzero(is_used)


def renumbered(X: Design, used: Array | None, pool: Pool) -> Design:
    """Return X with only the columns `used`, which include all that it stores.

    The values are never copied. The indices are, unless they lie in a file.
    """
    if used is None:
        return X
    data, indices, indptr = X.rows
    ranks = ranks_of(used, X.d)
    if X.mapped:
        return replace(X, rows=Renumbered(data, indices, indptr, ranks), d=len(used))
    kernels, new = _kernels(X), np.empty(len(indices), np.uint32)
    list(pool.map(lambda part: kernels.renumber(indices[part], ranks, new[part]), _stretches(X)))
    return replace(X, rows=Csr(data, frozen(new), indptr), d=len(used))
