"""Check X, y and the weights. Every value passes these checks before a kernel relies on it."""

from collections.abc import Mapping, Sequence
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse as sp

from .._kernels.arrays import Array, frozen
from . import options
from .design import Design
from .encoding import Encoding
from .labels import built_in
from .layouts import dense_design, sparse_design
from .pool import Pool
from .table import as_floats, index_of

LARGEST = 1e100  # No value may be larger, so that sums of squares stay finite.
_LISTED = 5  # A message lists at most this many names.
REORDERED_INDEX = (
    "{0} and {1} have the same index labels in different orders, so it is unclear which rows "
    "belong together. To match them by label, reindex {1}; by position, call its to_numpy method"
)


class Origin(NamedTuple):
    """Where the rows of a fit came from, so that results and errors can refer to the caller's."""

    encoding: Encoding
    total: int = 0  # the number of rows given
    dropped: int = 0  # the number of those that were left out for a gap
    rows: Array | None = None  # the caller's numbers of the others, if any were left out
    # Rows of a memory map that lack a target. They get no weight, which saves copying the others.
    void: Array = np.empty(0, np.intp)
    worst_gaps: str = ""  # a remark on the column with the most gaps, if most rows were left out
    hint: str = ""  # advice for missing values
    # By column: a mask of the rows whose level or gap the fit did not see, and the first such
    # value. Such a level has been read as its column's first, and such a gap as its mean.
    unseen: Mapping[int, tuple[Array, str]] = {}

    def kept(self, values: Array) -> Array:
        """From one value for each row that was given, select those of the rows that were kept."""
        return values if self.rows is None else values[self.rows]

    def spread(self, values: Array) -> Array:
        """Put values back among all the rows that were given, with NaN for the dropped ones."""
        if not self.dropped:
            return values
        out = np.full((self.total, *values.shape[1:]), np.nan)
        out[self.kept(np.arange(self.total))] = values
        out[self.void] = np.nan
        return out

    def check(self, X: Design | None, pool: Pool) -> float:
        """Refuse values that aren't finite, or are too large. Return the largest magnitude."""
        if X is None:  # All rows were dropped.
            return 0.0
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


def _listed(title: str, names: set[str]) -> str:
    if not names:
        return ""
    lines = [title, *(f"- {name}" for name in sorted(names)[:_LISTED])]
    if len(names) > _LISTED:
        lines.append("- ...")
    return "\n".join(lines) + "\n"


def check_names(model: str, fitted: Sequence[Any] | None, given: Sequence[Any] | None) -> None:
    """Compare the `given` names with the `fitted` ones. `model` names the fit in messages.

    The messages are those that scikit-learn expects. Names of any type are compared as text, since
    a Parquet file turns a year into that.
    """
    if fitted == given:
        return
    if not given:
        options.warn(
            f"X does not have valid feature names, but {model} was fitted with feature names"
        )
    elif not fitted:
        options.warn(f"X has feature names, but {model} was fitted without feature names")
    else:
        old, new = ([str(built_in(name)) for name in names] for names in (fitted, given))
        if old == new:
            return
        faults = _listed("Feature names unseen at fit time:", set(new) - set(old))
        faults += _listed("Feature names seen at fit time, yet now missing:", set(old) - set(new))
        if not faults:
            moved = {name for name, was in zip(new, old, strict=False) if name != was}
            faults = "Feature names must be in the same order as they were in fit.\n"
            faults += _listed("These are out of place:", moved)
        raise ValueError(
            f"The feature names should match those that were passed during fit.\n{faults}"
        )
