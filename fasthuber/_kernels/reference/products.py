"""Products with a block of X.

Where a `centre` is given, it is subtracted from the stored values alone. So it must be 0 for a
column that some row leaves out.
"""

from typing import Any

import numpy as np
import scipy.sparse as sp

from ..arrays import Array
from ..layouts import Matrix

_SYMMETRIC_COLUMNS = 32  # From here on, it pays to let BLAS compute only half of a Gram matrix.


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
    gram = np.empty((values.shape[1] + 1,) * 2)
    if sp.issparse(values) or values.shape[1] < _SYMMETRIC_COLUMNS:
        gram[:-1, :-1] = _weighted_product(values, s, values)
    else:
        added, removed = (
            values[rows] * np.sqrt(np.abs(s[rows]))[:, None] for rows in (s > 0, s < 0)
        )
        gram[:-1, :-1] = added.T @ added - removed.T @ removed
    gram[-1] = gram[:, -1] = np.append(values.T @ s, s.sum())
    return gram


def sandwich(X: Matrix, centre: Array, s: Array) -> Array:
    """`A.T @ diag(s) @ A`, about the centre. Callers may read only the upper triangle."""
    return _gram_with_ones(centred(X, centre), s)


def border(
    X: Matrix, centre: Array, s: Array, columns: Array, levels: Array
) -> tuple[Array, Array]:
    """Two blocks of `sandwich`, for X that has a factor.

    The first is that of `columns` and the intercept. The second holds the products of the
    `levels`, a row each, with those.
    """
    values = centred(X, centre)
    chosen, one_hots = values[:, columns], values[:, levels]
    cross = np.column_stack([_weighted_product(one_hots, s, chosen), one_hots.T @ s])
    return _gram_with_ones(chosen, s), cross


def sandwich_diagonal(X: Matrix, centre: Array, s: Array) -> Array:
    """The last column of `sandwich` and its diagonal, side by side."""
    values, moments = centred(X, centre), np.full((X.d + 1, 2), s.sum())
    moments[:-1, 0], moments[:-1, 1] = values.T @ s, _squares(values).T @ s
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


def projected_norms(X: Any, thetas: Array) -> Array:
    """The squared length of each row of `A @ thetas`, a product that is never held whole."""
    out = np.empty(X.n)
    for part in X.chunks(thetas.shape[1]):
        product = X[part].matmat(thetas)
        out[part] = np.einsum("ij,ij->i", product, product)
    return out


def presence(X: Any, s: Array) -> Array:
    """For each column of a sparse X, the weight of the rows that store it."""
    values = X.array()
    sums = np.bincount(values.indices, np.repeat(s, np.diff(values.indptr)), X.d)
    return sums.astype(np.float64, copy=False)
