"""What the operations on a block take and return, besides arrays. Both back ends use these."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from .arrays import Array
from .loss import Loss


class Line(NamedTuple):
    """The residuals `r + t · q` along a step, and each row's curvature `h` in Newton's model.

    That model predicts the dual values `ψ(r) + h · q`.
    """

    r: Array
    q: Array
    h: Array


class Prox(NamedTuple):
    """The constants of a penalty's proximal operator."""

    l2: float
    l1: float
    lowest: float  # the lower bound of a coefficient: 0, or -inf without a constraint


class Distribution(Protocol):
    """Enough of some weighted values to find their median. Those of several blocks add up."""

    def __add__(self, other: Any) -> Any: ...

    @property
    def window(self) -> tuple[float, float]:
        """The range within which it is precise."""

    def median(self, zoom: Callable[[float, float], Any], rtol: float) -> float:
        """The median to within `rtol` of its size, or 0 where nothing has weight.

        It may call `zoom(low, high)` to have all the values read again with another window.
        """


class SweepQuery(NamedTuple):
    """The point at which `sweep` reads the rows."""

    theta: Array  # the coefficients for centred columns
    offset: float  # subtracted from y first, so that a large intercept costs no digits
    loss: Loss
    core_loss: Loss  # the same with a lower threshold; its inliers are the core rows
    low: float  # the window in which the median absolute residual is expected
    high: float
    wants_extents: bool


# The columns of `SweepSums.products` are the products of the centred columns with ψ, with the
# outliers' ψ, and with the signs of the residuals in the window.
GRADIENT, THRESHOLD_SLOPE, MEDIAN_SLOPE = range(3)


class SweepSums(NamedTuple):
    # the change in the Gram matrix of the core rows; only its upper triangle counts
    gram_change: Array
    products: Array
    totals: Array  # as from `evaluate`: the loss, ψ², ψ · r and the outliers' weight
    window_weight: float
    sizes: Distribution  # the distribution of the absolute residuals
    extents: Array  # each centred column's largest magnitude, if it was asked for
    core: Array  # 1 for each core row


class SmallOptions(NamedTuple):
    """The options of `fit_small`."""

    delta: float  # the threshold; with a `ratio`, only the first one
    # the ratio of the threshold to the median absolute residual, or 0 for a fixed threshold
    ratio: float
    ridge: float
    tol: float
    threshold_rtol: float
    max_steps: int


class SmallFit(NamedTuple):
    """What `fit_small` returns. The sums are those at `theta`."""

    theta: Array
    delta: float
    steps: int
    gap: float  # Newton's estimate of the duality gap; infinite if the threshold collapsed
    proved: bool  # whether that estimate is a bound, and within the tolerance
    residuals: Array
    gradient: Array
    gram: Array  # the Gram matrix of the inliers; only its upper triangle counts


class Groups(NamedTuple):
    """Fit `k` takes the rows `rows[starts[k]:stops[k]]`, and the targets `y[targets[k]]`."""

    rows: Array
    starts: Array
    stops: Array
    targets: Array
    y: Array
    weights: Array


class Results(NamedTuple):
    thetas: Array  # the intercept is last
    errors: Array  # likewise; left alone under a penalty
    medians: Array  # the medians of the absolute residuals; left alone where the fit is not proved
