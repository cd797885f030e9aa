"""Check X, y and the weights. Every value passes these checks before a kernel relies on it."""

from itertools import combinations
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse as sp

from .._kernels.arrays import Array, frozen
from .._kernels.backend import is_small_job, should_compile
from .design import Design
from .encoding import Encoding
from .layouts import dense_design, sparse_design
from .pool import Pool
from .table import as_floats, as_table, index_of

LARGEST = 1e100  # No value may be larger, so that sums of squares stay finite.
REORDERED_INDEX = (
    "{0} and {1} have the same index labels in different orders, so it is unclear which rows "
    "belong together. To match them by label, reindex {1}; by position, call its to_numpy method"
)


class Data(NamedTuple):
    X: Design
    y: Array
    weights: Array | None  # None where all are 1

    def on(self, compiled: bool) -> "Data":
        return Data(self.X.on(compiled), self.y, self.weights)

    def take(self, rows: Array) -> "Data":
        weights = None if self.weights is None else frozen(self.weights[rows])
        return Data(self.X.take(rows), frozen(self.y[rows]), weights)


class Origin(NamedTuple):
    """Records where a design matrix's values came from, so that errors can point at them."""

    encoding: Encoding
    rows: Array | None = None  # the original numbers of the rows kept, if some were dropped
    hint: str = ""  # advice for missing values
    gaps: str = ""  # which column lacks the most values, if most rows were dropped

    def check(self, X: Design, pool: Pool) -> float:
        """Refuse values that aren't finite, or are too large. Returns the largest magnitude."""
        parts = X.parts()
        magnitudes = list(pool.map(lambda part: X[part].largest(), parts))
        for part, magnitude in zip(parts, magnitudes, strict=True):
            if not magnitude <= LARGEST:  # This form also catches NaN.
                block = sp.coo_array(X[part].array())
                k = int(np.argmax(~(np.abs(block.data, dtype=np.float64) <= LARGEST)))
                row = part.start + block.row[k]
                row = row if self.rows is None else self.rows[row]
                where = f"row {row}, {self.encoding.label(block.col[k])}"
                raise ValueError(describe("X", block.data[k], where, self.hint))
        return max(magnitudes)


def as_data(X: Any, y: Any, weights: Any, pool: Pool) -> Data:
    """Convert purely numeric input, and check it at once. Estimators use `reader.py` instead."""
    matrix = as_matrix(X, pool)
    targets = as_targets(y, matrix.n)
    checked = None if weights is None else as_weights(weights, "sample_weight", matrix.n)
    if checked is not None and not checked.any():
        raise ValueError("sample_weight is zero in every row")
    check_indexes(X=X, y=y, sample_weight=weights)
    return Data(matrix, targets, checked)


def check_indexes(**named: Any) -> None:
    """Refuse pandas objects with the same labels in different orders, as after sorting only one.

    Rows are otherwise matched by position, whatever their labels.
    """
    indexes = [(name, index_of(value)) for name, value in named.items()]
    indexes = [(name, index) for name, index in indexes if index is not None]
    for (first, one), (second, other) in combinations(indexes, 2):
        is_comparable = len(one) == len(other) and one.nlevels == other.nlevels
        if (
            is_comparable
            and not one.equals(other)
            and one.isin(other).all()
            and other.isin(one).all()
        ):
            raise ValueError(REORDERED_INDEX.format(first, second))


def as_matrix(X: Any, pool: Pool) -> Design:
    table = as_table(X)
    matrix = as_design(table.split().numbers, pool)
    Origin(Encoding(matrix.d, table.names, {})).check(matrix, pool)
    return matrix.on(should_compile(not is_small_job(matrix.n, matrix.d, matrix.stored)))


def as_design(numbers: Any, pool: Pool) -> Design:
    """Wrap a dense or sparse matrix. Its structure is checked, and its values are not."""
    return sparse_design(numbers, pool) if sp.issparse(numbers) else dense_design(numbers)


def as_column(value: Any, name: str, length: int | None, per: str = "row") -> Array:
    """Convert to a float64 vector with a value `per` row or column of X. Values aren't checked."""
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
    return frozen(np.require(vector, np.float64, ["C", "A"]))


def check_values(vector: Array, name: str, per: str = "row", hint: str = "") -> Array:
    if not (vector.min() >= -LARGEST and vector.max() <= LARGEST):
        k = int(np.argmax(~(np.abs(vector) <= LARGEST)))
        raise ValueError(describe(name, vector[k], f"{per} {k}", hint))
    return vector


def as_vector(value: Any, name: str, length: int | None, per: str = "row") -> Array:
    return check_values(as_column(value, name, length, per), name, per)


def require_targets(y: Any) -> Any:
    if y is None:
        raise ValueError("fasthuber requires y to be passed, but the target y is None")
    return y


def as_targets(y: Any, length: int) -> Array:
    return as_vector(require_targets(y), "y", length)


def as_weights(value: Any, name: str, length: int | None) -> Array:
    if length is not None and isinstance(value, int | float | np.number):
        value = np.full(length, value)
    weights = as_vector(value, name, length)
    if weights.min() < 0:
        k = int(np.argmax(weights < 0))
        raise ValueError(f"{name} is negative ({weights[k]:g}) at row {k}")
    return weights


def describe(name: str, value: float, where: str, hint: str = "") -> str:
    """Write the error message for a value that is too large, infinite or NaN."""
    if np.isfinite(value):
        return f"{name} contains {value:g} at {where}; the largest size allowed is {LARGEST:g}"
    if np.isnan(value):
        return f"{name} contains NaN at {where}{hint}"
    return f"{name} contains infinity at {where}"
