"""Missing values: which rows have them, and the indicators that keep such rows."""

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
    """Their numbers, or None if all are."""
    missing: Any = np.isnan(targets)
    for column in codes.T:
        missing |= column < 0
    if sp.issparse(numbers):
        places = np.flatnonzero(np.isnan(numbers.data))
        missing[np.searchsorted(numbers.indptr, places, "right") - 1] = True
    elif numbers.size:
        missing |= np.isnan(numbers.max(axis=1))
    return np.flatnonzero(~missing) if missing.any() else None


def most_gaps(numbers: Any, codes: Array, targets: Array, encoding: Encoding) -> str:
    """A remark on the column that lacks the most values."""
    counts, factors = np.zeros(encoding.width, int), list(encoding.levels)
    counts[factors] = (codes < 0).sum(axis=0)
    if sp.issparse(numbers):
        own = np.bincount(numbers.indices[np.isnan(numbers.data)], minlength=numbers.shape[1])
    else:
        own = np.isnan(numbers).sum(axis=0)
    counts[np.delete(np.arange(encoding.width), factors)] = own
    j, in_y = int(counts.argmax()), int(np.isnan(targets).sum())
    name = "y" if in_y > counts[j] else f"X's {column_label(encoding.names, j)}"
    return f" ({name} is missing in {max(in_y, counts[j])} of {len(targets)} rows)"


def with_indicators(encoding: Encoding, split: SplitTable, weights: Array) -> Encoding:
    """The encoding that also has a coefficient for each column's gaps in rows that have weight."""
    numbers, live = split.numbers, weights > 0
    if sp.issparse(numbers) or is_mapped(numbers):
        raise ValueError(INDICATOR_NEEDS.format("sparse data or a memory map"))
    means, gaps = np.zeros(numbers.shape[1]), []
    for k, (j, column) in enumerate(zip(encoding.numeric, numbers.T, strict=True)):
        known = np.isfinite(column) & live
        if known.any():
            means[k] = np.average(column[known].astype(np.float64), weights=weights[known])
        if (np.isnan(column) & live).any():
            gaps.append(j)
    levels = {
        j: [*own, None] if (split.factors[j].codes < 0).any() else own
        for j, own in encoding.levels.items()
    }
    return replace(encoding, levels=levels, means=means, gaps=tuple(gaps))


def filled(numbers: Any, encoding: Encoding) -> tuple[Array, dict[int, Array]]:
    """The numbers with means in their gaps, and each indicator after its column. It also returns
    a mask of the rows of each column that has gaps but no indicator.
    """
    if sp.issparse(numbers):
        raise ValueError(INDICATOR_NEEDS.format("sparse data"))
    is_gap, positions = np.isnan(numbers), np.array(encoding.numeric, int)
    if not (encoding.gaps or is_gap.any()):
        return numbers, {}
    has_indicator = np.isin(positions, encoding.gaps)
    unseen = {
        int(positions[k]): is_gap[:, k] for k in np.flatnonzero(is_gap.any(axis=0) & ~has_indicator)
    }
    numbers = np.where(is_gap, np.asarray(encoding.means), numbers)
    return np.insert(
        numbers, np.flatnonzero(has_indicator) + 1, is_gap[:, has_indicator], axis=1
    ), unseen
