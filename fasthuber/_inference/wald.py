"""Linear combinations of coefficients, and Wald's test that several are 0."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import special

from .._data import options
from .._data.table import as_floats
from .._kernels.arrays import Array

_SINGULAR = 1e-10  # An eigenvalue below this share of the largest is 0 but for rounding.
# A singular value of the tested combinations is 0 below this share of the largest.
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
        From the chi-square distribution; with `G` clusters, from `F(df, G − 1)`.
    """

    statistic: float
    df: int
    pvalue: float


def wald_test(estimates: Array, vectors: Array, matrix: Array, freedom: float) -> WaldTest:
    """Test that all `estimates` are 0. Their covariance is `vectors @ matrix @ vectors.T`, which is
    never formed, to keep its digits.
    """
    count = len(estimates)
    if not count:
        raise ValueError("wald_test needs at least one coefficient to test")
    sizes = np.linalg.norm(vectors, axis=1)
    left, lengths, axes = np.linalg.svd(vectors / sizes[:, None], full_matrices=False)
    variances, directions = np.linalg.eigh(axes @ matrix @ axes.T)
    rank = min(
        (lengths > _DEPENDENT).sum(), (variances > _SINGULAR * variances.max()).sum(), freedom
    )
    if rank < count:
        raise ValueError(
            f"{count} terms can't be tested together, since their covariance has rank {rank:g}: "
            "test fewer, or use more clusters"
        )
    statistic = float(np.sum(((estimates / sizes) @ left / lengths @ directions) ** 2 / variances))
    if freedom == np.inf:
        return WaldTest(statistic, count, float(special.chdtrc(count, statistic)))
    return WaldTest(statistic, count, float(special.fdtrc(count, freedom, statistic / count)))


def places_of(name: Any, names: list[str], groups: Mapping[Any, Sequence[int]]) -> Sequence[int]:
    """`groups` has the places of each categorical column's levels."""
    if str(name) in names:
        return [names.index(str(name))]
    if str(name) not in groups:
        raise ValueError(
            f"{name!r} is not among the reported coefficients: see the summary's names"
        )
    return groups[str(name)]


def as_contrasts(weights: Any, names: list[str]) -> Array:
    """A line of weights for each combination."""
    if hasattr(weights, "items") and np.ndim(weights) < 2:
        lines = np.zeros((1, len(names)))
        for name, weight in weights.items():
            lines[0, places_of(name, names, {})] = weight
    elif isinstance(weights, list | tuple) and any(isinstance(line, Mapping) for line in weights):
        raise TypeError("contrast takes one dict: for several combinations, give a 2-D array")
    else:
        lines = np.atleast_2d(as_floats(weights, "weights")).astype(np.float64)
    if lines.shape[1:] != (len(names),):
        raise ValueError(
            f"weights must have shape ({len(names)},) or (k, {len(names)}), got {np.shape(weights)}"
        )
    if not (np.isfinite(lines).all() and lines.any(axis=1).all()):
        raise ValueError("Each contrast needs finite weights, of which at least one is not 0")
    return lines


def contrast_name(line: Array, names: list[str]) -> str:
    """Such as "2*a - b"."""
    text = ""
    for k in np.flatnonzero(line):
        factor = "" if abs(line[k]) == 1 else f"{abs(line[k]):g}*"
        text += f" {'-' if line[k] < 0 else '+'} {factor}{names[k]}"
    return text[3:] if text[1] == "+" else "-" + text[3:]
