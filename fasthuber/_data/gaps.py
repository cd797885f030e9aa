"""Find the rows that have gaps (missing values), or fill the gaps so that those rows can stay.

A gap in a numeric column is filled with the column's weighted mean, and a 0/1 indicator column
marks it. A gap in a categorical column becomes one more level. Below, `numbers` holds the numeric
columns with NaN for a gap, and `codes` the categorical ones with −1 for a gap.
"""

from dataclasses import replace
from typing import Any

import numpy as np
import scipy.sparse as sp

from .._kernels.arrays import Array
from .encoding import Encoding
from .frames import column_label
from .layouts.dense import is_mapped
from .table import SplitTable

INDICATOR_NEEDS = 'missing="indicator" needs a frame or a dense array in memory, given to fit: '
INDICATOR_NEEDS += 'for {}, use missing="drop", or fill the gaps and add their indicators yourself'


def complete_rows(numbers: Any, codes: Array, targets: Array) -> Array | None:
    """Return the indices of the rows that have no gap, or None if no row has one."""
    missing: Any = np.isnan(targets)
    for column in codes.T:
        missing |= column < 0
    if sp.issparse(numbers):
        places = np.flatnonzero(np.isnan(numbers.data))
        missing[np.searchsorted(numbers.indptr, places, "right") - 1] = True
    else:  # Only a NaN makes a sum of squares NaN. On short rows, `max` is several times slower.
        missing |= np.isnan(np.einsum("ij,ij->i", numbers, numbers))
    return np.flatnonzero(~missing) if missing.any() else None


def most_gaps(numbers: Any, codes: Array, targets: Array, encoding: Encoding) -> str:
    """Write a remark, for an error, on the column of X or y that lacks the most values."""
    counts = np.zeros(encoding.width, int)
    factors = list(encoding.levels)
    counts[factors] = (codes < 0).sum(axis=0)
    if sp.issparse(numbers):
        numeric_counts = np.bincount(
            numbers.indices[np.isnan(numbers.data)], minlength=numbers.shape[1]
        )
    else:
        numeric_counts = np.isnan(numbers).sum(axis=0)
    counts[np.delete(np.arange(encoding.width), factors)] = numeric_counts
    j = int(counts.argmax())
    in_y = int(np.isnan(targets).sum())
    name = "y" if in_y > counts[j] else f"X's {column_label(encoding.names, j)}"
    return f" ({name} is missing in {max(in_y, counts[j])} of {len(targets)} rows)"


def with_indicators(encoding: Encoding, split: SplitTable, weights: Array) -> Encoding:
    """Add the columns' means to an encoding, and a coefficient for each column that has gaps.

    In numeric columns, only the rows of positive weight count.
    """
    numbers = split.numbers
    has_weight = weights > 0
    if sp.issparse(numbers) or is_mapped(numbers):
        raise ValueError(INDICATOR_NEEDS.format("sparse data or a memory map"))
    means, gaps = np.zeros(numbers.shape[1]), []
    for k, (j, column) in enumerate(zip(encoding.numeric, numbers.T, strict=True)):
        known = np.isfinite(column) & has_weight
        if known.any():
            means[k] = np.average(column[known].astype(np.float64), weights=weights[known])
        if (np.isnan(column) & has_weight).any():
            gaps.append(j)
    levels = {
        j: [*old, None] if (split.factors[j].codes < 0).any() else old
        for j, old in encoding.levels.items()
    }
    return replace(encoding, levels=levels, means=means, gaps=tuple(gaps))


def filled(numbers: Any, encoding: Encoding) -> tuple[Array, dict[int, Array]]:
    """Fill the gaps with the encoding's means, and insert each indicator after its column.

    The second result has, for each column with gaps but no indicator, a mask of those gaps.
    """
    if sp.issparse(numbers):
        raise ValueError(INDICATOR_NEEDS.format("sparse data"))
    is_gap = np.isnan(numbers)
    positions = np.array(encoding.numeric, int)
    if not (encoding.gaps or is_gap.any()):
        return numbers, {}
    has_indicator = np.isin(positions, encoding.gaps)
    unseen = {
        int(positions[k]): is_gap[:, k] for k in np.flatnonzero(is_gap.any(axis=0) & ~has_indicator)
    }
    numbers = np.where(is_gap, np.asarray(encoding.means), numbers)
    places = np.flatnonzero(has_indicator) + 1
    return np.insert(numbers, places, is_gap[:, has_indicator], axis=1), unseen
