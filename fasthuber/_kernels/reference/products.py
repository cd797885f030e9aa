"""Compute matrix products and weighted Gram matrices for a block of rows of X.

`A` stands for X with a last column of ones, for the intercept, and `s` for the rows' weights.

Where a `centre` is given, it is subtracted from the stored values alone. So it must be 0 for any
column that some row of a sparse X does not store.
"""

from typing import Any

import numpy as np
import scipy.sparse as sp

from ..arrays import Array
from ..layouts import Matrix

# With at least this many columns, it pays to let BLAS compute only half of a Gram matrix.
_SYMMETRIC_COLUMNS = 32


def centred(X: Matrix, centre: Array) -> Any:
    """`X − centre`, which stays sparse if X is."""
    values = X.operand
    if not sp.issparse(values):
        return values - centre
    data = values.data - centre[values.indices]
    return sp.csr_array((data, values.indices, values.indptr), shape=values.shape)


def matvec(X: Matrix, w: Array, b: float) -> Array:
    """`X @ w + b`."""
    return X.operand @ w + b


def rmatvec(X: Matrix, v: Array) -> Array:
    """`A.T @ v`."""
    return np.append(X.operand.T @ v, v.sum())


def normal_matvec(X: Matrix, s: Array, theta: Array) -> Array:
    """`A.T @ diag(s) @ A @ theta`."""
    return rmatvec(X, s * matvec(X, theta[:-1], theta[-1]))


def _weighted_product(left: Any, s: Array, right: Any) -> Array:
    """`left.T @ diag(s) @ right`, as a dense array."""
    if not sp.issparse(right):
        return left.T @ (s[:, None] * right)
    data = right.data * np.repeat(s, np.diff(right.indptr))
    return (left.T @ sp.csr_array((data, right.indices, right.indptr), right.shape)).toarray()


def _gram_with_ones(values: Any, s: Array) -> Array:
    """Return the weighted Gram matrix of `values` with a last column of ones."""
    gram = np.empty((values.shape[1] + 1,) * 2)
    if sp.issparse(values) or values.shape[1] < _SYMMETRIC_COLUMNS:
        gram[:-1, :-1] = _weighted_product(values, s, values)
    else:
        # BLAS uses the symmetry only in a product `B.T @ B`, so rows are scaled by the roots of
        # their weights. Negative weights, which take rows out of a sum, need a second product.
        added, removed = (
            values[rows] * np.sqrt(np.abs(s[rows]))[:, None] for rows in (s > 0, s < 0)
        )
        gram[:-1, :-1] = added.T @ added - removed.T @ removed
    gram[-1] = gram[:, -1] = np.append(values.T @ s, s.sum())
    return gram


def sandwich(X: Matrix, centre: Array, s: Array) -> Array:
    """Return `A.T @ diag(s) @ A` for the centred X.

    Callers must read only the upper triangle, since the compiled back end promises no more.
    """
    return _gram_with_ones(centred(X, centre), s)


def border(
    X: Matrix, centre: Array, s: Array, columns: Array, levels: Array
) -> tuple[Array, Array]:
    """Return two blocks of `sandwich`, for X that has categorical columns.

    The first is the Gram matrix of `columns` and the intercept. The second has a row for each of
    the one-hot columns `levels`, with its products with `columns` and the intercept.
    """
    values = centred(X, centre)
    chosen, one_hots = values[:, columns], values[:, levels]
    cross = np.column_stack([_weighted_product(one_hots, s, chosen), one_hots.T @ s])
    return _gram_with_ones(chosen, s), cross


def table_gram(table: Array) -> Array:
    """Return `table.T @ table`, for a dense array that may be mostly zeros.

    As with `sandwich`, callers must read only the upper triangle.
    """
    return table.T @ table


def sandwich_diagonal(X: Matrix, centre: Array, s: Array) -> Array:
    """The last column of `sandwich` and its diagonal, side by side."""
    values = centred(X, centre)
    moments = np.full((X.d + 1, 2), s.sum())  # The intercept's row keeps this value.
    moments[:-1, 0] = values.T @ s
    moments[:-1, 1] = _squares(values).T @ s
    return moments


def _squares(values: Any) -> Any:
    if not sp.issparse(values):
        return np.square(values, dtype=np.float64)
    data = np.square(values.data, dtype=np.float64)
    return sp.csr_array((data, values.indices, values.indptr), shape=values.shape)


def squared_norms(X: Matrix, centre: Array | None = None, scales: Array | None = None) -> Array:
    """For each row, `Σⱼ scalesⱼ · (xⱼ − centreⱼ)²`. By default that is `‖x‖²`."""
    squares = _squares(X.operand if centre is None else centred(X, centre))
    return squares @ (np.ones(X.d) if scales is None else scales[: X.d])


def presence(X: Any, s: Array) -> Array:
    """For each column of a sparse X, the weight of the rows that store it."""
    values = X.array()
    sums = np.bincount(values.indices, np.repeat(s, np.diff(values.indptr)), X.d)
    return sums.astype(np.float64, copy=False)


def mark_columns(indices: Array, marks: Array) -> None:
    marks[indices] = True


def renumber(indices: Array, ranks: Array, out: Array) -> None:
    """Write the columns' new numbers to `out`, from the table of `ranks_of`."""
    words, earlier = ranks[indices >> 5], (np.uint64(1) << (indices & 31)) - np.uint64(1)
    out[:] = (words >> 32) + np.bitwise_count(words & earlier)
