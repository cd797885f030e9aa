"""Find columns whose variation lies in a tiny share of the rows, as after a slip of units.

A value's deviation is its distance from the column's median, and the variation is the sum of
squared deviations. The fit has already found a bound on each column's values. A column is examined
only if that bound is far beyond its typical deviation: first in a sample, and then in all rows.
"""

from typing import NamedTuple

import numpy as np

from .._data import options
from .._data.blocks import Block
from .._data.problem import Problem
from .._kernels.arrays import Array

# A value is far out if its deviation exceeds `q95 · max(_FAR, (q95 / q50)²)`, where q50 and q95 are
# quantiles of the column's deviations. For a normal column that is 59 standard deviations, which
# chance never reaches. The second term raises the limit for long tails.
_FAR = 30
_TAIL = 0.95  # This quantile stands for a column's tail. Far values in fewer rows don't move it.
_SAMPLE_ROWS = 400  # This many rows give the tail's quantile to about 10%.
# A warning needs the far values to lie in at most this share of the rows. More would be a group of
# their own.
_TINY_SHARE = 0.05
# The far values must also hold this share of the column's variation, and so decide its coefficient.
_NEARLY_ALL = 0.9
_MOST_FINDINGS = 3  # A warning names at most this many columns, so that it stays readable.
_LISTED = 5  # A finding lists at most this many rows.


@options.public
class LeverageWarning(UserWarning):
    """A few rows hold nearly all of a column's variation, and so decide its coefficient."""


def _has_far_value(block: Block, columns: Array, medians: Array, limits: Array) -> Array:
    """Return 1 for each column that has a far value in this block, and 0 for the others."""
    values = block.X.transposed_columns(columns)
    largest = np.maximum(values.max(axis=1) - medians, medians - values.min(axis=1))
    return (largest > limits).astype(int)


class _FarSums(NamedTuple):
    """Sums over the rows, for each column."""

    weight: Array  # that of the far rows
    number: Array  # their number
    far_variation: Array
    variation: Array  # that of all rows
    first_rows: tuple[list[int], ...]


def _far_sums(block: Block, columns: Array, medians: Array, limits: Array) -> _FarSums:
    deviations = np.abs(block.X.columns(columns).toarray() - medians) / limits
    is_far, squares = (deviations > 1) & (block.weights > 0)[:, None], deviations**2
    return _FarSums(
        weight=block.weights @ is_far,
        number=is_far.sum(axis=0),
        far_variation=block.weights @ (is_far * squares),
        variation=block.weights @ squares,
        first_rows=tuple((np.flatnonzero(c)[:_LISTED] + block.start).tolist() for c in is_far.T),
    )


def _suspects(problem: Problem) -> tuple[Array, Array, Array]:
    """Return the columns that have a far value, their medians, and the deviations that are far."""
    # Screen the columns by their bounds, which costs no pass. Here twice the median deviation
    # stands in for the tail, which is three times that in a normal column.
    bounds, rough_deviations = problem.deviation_bounds(), problem.column_deviations
    may_stray = (rough_deviations > 0) & (bounds > 2 * _FAR * rough_deviations)
    columns, bounds = problem.dense_columns[may_stray], bounds[may_stray]
    if not len(columns):
        return columns, bounds, bounds
    # Estimate from a sample at what deviation a value is far out.
    sample = problem.blocks.sample(_SAMPLE_ROWS).X
    values = np.sort(sample.transposed_columns(columns).astype(np.float64))
    medians = values[:, sample.n // 2]
    deviations = np.sort(np.abs(values - medians[:, None]))
    typical, tail = deviations[:, sample.n // 2], deviations[:, int((sample.n - 1) * _TAIL)]
    limits = tail * np.maximum(_FAR, np.square(tail / np.where(typical > 0, typical, np.inf)))
    kept = np.flatnonzero((typical > 0) & (bounds > limits))
    if len(kept):
        kept = kept[problem.sum(_has_far_value, columns[kept], medians[kept], limits[kept]) > 0]
    return columns[kept], medians[kept], limits[kept]


def warn_of_leverage(problem: Problem) -> None:
    """Warn of the columns of X whose variation comes mostly from a few rows."""
    columns, medians, limits = _suspects(problem)
    if not len(columns):
        return
    sums, origin = problem.sum(_far_sums, columns, medians, limits), problem.origin
    shares = sums.far_variation / sums.variation
    findings = ""
    for k in np.flatnonzero((sums.weight <= _TINY_SHARE) & (shares > _NEARLY_ALL))[:_MOST_FINDINGS]:
        rows = np.array(sums.first_rows[k][:_LISTED], int)
        rows = rows if origin.rows is None else origin.rows[rows]
        listed = ", ".join(map(str, rows)) + (", ..." if sums.number[k] > len(rows) else "")
        findings += (
            f"{sums.number[k]} of {problem.count} rows ({listed}) hold {shares[k]:.1%} of the "
            f"variation of X's {origin.encoding.label(int(columns[k]))}. "
        )
    if findings:
        advice = (
            "They decide its coefficient, since this loss resists outliers in y only. Check those "
            "rows, or use FastMMRegressor"
        )
        options.warn(findings + advice, LeverageWarning)
