"""Compute small-sample corrections for the sandwich estimate of the coefficients' variances.

A row's score is its ψ, the loss's derivative at its residual, and the plain sandwich estimates the
score's variance by its square. That is too small for a row that largely decides a coefficient,
because the fit bends towards the row.

`summary` calls these functions on arrays, and the kernel of `fit_many` on single numbers.
"""

from typing import Any

from .elementwise import clip, maximum, minimum

# A row's correction starts when it has the first of these shares in some coefficient's variance,
# and is complete at the second. Tests from the plain sandwich keep their level where 25 rows decide
# a coefficient (a share of 0.04 each), and not where 7 do (about 0.15 each).
DECIDES_SOME, _DECIDES_MUCH = 0.04, 0.15
# An estimated threshold and the coefficients depend on each other, which divides a row's influence
# on the threshold by a factor near 1. In a small sample that factor's estimate is noisy, so it is
# kept at or above this.
LEAST_FEEDBACK = 0.3


def median_window(sample_size: float) -> float:
    """Return the share of the rows, on each side of the median absolute residual, from which the
    density at that median is estimated.
    """
    return minimum(sample_size ** (-1 / 3), 0.25)


def typical_variance(mean_square: float, mean_curvature: float) -> float:
    """Estimate the score's variance for a row that decides a coefficient, as mean ψ² / mean ψ′.

    Such a row is fitted closely, so its ψ′ is 1 and not the mean. The floor on the divisor lets
    the result be at most twice the mean of ψ².
    """
    return mean_square / maximum(mean_curvature, 0.5)


def missing_variance(observed: Any, typical: float, share: Any) -> Any:
    """Return what to add to a score's `observed` variance, to raise it towards the `typical` one.

    `share` is the row's largest share in any coefficient's variance. As it grows, the addition
    goes from none of the difference to all of it.
    """
    fraction = clip((share - DECIDES_SOME) / (_DECIDES_MUCH - DECIDES_SOME), 0.0, 1.0)
    return fraction * maximum(typical - observed, 0.0)
