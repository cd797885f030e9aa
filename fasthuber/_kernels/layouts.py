"""The ways in which a matrix is stored, and what the operations on a block need to know of it."""

from typing import Any, NamedTuple, Protocol

from .arrays import Array


class Dense(NamedTuple):
    """Row `i` is `data[i * stride:][:width]`."""

    data: Array
    stride: int
    width: int


class Columns(NamedTuple):
    """Column `j` starts at `data[j * stride]`: Fortran order."""

    data: Array
    stride: int
    width: int


class Csr(NamedTuple):
    """Checked CSR arrays with unsigned indices, in any order but with no column twice in a row."""

    data: Array
    indices: Array
    indptr: Array


class Coded(NamedTuple):
    """Each row has numbers for the columns `numeric`, and a 1 in the columns of its codes."""

    data: Array  # the numbers, row by row
    numeric: Array
    codes: Array  # row by row
    factors: int


Rows = Dense | Columns | Csr | Coded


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
