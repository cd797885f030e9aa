"""Define what the operations on a block of rows take and return, in both back ends."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import numpy as np

from .arrays import Array, frozen
from .loss import Loss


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


# What the operations take and return
# -----------------------------------


class Totals(NamedTuple):
    """Weighted sums over some rows' residuals. The last two are 0 without dual values."""

    loss: float
    squares: float  # of ψ²
    products: float  # of ψ · r
    outlying: float  # the weight of the rows where the loss has no curvature
    fenchel_gap: float = 0.0
    infeasibility: float = 0.0


class LineSums(NamedTuple):
    """Weighted sums at one length `t` of a step."""

    difference: float  # the change of the loss since t = 0
    slope: float  # the loss's first derivative in t
    curvature: float  # its second
    travel: float  # of |q|


class BiasSums(NamedTuple):
    """By how much the duality gap of a quantile's exact loss exceeds that of its smoothed form."""

    of_inliers: float
    of_duals: float  # from dual values that differ from ψ
    overstep: float  # how far the dual values lie beyond their bounds


class Line(NamedTuple):
    """The residuals `r + t · q` at the length `t` of a step, for a line search.

    `h` is each row's curvature in Newton's quadratic model. That model predicts the ψ after a full
    step to be `ψ(r) + h · q`, and these predictions serve as dual values.
    """

    r: Array
    q: Array
    h: Array


class Prox(NamedTuple):
    """The constants of a penalty's proximal operator."""

    l2: float  # the strength of the ridge penalty
    l1: float  # the strength of the lasso penalty
    lowest: float  # the lower bound of a coefficient: 0, or -inf without a constraint


class Distribution(Protocol):
    """A summary of weighted values that gives their median. `+` joins those of two blocks."""

    def __add__(self, other: Any) -> Any: ...

    def including(self, values: Array, weights: Array) -> "Distribution": ...

    def median(self, zoom: Callable[[float, float], Any], rtol: float) -> float:
        """Return the median to the relative tolerance `rtol`, or 0 where nothing has weight.

        It may call `zoom(low, high)` to have all the values read again with another window.
        """


class SweepQuery(NamedTuple):
    """The point at which `sweep`, the one pass of a step of `JointNewton`, reads the rows."""

    theta: Array  # the coefficients for centred columns
    offset: float  # subtracted from y first, so that a large intercept costs no digits
    loss: Loss
    core_loss: Loss  # the same with a lower threshold; its inliers are the core rows
    low: float  # the window in which the median absolute residual is expected
    high: float
    wants_extents: bool  # whether to find each centred column's largest magnitude


# The columns of `SweepSums.products` are the products of the centred columns with ψ, with the
# outliers' ψ, and with the signs of the residuals in the window.
GRADIENT, THRESHOLD_SLOPE, MEDIAN_SLOPE = range(3)


class SweepSums(NamedTuple):
    """What `sweep` sums. The core rows are those that lie well within the threshold."""

    gram_change: Array  # that of the core rows' Gram matrix; only its upper triangle counts
    products: Array  # a row for each entry of `theta`, and the three columns named above
    totals: Totals
    window_weight: float  # the weight of the rows whose absolute residual is in the window
    abs_residuals: Distribution
    extents: list[Array]  # for each block, each centred column's largest magnitude
