"""The small-sample rules of the sandwich, which `summary` and the kernel of `fit_many` share."""

from typing import Any

from .arrays import minimum

# An estimated threshold and the coefficients depend on each other, which divides a row's influence
# on the threshold by a factor near 1. In a small sample that factor's estimate is noisy, so it is
# kept at or above this.
LEAST_FEEDBACK = 0.3
UNSEEN = 1e-5  # A leverage within this of 1 leaves nothing of the noise in the residual.
LEAST_SEEN = 0.9  # A coefficient has an error only if this share of its noise is seen.
NORMAL_DF = 500  # From here on, Student's 95% interval is within 0.25% of the normal one.


def median_window(sample_size: float) -> float:
    """Return the share of the rows, on each side of the median absolute residual, from which the
    density at that median is estimated.
    """
    return minimum(sample_size ** (-1 / 3), 0.25)


def satterthwaite(first: Any, second: Any, fourth: Any) -> Any:
    """Return the degrees of freedom of a coefficient's estimated variance.

    The arguments are sums over the units, of powers of `share / (1 − leverage)`. The units'
    residuals are taken to be correlated only through this coefficient, which is exact for a mean.
    """
    return first * first / (second + second * second - fourth)
