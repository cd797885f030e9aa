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


class Finding(NamedTuple):
    column: int
    number: int  # the number of such rows
    rows: list[int]  # the first of them
    share: float  # the share of the variation


def _has_far_value(block: Block, columns: Array, medians: Array, limits: Array) -> Array:
    """Return 1 for each column that has a far value in this block, and 0 for the others."""
    values = block.X.transposed_columns(columns)
    largest = np.maximum(values.max(axis=1) - medians, medians - values.min(axis=1))
    return (largest > limits).astype(int)


def _far_rows(
    block: Block, columns: Array, medians: Array, limits: Array
) -> tuple[Array, tuple[list[int], ...]]:
    """Return four sums for each column, and the numbers of its first far rows.

    The sums are the far rows' weight, their variation, all rows' variation, and the far rows'
    count.
    """
    deviations = np.abs(block.X.columns(columns).toarray() - medians) / limits
    far = (deviations > 1) & (block.weights > 0)[:, None]
    sums = [block.weights @ terms for terms in (far, far * deviations**2, deviations**2)]
    rows = tuple((np.flatnonzero(column)[:_LISTED] + block.start).tolist() for column in far.T)
    return np.array([*sums, far.sum(axis=0)]), rows


def _find_leverage(problem: Problem) -> list[Finding]:
    """Return a finding for each column whose variation lies in a few far rows."""
    # Screen the columns by the bound on their values, which costs no pass. Here twice the median
    # deviation stands in for the tail, which is three times that in a normal column.
    beyond = problem.blocks.check()[problem.dense_columns] - np.abs(problem.column_medians)
    columns = np.flatnonzero(
        (problem.column_deviations > 0) & (beyond > 2 * _FAR * problem.column_deviations)
    )
    if not len(columns):
        return []
    # Estimate from a sample at what deviation a value is far out.
    sample = problem.blocks.sample(_SAMPLE_ROWS).X
    values = np.sort(sample.transposed_columns(problem.dense_columns[columns]).astype(np.float64))
    medians = values[:, values.shape[1] // 2]
    deviations = np.sort(np.abs(values - medians[:, None]))
    median_deviation = deviations[:, deviations.shape[1] // 2]
    tail = deviations[:, int((deviations.shape[1] - 1) * _TAIL)]
    limits = tail * np.maximum(
        _FAR, np.square(tail / np.where(median_deviation > 0, median_deviation, np.inf))
    )
    kept = (median_deviation > 0) & (beyond[columns] > limits)
    if kept.any():
        arguments = problem.dense_columns[columns[kept]], medians[kept], limits[kept]
        blocks_with_far_values = problem.sum(_has_far_value, *arguments)
        kept[np.flatnonzero(kept)[blocks_with_far_values == 0]] = False
    if not kept.any():
        return []
    columns = problem.dense_columns[columns[kept]]
    # Weigh the far rows of the columns that have any.
    (weight, far, whole, counts), rows = problem.sum(
        _far_rows, columns, medians[kept], limits[kept]
    )
    found = np.flatnonzero((weight <= _TINY_SHARE) & (far > _NEARLY_ALL * whole))
    return [
        Finding(int(columns[k]), int(counts[k]), rows[k][:_LISTED], far[k] / whole[k])
        for k in found
    ]


def warn_of_leverage(problem: Problem) -> None:
    """Warn of the columns of X whose variation comes mostly from a few rows."""
    findings, origin = [], problem.origin
    for column, count, rows, share in _find_leverage(problem)[:_MOST_FINDINGS]:
        listed = ", ".join(str(row if origin.rows is None else origin.rows[row]) for row in rows)
        findings.append(
            f"{count} of {problem.count} rows ({listed}{', ...' if count > len(rows) else ''}) "
            f"hold {share:.1%} of the variation of X's {origin.encoding.label(column)}. "
        )
    if findings:
        advice = (
            "They decide its coefficient, since this loss resists outliers in y only. Check those "
            "rows, or use FastMMRegressor"
        )
        options.warn("".join(findings) + advice, LeverageWarning)
