"""The door: every X, y and weight vector is checked here before a kernel reads it."""

import mmap
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse as sp

from .._kernels import scan
from .._kernels.jit import Array
from .._kernels.rows import Csr, Dense
from .matrix import Matrix, frozen
from .options import warn
from .pool import Pool
from .sparse import as_csr
from .tables import as_floats, column_label, is_a

LARGEST = 1e100  # sums of squares of such values stay finite
DIFFERENT_INDEXES = "{} and {} have different indexes; their rows are matched by position"
MOST_COLUMNS = 2**31 - 1


class Data(NamedTuple):
    X: Matrix
    y: Array
    weights: Array | None  # None where all are 1


def as_data(X: Any, y: Any, weights: Any, pool: Pool, *, allow_no_weight: bool = False) -> Data:
    matrix = as_matrix(X, pool)
    if y is None:
        raise ValueError("fasthuber requires y to be passed, but the target y is None")
    targets = as_vector(y, "y", matrix.n)
    checked = None if weights is None else as_weights(weights, "sample_weight", matrix.n)
    if checked is not None and not allow_no_weight and not checked.any():
        raise ValueError("sample_weight is zero in every row")
    warn_of_indexes(X=X, y=y, sample_weight=weights)
    return Data(matrix, targets, checked)


def warn_of_indexes(**named: Any) -> None:
    indexed = {k: v.index for k, v in named.items() if is_a(v, "pandas", "DataFrame", "Series")}
    for name in list(indexed)[1:]:
        first = next(iter(indexed))
        if not indexed[name].equals(indexed[first]):
            warn(DIFFERENT_INDEXES.format(first, name))


def as_matrix(X: Any, pool: Pool) -> Matrix:
    values = X.sparse.to_coo() if _is_sparse_frame(X) else X
    if sp.issparse(values):
        _check_shape(values.shape)
        matrix = as_csr(values, _is_mapped(getattr(values, "data", None)), pool)
    else:
        matrix = _as_dense(values)
    parts = matrix.parts()
    for part, bad in zip(parts, pool.map(lambda p: _count_bad(matrix[p]), parts), strict=True):
        if bad:
            block = sp.coo_array(matrix[part].array())
            k = int(np.argmax(~(np.abs(block.data, dtype=np.float64) <= LARGEST)))
            where = f"row {part.start + block.row[k]}, {column_label(X, block.col[k])}"
            raise ValueError(_describe("X", block.data[k], where))
    return matrix


def as_vector(value: Any, name: str, length: int | None, per: str = "row") -> Array:
    """Finite float64 values, one for each row or column of X."""
    if sp.issparse(value):
        raise TypeError(f"{name} must be dense, not a sparse matrix")
    vector = as_floats(value, name)
    if vector.ndim == 2 and vector.shape[1] == 1:
        vector = vector[:, 0]
    if vector.ndim != 1:
        raise ValueError(f"{name} must be 1-D or a single column, got shape {vector.shape}")
    if length is not None and len(vector) != length:
        raise ValueError(f"{name} has {len(vector)} values, but X has {length} {per}s")
    if not len(vector):
        raise ValueError(f"{name} is empty")
    vector = frozen(np.require(vector, np.float64, ["C", "A"]))
    if not (vector.min() >= -LARGEST and vector.max() <= LARGEST):
        k = int(np.argmax(~(np.abs(vector) <= LARGEST)))
        raise ValueError(_describe(name, vector[k], f"{per} {k}"))
    return vector


def as_weights(value: Any, name: str, length: int | None) -> Array:
    if length is not None and isinstance(value, int | float | np.number):
        value = np.full(length, value)
    weights = as_vector(value, name, length)
    if weights.min() < 0:
        k = int(np.argmax(weights < 0))
        raise ValueError(f"{name} is negative ({weights[k]:g}) at row {k}")
    return weights


def _describe(name: str, value: float, where: str) -> str:
    if np.isfinite(value):
        return f"{name} contains {value:g} at {where}; the largest size allowed is {LARGEST:g}"
    return f"{name} contains {'NaN' if np.isnan(value) else 'infinity'} at {where}"


def _check_shape(shape: tuple[int, ...]) -> None:
    if len(shape) != 2:
        raise ValueError(
            f"X must be 2-D, got shape {shape}. Reshape your data: X.reshape(-1, 1) is one "
            "column, and X.reshape(1, -1) is one row"
        )
    for size, what in zip(shape, ("rows: 0 sample(s)", "columns: 0 feature(s)"), strict=True):
        if size == 0:
            raise ValueError(f"X has no {what} (shape={shape}) while a minimum of 1 is required.")
    if shape[1] > MOST_COLUMNS:
        raise ValueError(f"X has {shape[1]} columns; the most allowed is {MOST_COLUMNS}")


def _is_sparse_frame(X: Any) -> bool:
    return (
        is_a(X, "pandas", "DataFrame")
        and X.shape[1] > 0
        and all(
            is_a(dtype, "pandas", "SparseDtype") and dtype.fill_value == 0 for dtype in X.dtypes
        )
    )


def _is_mapped(array: Any) -> bool:
    while isinstance(array, np.ndarray):
        array = array.base
    return isinstance(array, mmap.mmap)


def _as_dense(X: Any) -> Matrix:
    # Kernels read integers as they are, so a file of them needn't be loaded to be converted.
    as_is = type(X) is np.memmap and X.dtype.kind in "iu" and X.dtype.isnative
    array = X if as_is else as_floats(X, "X")
    _check_shape(array.shape)
    mapped = _is_mapped(array)
    has_runs = array.itemsize in array.strides and all(
        stride > 0 and stride % array.itemsize == 0 for stride in array.strides
    )
    if not (array.flags.aligned and (array.flags.forc or has_runs)):
        array, mapped = np.array(array, order="C"), False
    return Matrix.of_array(array, mapped)


def _count_bad(block: Matrix) -> int:
    rows = block.rows
    if isinstance(rows, Csr):
        return scan.count_beyond(rows.data[int(rows.indptr[0]) :], 0, block.stored, 1, LARGEST)
    width, runs = (block.d, block.n) if isinstance(rows, Dense) else (block.n, block.d)
    if rows.stride == width:
        width, runs = width * runs, 1
    return scan.count_beyond(rows.data, rows.stride, width, runs, LARGEST)
