"""Groups of rows that may share noise."""

from typing import Any, NamedTuple

import numpy as np

from .._data.frames import columns_of
from .._data.labels import as_labels
from .._data.reader import Rows
from .._kernels.arrays import Array

FEW = 20  # equal clusters; with fewer, errors come out too small


class Clustering(NamedTuple):
    codes: Array
    number: int  # of clusters that have weight
    effective: float  # as many equal clusters would be as informative

    @classmethod
    def of(cls, codes: Array, weights: Array) -> "Clustering":
        shares = np.bincount(codes, weights) / weights.sum()
        return cls(codes, int(np.count_nonzero(shares)), 1 / float(np.square(shares).sum()))

    def crossed(self, other: "Clustering", weights: Array) -> "Clustering":
        pairs = self.codes.astype(np.int64) * (int(other.codes.max()) + 1) + other.codes
        return Clustering.of(np.unique(pairs, return_inverse=True)[1], weights)


def read_groups(groups: Any, rows: Rows) -> list[Array]:
    """The codes of each of its one or two columns, for the rows that were kept."""
    columns = columns_of(groups, "groups")
    if len(columns) not in (1, 2):
        raise ValueError(f"groups must have one or two columns, got {len(columns)}")
    found = []
    for column in columns:
        codes = as_labels(column, "groups").codes
        if len(codes) != rows.total:
            raise ValueError(
                f"groups must have one label for each of {rows.total} rows, got {len(codes)}"
            )
        missing = rows.kept(np.arange(rows.total))[rows.kept(codes) < 0]
        if len(missing):
            raise ValueError(f"groups is missing at row {missing[0]}")
        found.append(rows.kept(codes))
    return found


def is_nested(inner: Array, outer: Array) -> bool:
    """Whether each code of `inner` occurs with only one of `outer`."""
    last = np.empty(int(inner.max()) + 1, outer.dtype)
    last[inner] = outer
    return bool((last[inner] == outer).all())
