"""The parts of the sandwich estimate that `summary` and the kernel of `fit_many` share.

These functions work on arrays and on single numbers.
"""

from typing import Any

from .elementwise import clip, maximum, minimum

# These are a row's shares in a coefficient's variance. The plain sandwich holds its size where 25
# rows decide a coefficient, and not where 7 do.
DECIDES_SOME, _DECIDES_MUCH = 0.04, 0.15
# The threshold and the coefficients feed back on each other, which divides an influence by a
# factor near 1. In a small sample its estimate is noisy, so it is kept above this.
LEAST_FEEDBACK = 0.3


def median_window(size: float) -> float:
    """The share of the rows, on each side of the median `|r|`, that show the density there."""
    return minimum(size ** (-1 / 3), 0.25)


def typical_variance(squares: float, curvature: float) -> float:
    """Estimate a typical score's variance from the means of ψ² and ψ′. A row that is fitted alone
    has a ψ′ of 1, and not the mean.
    """
    return squares / maximum(curvature, 0.5)


def missing_variance(shown: Any, typical: float, share: Any) -> Any:
    """The fit bends to a row that decides a coefficient, so its score has `shown` too little."""
    decides = clip((share - DECIDES_SOME) / (_DECIDES_MUCH - DECIDES_SOME), 0.0, 1.0)
    return decides * maximum(typical - shown, 0.0)
