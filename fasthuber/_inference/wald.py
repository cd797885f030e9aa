"""Build linear combinations of coefficients, and test by Wald's method that several are 0."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import special

from .._data import options
from .._data.table import as_floats
from .._kernels.arrays import Array

_SINGULAR = 1e-10  # An eigenvalue below this share of the largest is 0 but for rounding.
# With each tested combination scaled to length 1, a singular value below this is 0 but for
# rounding.
_DEPENDENT = 1e-13


@options.public
@dataclass(frozen=True)
class WaldTest:
    """What `Summary.wald_test` returns.

    Attributes
    ----------
    statistic : float
        Wald's chi-square statistic.
    df : int
        The number of coefficients tested.
    pvalue : float
        From the chi-square distribution; with `G` clusters, from `F(df, G − 1)` for
        `statistic / df`.
    """

    statistic: float
    df: int
    pvalue: float


def wald_test(estimates: Array, vectors: Array, matrix: Array, freedom: float) -> WaldTest:
    """Test that all `estimates` are 0. Their covariance is `vectors @ matrix @ vectors.T`, which is
    never formed, to keep its digits.

    `freedom` is the number of clusters less 1, or infinity without clusters. The clusters' scores
    sum to 0, so the covariance's rank is at most that.
    """
    count = len(estimates)
    if not count:
        raise ValueError("wald_test needs at least one coefficient to test")
    # Two decompositions diagonalise the covariance: one of `vectors`, and one of `matrix` in its
    # span.
    norms = np.linalg.norm(vectors, axis=1)
    left, singular_values, axes = np.linalg.svd(vectors / norms[:, None], full_matrices=False)
    variances, directions = np.linalg.eigh(axes @ matrix @ axes.T)
    rank = min(
        (singular_values > _DEPENDENT).sum(),
        (variances > _SINGULAR * variances.max()).sum(),
        freedom,
    )
    if rank < count:
        raise ValueError(
            f"{count} terms can't be tested together, since their covariance has rank {rank:g}: "
            "test fewer, or use more clusters"
        )
    along_axes = ((estimates / norms) @ left) / singular_values
    uncorrelated = along_axes @ directions
    statistic = float(np.sum(uncorrelated**2 / variances))
    if freedom == np.inf:
        return WaldTest(statistic, count, float(special.chdtrc(count, statistic)))
    return WaldTest(statistic, count, float(special.fdtrc(count, freedom, statistic / count)))


def places_of(name: Any, names: list[str], groups: Mapping[Any, Sequence[int]]) -> Sequence[int]:
    """Return the positions in `names` of a coefficient, or of a categorical column's levels.

    `groups` holds the positions of each categorical column's levels.
    """
    if str(name) in names:
        return [names.index(str(name))]
    if str(name) not in groups:
        raise ValueError(
            f"{name!r} is not among the reported coefficients: see the summary's names"
        )
    return groups[str(name)]


def as_contrasts(weights: Any, names: list[str]) -> Array:
    """Check the user's `weights`, and return a matrix with a row for each combination."""
    if hasattr(weights, "items") and np.ndim(weights) < 2:
        contrasts = np.zeros((1, len(names)))
        for name, weight in weights.items():
            contrasts[0, places_of(name, names, {})] = weight
    elif isinstance(weights, list | tuple) and any(isinstance(row, Mapping) for row in weights):
        raise TypeError("contrast takes one dict: for several combinations, give a 2-D array")
    else:
        contrasts = np.atleast_2d(as_floats(weights, "weights")).astype(np.float64)
    if contrasts.shape[1:] != (len(names),):
        raise ValueError(
            f"weights must have shape ({len(names)},) or (k, {len(names)}), got {np.shape(weights)}"
        )
    if not (np.isfinite(contrasts).all() and contrasts.any(axis=1).all()):
        raise ValueError("Each contrast needs finite weights, of which at least one is not 0")
    return contrasts


def contrast_name(row: Array, names: list[str]) -> str:
    """Name the combination that has this row of weights, such as "2*a - b"."""
    text = ""
    for k in np.flatnonzero(row):
        factor = "" if abs(row[k]) == 1 else f"{abs(row[k]):g}*"
        text += f" {'-' if row[k] < 0 else '+'} {factor}{names[k]}"
    # The text begins with " + " or " - ", of which only a minus sign is kept.
    return text[3:] if text[1] == "+" else "-" + text[3:]
