"""Describe how X is stored, and what the operations on a block need to know of it."""

from typing import Any, NamedTuple, Protocol

import numpy as np

from .arrays import Array, frozen


class Dense(NamedTuple):
    """A dense matrix of `width` columns, whose row `i` is `data[i * stride:][:width]`."""

    data: Array
    stride: int
    width: int


class Columns(NamedTuple):
    """A matrix of `width` columns in Fortran order: column `j` starts at `data[j * stride]`."""

    data: Array
    stride: int
    width: int


class Csr(NamedTuple):
    """Checked CSR arrays with unsigned indices, in any order but with no column twice in a row."""

    data: Array
    indices: Array
    indptr: Array


class Renumbered(NamedTuple):
    """CSR arrays whose columns are renumbered as they are read, since they lie in a file."""

    data: Array
    indices: Array
    indptr: Array
    ranks: Array  # see `ranks_of`


def ranks_of(used: Array, width: int) -> Array:
    """Build the table that renumbers the sorted columns `used` from 0. It is small, to stay cached.

    A word serves 32 columns. Its low half marks the used ones, and its high half counts all those
    before them.
    """
    marks = np.bincount(used >> 5, 2.0 ** (used & 31), width // 32 + 1).astype(np.uint64)
    counts = np.bitwise_count(marks).astype(np.uint64)
    return frozen((counts.cumsum() - counts) << 32 | marks)


class Coded(NamedTuple):
    """Numeric columns beside categorical ones, whose one-hot columns are not stored.

    For each categorical column, a row has a code: the index of the column in which it has a 1.
    """

    data: Array  # the numbers, row by row
    numeric: Array  # the indices of the columns that hold those numbers
    codes: Array  # the codes, row by row
    factors: int  # the number of categorical columns


Rows = Dense | Columns | Csr | Renumbered | Coded


class Matrix(Protocol):
    """A block of `n` rows and `d` columns. `Design` in `_data/design.py` is the implementation."""

    @property
    def n(self) -> int: ...

    @property
    def d(self) -> int: ...

    @property
    def stored(self) -> int:
        """The number of values that a pass reads."""

    @property
    def rows(self) -> Any:
        """One of the layouts above, which the compiled kernels read."""

    @property
    def operand(self) -> Any:
        """A NumPy array or a SciPy CSR array, which the NumPy definitions read."""
