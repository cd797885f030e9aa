"""Looks at plain arrays, before any kernel trusts them as rows."""

import numpy as np

from .intrinsics import bits_float, float_bits
from .jit import Array, at, kernel

SORTED, UNSORTED, OUT_OF_RANGE = 0, 1, 2


@kernel
def largest_size(data: Array, stride: int, width: int, runs: int) -> float:
    """The largest magnitude, or NaN, in `runs` runs of values that start `stride` apart."""
    most = np.int64(0)
    for run in range(runs):
        for k in range(width):
            most = max(most, float_bits(abs(np.float64(data[at(run * stride + k)]))))
    return bits_float(most)


@kernel
def index_order(indices: Array, indptr: Array, width: int) -> int:
    """Classify unsigned `indices`, given a sound `indptr`."""
    first, last = np.int64(indptr[0]), np.int64(indptr[-1])
    if first == last:
        return SORTED
    largest, falls = indices[at(first)], 0
    for k in range(last - first - 1):
        after = indices[at(first + k + 1)]
        largest = max(largest, after)
        falls += after <= indices[at(first + k)]
    if largest >= at(width):
        return OUT_OF_RANGE
    for i in range(len(indptr) - 1):  # a fall from one row to the next is in order
        start = np.int64(indptr[i])
        if first < start < np.int64(indptr[i + 1]):
            falls -= indices[at(start)] <= indices[at(start - 1)]
    return UNSORTED if falls else SORTED


@kernel
def has_duplicates(indices: Array, indptr: Array, last_row: Array) -> bool:
    """Whether a row names a column twice. `last_row` is scratch: -1 for each column."""
    for i in range(len(indptr) - 1):
        for k in range(indptr[i], indptr[i + 1]):
            if last_row[indices[k]] == i:
                return True
            last_row[indices[k]] = i
    return False


@kernel
def compress(X: Array, data: Array, indices: Array, indptr: Array) -> bool:
    """Fill in the CSR arrays of a dense matrix. Returns whether they always had room for a row."""
    count = 0
    for i in range(len(X)):
        if count + X.shape[1] > len(data):
            return False
        for j in range(X.shape[1]):
            data[at(count)] = x = X[at(i), at(j)]
            indices[at(count)] = j
            count += x != 0.0
        indptr[i + 1] = count
    return True
