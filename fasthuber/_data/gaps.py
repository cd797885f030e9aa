"""Find the rows that have gaps (missing values), or fill the gaps so that those rows can stay.

A gap in a numeric column is filled with the column's weighted mean, and a 0/1 indicator column
marks it. A gap in a categorical column becomes one more level. Below, `numbers` holds the numeric
columns with NaN for a gap, and `codes` the categorical ones with −1 for a gap.
"""

import tempfile
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import scipy.sparse as sp

from .._kernels.arrays import Array
from .design import BLOCK_VALUES
from .encoding import Encoding
from .frames import column_label
from .layouts.dense import is_mapped
from .table import SplitTable

INDICATOR_NEEDS = 'missing="indicator" needs a frame or a dense array in memory, given to fit: '
INDICATOR_NEEDS += 'for {}, use missing="drop", or fill the gaps and add their indicators yourself'


def rows_with_gaps(numbers: Any, codes: Array) -> Array:
    """Mark the rows of X that have a gap."""
    missing = np.zeros(len(codes), bool)
    for column in codes.T:
        missing |= column < 0
    if not sp.issparse(numbers):
        # Only a NaN makes a sum of squares NaN. On short rows, `max` is several times slower.
        return missing | np.isnan(np.einsum("ij,ij->i", numbers, numbers))
    for start in range(0, numbers.nnz, BLOCK_VALUES):
        places = start + np.flatnonzero(np.isnan(numbers.data[start : start + BLOCK_VALUES]))
        missing[
            np.searchsorted(numbers.indptr, places.astype(numbers.indptr.dtype), "right") - 1
        ] = True
    return missing


def lies_in_file(numbers: Any) -> bool:
    return is_mapped(numbers.data if sp.issparse(numbers) else numbers)


def kept_rows(numbers: Any, kept: Array) -> Any:
    """Copy some rows. Those of a memory map go to a temporary file, which is mapped in turn."""
    if not (lies_in_file(numbers) and len(kept) and numbers.size):
        return numbers[kept]
    parts = np.array_split(kept, min(numbers.size // BLOCK_VALUES + 1, len(kept)))

    def spilled(piece_of: Callable[[Array], Array], dtype: Any) -> Array:
        with tempfile.TemporaryFile() as file:
            for part in parts:
                file.write(np.ascontiguousarray(piece_of(part), dtype).tobytes())
            file.write(bytes(8))  # An empty file can't be mapped.
            file.flush()
            return np.memmap(file, dtype, "r")[: -8 // np.dtype(dtype).itemsize]

    if not sp.issparse(numbers):
        return spilled(lambda part: numbers[part], numbers.dtype).reshape(len(kept), -1)
    data = spilled(lambda part: numbers[part].data, numbers.dtype)
    indices = spilled(lambda part: numbers[part].indices, numbers.indices.dtype)
    indptr = np.append(0, np.diff(numbers.indptr)[kept].cumsum()).astype(numbers.indptr.dtype)
    return sp.csr_array((data, indices, indptr), (len(kept), numbers.shape[1]))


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
