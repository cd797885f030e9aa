"""Read each column of a pandas, polars or Arrow frame as numbers or as category labels.

Frames and series here are narwhals' wrappers, which give all those libraries one interface. A
factor is a categorical column, and its levels are its distinct labels.
"""

import re
from collections.abc import Collection, Sequence
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
import scipy.sparse as sp

from .._kernels.arrays import Array
from .arrays import ENCODE_HINT, TIME_HINT, float_array, is_missing
from .labels import Labels, as_labels

# This matches text that can't be a number: it starts with a letter, but not with "nan", "inf" or
# the "b'" that `str` puts before bytes.
_WORD = re.compile(r"(?!nan|inf|b')[^\W\d]", re.IGNORECASE)
_TEXT = (nw.String, nw.Binary)
# NumPy converts these types itself. On a small table, narwhals' cast would take most of the time.
_NEEDS_NO_CAST = (nw.Float64, nw.Float32, nw.Int64, nw.Int32)
_CATEGORIES = (nw.Categorical, nw.Enum)
# Up to this many numeric columns, filling a row-major array is quicker than transposing it later.
_MOST_COLUMNS_BY_ROWS = 7


def column_label(names: Sequence[Any] | None, j: int) -> str:
    return f"column {j}" if names is None else f"column {names[j]!r}"


def _holds_objects(series: Any) -> bool:
    """Whether it is a pandas column of objects, whose type narwhals guesses from a few cells."""
    return getattr(series.to_native(), "dtype", None) is np.dtype(object)


def _arrow_numbers(series: Any) -> Array | None:
    """Convert Arrow's integers and decimals of any size to floats, or else return None."""
    arrow, native = nw.dependencies.get_pyarrow(), series.to_native()
    kind = getattr(getattr(native, "dtype", None), "pyarrow_dtype", None)
    if series.implementation.is_pyarrow():
        kind = native.type
    elif kind is not None:
        native = native.array.__arrow_array__()
    if kind is None or not (arrow.types.is_integer(kind) or arrow.types.is_decimal(kind)):
        return None
    return native.cast(arrow.float64(), safe=False).to_numpy()


def as_numbers(series: Any, column_name: str) -> Array:
    """Convert a series to floats, with NaN for missing values. Errors call it `column_name`."""
    dtype = series.dtype
    if dtype not in (nw.Float64, nw.Float32) and (values := _arrow_numbers(series)) is not None:
        return values
    if dtype.is_numeric() or dtype == nw.Boolean:
        values = (series if dtype in _NEEDS_NO_CAST else series.cast(nw.Float64)).to_numpy()
        return np.asarray(values, np.float32 if dtype == nw.Float32 else np.float64)
    is_untyped = _holds_objects(series) or (dtype == nw.Unknown and not _is_period(series))
    if is_untyped and series.implementation.is_pandas_like():
        return float_array(np.asarray(series.to_native()), column_name)
    if series.is_null().all():  # A library can't tell the type of a column that has no value.
        return np.full(len(series), np.nan)
    hint = TIME_HINT if dtype.is_temporal() or _is_period(series) else ENCODE_HINT
    raise ValueError(f"{column_name} is not numeric (dtype {dtype}): {hint}")


def _is_period(series: Any) -> bool:
    """Whether a series holds pandas' periods, which narwhals doesn't count as times."""
    return hasattr(getattr(series.to_native(), "dtype", None), "freq")


def _sparse_column(series: Any) -> Any:
    """Return the rows and values that a sparse pandas column stores, or None for another column."""
    array: Any = getattr(series.to_native(), "array", None)
    fill = getattr(array, "fill_value", None)
    if is_missing(fill) or fill != 0 or array.dtype.kind not in "biuf":
        return None
    return array.sp_index.indices, array.sp_values


def _is_text(series: Any, dtype: Any) -> bool:
    if dtype not in (*_TEXT, nw.Object) or not _holds_objects(series):
        return dtype in _TEXT
    return any(isinstance(item, str | bytes) for item in series.to_numpy())


def _refuse_numbers_as_text(labels: Labels, column_name: str) -> None:
    """Raise if over half of the labels present read as numbers: the column was likely misparsed."""

    def is_number(level: Any) -> bool:
        try:
            float(level.replace(",", "") if isinstance(level, str) else level)
        except ValueError:
            return False
        return True

    levels = labels.levels
    # The pattern rules out most text ten times faster than a failed call of `float` does.
    words = [*map(bool, map(_WORD.match, map(str, levels)))]
    if all(words):
        return
    numeric_levels = [
        not word and is_number(level) for word, level in zip(words, levels, strict=True)
    ]
    # A missing label's code, −1, picks the last entry.
    numeric = np.array([*numeric_levels, False])
    present = labels.codes >= 0
    if 2 * np.count_nonzero(numeric[labels.codes]) <= present.sum():
        return
    others = labels.codes[present & ~numeric[labels.codes]]
    aside = f" (but not {levels[others[0]]!r})" if len(others) else ""
    raise ValueError(
        f"{column_name} is text whose values mostly read as numbers{aside}. Convert it to "
        "numbers, or list it in categorical_features to give each value an effect of its own"
    )


def _sparse_numbers(numeric: list[Any], n: int) -> Any:
    """Join numeric columns into a CSR matrix of `n` rows.

    Each entry of `numeric` is a series, its name for errors, and what `_sparse_column` gave for it.
    """
    columns = []
    for series, column_name, stored in numeric:
        if stored is None:  # A dense column stores every row.
            stored = np.arange(n), as_numbers(series, column_name)
        columns.append(stored)
    rows, values = zip(*columns, strict=True)
    starts = np.cumsum([0, *map(len, rows)])
    arrays = np.concatenate(values, dtype=np.float64), np.concatenate(rows), starts
    return sp.csc_array(arrays, shape=(n, len(columns))).tocsr()


def split_frame(
    frame: Any,
    names: Sequence[Any] | None,
    name: str,
    listed: Collection[int],
    from_dtype: bool,
    declared: bool,
) -> tuple[Any, dict[int, Labels]]:
    """Split a frame into a matrix of its numeric columns, and the others' labels by position.

    The columns at the positions `listed` are categorical. With `from_dtype`, so are those of text
    or of categories. With `declared`, a categorical dtype fixes the levels and their order. The
    matrix is sparse if any numeric column is. Errors call the frame `name` and its columns `names`.
    """
    if not listed and set(frame.schema.values()) in ({nw.Float64}, {nw.Float32}):
        return float_array(frame.to_numpy(), name), {}  # This often makes no copy.
    factors, numeric = {}, []
    for j, series in enumerate(frame.iter_columns()):
        column_name, dtype = f"{name}'s {column_label(names, j)}", series.dtype
        if j in listed or (from_dtype and dtype in _CATEGORIES):
            factors[j] = as_labels(series, column_name, declared)
        elif from_dtype and _is_text(series, dtype):
            factors[j] = as_labels(series, column_name, declared)
            _refuse_numbers_as_text(factors[j], column_name)
        else:
            stored = _sparse_column(series) if dtype == nw.Unknown else None
            numeric.append((series, column_name, stored))
    if any(stored for *_, stored in numeric):
        return _sparse_numbers(numeric, len(frame)), factors
    # A design with factors stores its numbers in row-major order.
    by_rows = factors and len(numeric) <= _MOST_COLUMNS_BY_ROWS
    numbers = np.empty((len(frame), len(numeric)), order="C" if by_rows else "F")
    for j, (series, column_name, _) in enumerate(numeric):
        numbers[:, j] = as_numbers(series, column_name)
    return numbers, factors


def decoded(frame: Any) -> Any:
    """Replace each categorical column whose levels are numbers by those numbers."""
    for series in list(frame.iter_columns()):
        labels = as_labels(series, "X") if series.dtype in _CATEGORIES else None
        if labels and not any(isinstance(level, str | bytes) for level in labels.levels):
            # A missing label's code, −1, picks the last entry.
            values = np.array([*labels.levels, np.nan], np.float64)[labels.codes]
            frame = frame.with_columns(
                nw.new_series(series.name, values, backend=frame.implementation)
            )
    return frame
