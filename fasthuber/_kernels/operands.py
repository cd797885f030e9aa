"""Define what the operations on a block of rows take and return, in both back ends."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import numpy as np

from .arrays import Array, frozen
from .loss import Loss

# The layouts of X
# ----------------
# Describe how X is stored, and what the operations on a block need to know of it.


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


# Queries and results
# -------------------
# Define the records that the operations on a block of rows take and return, in both back ends.
#
# An inlier is a row whose residual is within the loss's threshold, and an outlier is any other.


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

    @property
    def window(self) -> tuple[float, float]:
        """The range of values within which the summary is precise."""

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
    """What `sweep` returns. The core rows are those that lie well within the threshold."""

    # the change in the Gram matrix of the core rows; only its upper triangle counts
    gram_change: Array
    products: Array  # a row for each entry of `theta`, and the three columns named above
    totals: Array  # as from `evaluate`: the loss, ψ², ψ · r and the outliers' weight
    window_weight: float  # the weight of the rows whose absolute residual is in the window
    sizes: Distribution  # the distribution of the absolute residuals
    extents: Array  # each centred column's largest magnitude, if it was asked for
    core: Array  # 1 for each core row


class SmallOptions(NamedTuple):
    """The options of `fit_small`."""

    delta: float  # the threshold; with a `ratio`, only the first one
    # the ratio of the threshold to the median absolute residual, or 0 for a fixed threshold
    ratio: float
    ridge: float  # the strength of the ridge penalty, which spares the intercept
    tol: float  # the tolerance of the duality gap, relative to half the mean of ψ²
    threshold_rtol: float  # the relative tolerance of an estimated threshold
    max_steps: int


class SmallFit(NamedTuple):
    """What `fit_small` returns. The sums are those at `theta`."""

    theta: Array
    delta: float  # the final threshold
    steps: int
    gap: float  # Newton's estimate of the duality gap; infinite if the threshold collapsed
    proved: bool  # whether that estimate is a bound, and within the tolerance
    residuals: Array
    gradient: Array  # the gradient of the loss, without the penalty
    gram: Array  # the Gram matrix of the inliers; only its upper triangle counts


class Groups(NamedTuple):
    """The data of each fit in `fit_many`.

    Fit `k` takes the rows `rows[starts[k]:stops[k]]`, and the targets `y[targets[k]]`.
    """

    rows: Array
    starts: Array
    stops: Array
    targets: Array
    y: Array
    weights: Array


class Results(NamedTuple):
    """The arrays that `fit_many` fills in, with a row or an entry for each fit."""

    thetas: Array  # the intercept is last
    errors: Array  # the standard errors of `thetas`; left alone under a penalty
    df: Array  # their degrees of freedom
    medians: Array  # the medians of the absolute residuals; left alone where the fit is not proved
