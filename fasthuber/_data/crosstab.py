"""Build sparse, weighted contingency tables for pairs of factors that have many levels.

A factor is a categorical column. A cell is a pair of levels from two factors, and holds the total
weight of the rows that have both. The cells are the off-diagonal entries of the weighted Gram
matrix of the factors' dummy (0/1) columns.
"""

from typing import Any, NamedTuple

import numpy as np
import scipy.sparse as sp

from .._kernels.arrays import Array
from .blocks import Block, Shape

# The dummies of a small factor are treated as numeric columns, whose dense products are quicker.
_MOST_SMALL_LEVELS = 256  # A small factor has at most this many levels.
# A small factor's table against the largest factor has at most this many cells for each row of X.
_CELLS_PER_ROW = 2
# However few the rows, a small factor's table may have this many cells. Their products take about
# 2 ms, which is less than the Python calls of a sparse solve.
_CHEAP_CELLS = 1 << 18


def large_factors(shape: Shape) -> list[range]:
    """List the largest factor, and the others that aren't small, by falling number of levels."""
    ordered = sorted(shape.factors, key=len, reverse=True)
    cells = max(_CELLS_PER_ROW * shape.n, _CHEAP_CELLS)
    return ordered[:1] + [
        f for f in ordered[1:] if len(f) > min(cells / len(ordered[0]), _MOST_SMALL_LEVELS)
    ]


class Cells(NamedTuple):
    """The cells of a sparse table that a block's rows fall in. They never change during a fit."""

    of_rows: list[Array]  # `[k][i]` is the cell of row `i` for the `k`-th pair of factors.
    # The other fields give the table's structure in CSR form, and its number of columns.
    indices: Array
    indptr: Array
    width: int

    def table(self, weights: Array) -> Any:
        """Add up the rows' weights in each cell, as a CSR matrix."""
        sums = sum(np.bincount(cells, weights, len(self.indices)) for cells in self.of_rows)
        return sp.csr_array((sums, self.indices, self.indptr), (len(self.indptr) - 1, self.width))


def find_cells(block: Block, factors: list[range]) -> tuple[None, Cells]:
    """Find the cells that each of a block's rows falls in.

    The table's rows are the levels of all the factors. Its columns are those of all but the first.
    """
    codes = block.X.codes()
    starts = np.cumsum([0, *map(len, factors)])
    height, width = int(starts[-1]), int(starts[-1] - starts[1])
    # For each factor, find where each row's level lies among the table's rows.
    places = [
        codes[:, block.X.factors.index(factor)].astype(np.int64) + (start - factor.start)
        for factor, start in zip(factors, starts, strict=False)
    ]
    # A key is a cell's position in the flattened table, so sorted keys are in CSR order.
    index_type = np.int32 if len(codes) * len(factors) ** 2 < 2**32 else np.int64
    of_rows: list[Array] = []
    indices, lengths, count = [], np.zeros(height, np.int64), 0
    for k, first in enumerate(places[:-1]):
        keys = [first * width + (second - starts[1]) for second in places[k + 1 :]]
        cells, inverse = np.unique(np.concatenate(keys), return_inverse=True)
        of_rows.extend((inverse + count).astype(index_type).reshape(len(keys), -1))
        indices.append((cells % width).astype(index_type))
        lengths += np.bincount(cells // width, minlength=height)
        count += len(cells)
    indptr = np.append(0, np.cumsum(lengths)).astype(index_type)
    return None, Cells(of_rows, np.concatenate(indices), indptr, width)


def sum_of_tables(tables: list[Any]) -> Any:
    """Add up sparse tables by halves, since each addition copies all the cells so far."""
    if len(tables) < 2:
        return tables[0]
    half = len(tables) // 2
    return sum_of_tables(tables[:half]) + sum_of_tables(tables[half:])
