"""Columns whose variation lies in a tiny share of the rows, as after a slip of units.

The fit has found a bound on each column's values. Only a column where that is far beyond its
typical values is looked at again: first in a sample, and then in all rows.
"""

from typing import Any, NamedTuple

import numpy as np

from .._data import options
from .._data.blocks import Block
from .._kernels.arrays import Array
from .._solvers.problem import Problem

# A value is far out at this many times the 95th percentile of its column's deviations. A long tail
# raises that limit.
_FAR = 30
_SAMPLE_ROWS = 400  # This many rows give that percentile to about 10%.
_TAIL = 0.95
# A warning needs the far values to lie in at most this share of the rows. More would be a group of
# their own.
_TINY_SHARE = 0.05
# They must also hold this share of the column's variation, and so decide its coefficient.
_NEARLY_ALL = 0.9
_LISTED = 5  # A finding lists at most this many rows.


@options.public
class LeverageWarning(UserWarning):
    """A few rows hold nearly all of a column's variation, and so decide its coefficient."""


class Finding(NamedTuple):
    column: int
    number: int  # the number of such rows
    rows: list[int]  # the first of them
    share: float  # the share of the variation


def _count_far(block: Block, _: Any, columns: Array, middles: Array, limits: Array) -> Array:
    values = np.ascontiguousarray(block.X.columns(columns).toarray().T)
    return 1 * (np.maximum(values.max(axis=1) - middles, middles - values.min(axis=1)) > limits)


def _far_rows(block: Block, _: Any, columns: Array, middles: Array, limits: Array) -> Any:
    sizes = np.abs(block.X.columns(columns).toarray() - middles) / limits
    far = (sizes > 1) & (block.weights > 0)[:, None]
    sums = [block.weights @ terms for terms in (far, far * sizes**2, sizes**2)]
    rows = tuple((np.flatnonzero(column)[:_LISTED] + block.start).tolist() for column in far.T)
    return np.array([*sums, far.sum(axis=0)]), rows


def find_leverage(problem: Problem) -> list[Finding]:
    beyond = problem.blocks.check()[problem.dense_columns] - np.abs(problem.column_medians)
    columns = np.flatnonzero(
        (problem.column_deviations > 0) & (beyond > 2 * _FAR * problem.column_deviations)
    )
    if not len(columns):
        return []
    values = problem.blocks.sample(_SAMPLE_ROWS).X.columns(problem.dense_columns[columns]).toarray()
    values = np.sort(values.T.astype(np.float64))
    middles = values[:, values.shape[1] // 2]
    sizes = np.sort(np.abs(values - middles[:, None]))
    median = sizes[:, sizes.shape[1] // 2]
    tail = sizes[:, int((sizes.shape[1] - 1) * _TAIL)]
    limits = tail * np.maximum(_FAR, np.square(tail / np.where(median > 0, median, np.inf)))
    kept = (median > 0) & (beyond[columns] > limits)
    if kept.any():
        arguments = problem.dense_columns[columns[kept]], middles[kept], limits[kept]
        kept[kept] = problem.sum(_count_far, *arguments) > 0
    if not kept.any():
        return []
    columns = problem.dense_columns[columns[kept]]
    (weight, far, whole, counts), rows = problem.sum(
        _far_rows, columns, middles[kept], limits[kept]
    )
    found = np.flatnonzero((weight <= _TINY_SHARE) & (far > _NEARLY_ALL * whole))
    return [
        Finding(int(columns[k]), int(counts[k]), rows[k][:_LISTED], far[k] / whole[k])
        for k in found
    ]
