"""A checked matrix, or a range of its rows, in the form that kernels take."""

from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import numpy as np
import scipy.sparse as sp
from numpy.lib.stride_tricks import as_strided

from .._kernels import passes
from .._kernels.jit import Array
from .._kernels.rows import Columns, Csr, Dense, Rows
from .pool import Pool

BLOCK_VALUES = 1 << 20  # enough work to hide a Python call
ROW_COST = 8  # what a row costs a pass, counted in values


def frozen(array: Array) -> Array:
    """A read-only view. Kernels get only these, or each would be compiled twice."""
    view = array.view(np.ndarray)
    view.flags.writeable = False
    return view


@dataclass(frozen=True)
class Matrix:
    rows: Rows
    n: int
    d: int
    mapped: bool = False  # it lies in a file, where reads in random order are slow

    @classmethod
    def of_array(cls, X: Array, mapped: bool = False) -> "Matrix":
        """View an array whose rows, or whose columns, are each contiguous."""
        n, d = X.shape
        down, across = (stride // X.itemsize for stride in X.strides)
        down, across = (down if n > 1 else d), (across if d > 1 else 1)
        flat = frozen(as_strided(X, (max(0, (n - 1) * down + (d - 1) * across + 1),), [X.itemsize]))
        if n == 1 and across > 1:
            down = 1
        return cls(Dense(flat, down, d) if across == 1 else Columns(flat, across, d), n, d, mapped)

    @property
    def sparse(self) -> bool:
        return isinstance(self.rows, Csr)

    @property
    def stored(self) -> int:
        if isinstance(self.rows, Csr):
            return int(self.rows.indptr[-1]) - int(self.rows.indptr[0])
        return self.n * self.d

    def __sizeof__(self) -> int:
        """Dask's scheduler reads this, and sends the work to the block and not the reverse."""
        return sum(field.nbytes for field in self.rows if isinstance(field, np.ndarray))

    def __getitem__(self, part: slice) -> "Matrix":
        rows: Rows = self.rows
        if isinstance(rows, Csr):
            rows = rows._replace(indptr=rows.indptr[part.start : part.stop + 1])
        else:
            step = rows.stride if isinstance(rows, Dense) else 1
            rows = rows._replace(data=rows.data[part.start * step :])
        return Matrix(rows, part.stop - part.start, self.d, self.mapped)

    def parts(self) -> list[slice]:
        """Row ranges of like cost. They depend on the data alone, never on the thread count."""
        larger = max(self.d**2, self.stored // 32)  # fewer sums of d × d, and fewer hand-overs
        values = max(BLOCK_VALUES, 8 * self.d, min(larger, 4 * BLOCK_VALUES))
        count = min(self.n, (self.stored + ROW_COST * self.n) // values)
        if count < 2:
            return [slice(0, self.n)]
        count += count % 2
        edges = np.linspace(0, self.n, count + 1).astype(np.int64)
        if isinstance(self.rows, Csr):  # rows may be sorted by length
            indptr = self.rows.indptr
            marks = np.linspace(int(indptr[0]), int(indptr[-1]), count + 1).astype(indptr.dtype)
            by_values = np.searchsorted(indptr, marks[:-1])
            uneven = np.diff(indptr[edges]).max() > 2 * values
            edges = np.append(edges, by_values) if uneven else edges
        return [slice(a, b) for a, b in pairwise(np.unique(edges).tolist())]

    def array(self) -> Any:
        """The same values as a NumPy view or a SciPy CSR array."""
        rows = self.rows
        if isinstance(rows, Csr):
            values = slice(int(rows.indptr[0]), int(rows.indptr[-1]))
            signed = f"i{rows.indices.itemsize}"
            indptr = (rows.indptr - rows.indptr[0]).astype(signed if self.stored < 2**31 else "i8")
            arrays = rows.data[values], rows.indices[values].view(signed), indptr
            return sp.csr_array(arrays, shape=(self.n, self.d))
        steps = (rows.stride, 1) if isinstance(rows, Dense) else (1, rows.stride)
        return as_strided(rows.data, (self.n, self.d), [k * rows.data.itemsize for k in steps])

    def row_major(self) -> "Matrix":
        """For reads in random order: copies Fortran-ordered data, unless it lies in a file."""
        if not isinstance(self.rows, Columns) or self.mapped:
            return self
        copy = np.empty((self.n, self.d), self.rows.data.dtype)
        for part in self.parts():
            copy[part] = self[part].array()
        return Matrix.of_array(copy)

    def dot(self, w: Array, b: float = 0.0, out: Array | None = None) -> Array:
        """`X @ w + b`."""
        out = np.empty(self.n) if out is None else out
        if isinstance(self.rows, Columns):
            out[:] = 0.0
            passes.pull_back(Dense(self.rows.data, self.rows.stride, self.n), frozen(w), out)
            out += b
        else:
            passes.multiply(self.rows, frozen(w), float(b), out)
        return out

    def pull_back(self, forces: Array) -> Array:
        """`X.T @ forces`."""
        out = np.zeros(self.d)
        if isinstance(self.rows, Columns):
            transposed = replace(self, rows=Dense(self.rows.data, self.rows.stride, self.n))
            return transposed.dot(forces, out=out)
        passes.pull_back(self.rows, frozen(forces), out)
        return out

    def gram_times(self, weights: Array, theta: Array) -> Array:
        """`A.T @ (weights * (A @ theta))`, where `A` is X with a last column of ones."""
        if isinstance(self.rows, Columns):
            forces = weights * self.dot(theta[:-1], theta[-1])
            return np.append(self.pull_back(forces), forces.sum())
        out = np.zeros(self.d + 1)
        out[-1] = passes.gram_times(self.rows, frozen(weights), frozen(theta), theta[-1], out)
        return out

    def presence(self, weights: Array) -> Array:
        """For each column, the weight of the rows that store it."""
        if not self.sparse:
            return np.full(self.d, weights.sum())
        out = np.zeros(self.d)
        passes.add_presence(self.rows, frozen(weights), out)
        return out

    def take(self, chosen: Array) -> Any:
        """A copy of a few rows, as `array` would give them."""
        rows = self.rows
        if not isinstance(rows, Csr):
            return np.ascontiguousarray(self.array()[chosen])
        starts = rows.indptr[chosen].astype(np.int64)
        counts = rows.indptr[chosen + 1].astype(np.int64) - starts
        indptr = np.append(0, np.cumsum(counts))
        places = np.repeat(starts - indptr[:-1], counts) + np.arange(indptr[-1])
        signed = f"i{rows.indices.itemsize}"
        arrays = rows.data[places], rows.indices[places].view(signed), indptr.astype(signed)
        return sp.csr_array(arrays, shape=(len(chosen), self.d))

    def columns(self, chosen: Array) -> "Matrix":
        """A copy of a few columns."""
        if not isinstance(self.rows, Csr):
            return Matrix.of_array(np.ascontiguousarray(self.array()[:, chosen]))
        few, kind = self.array()[:, chosen], self.rows.indices.dtype
        arrays = few.data, few.indices.astype(kind), few.indptr.astype(self.rows.indptr.dtype)
        return Matrix(Csr(*map(frozen, arrays)), self.n, len(chosen))

    def predict(self, w: Array, b: float, pool: Pool) -> Array:
        """`dot`, block by block."""
        out = np.empty(self.n)
        for _ in pool.map(lambda part: self[part].dot(w, b, out[part]), self.parts()):
            pass
        return out

    def squared_norms(self, pool: Pool) -> Array:
        out = np.empty(self.n)
        for _ in pool.map(lambda p: passes.squared_norms(self[p].rows, out[p]), self.parts()):
            pass
        return out
