"""The columns of a frame, of any library, as numbers or as labels."""

import re
from collections.abc import Collection, Sequence
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
import scipy.sparse as sp

from .._kernels.arrays import Array
from .arrays import ENCODE_HINT, TIME_HINT, float_array
from .labels import Labels, as_labels

# A first letter that starts neither a number nor the text of bytes.
_WORD = re.compile(r"(?!nan|inf|b')[^\W\d]", re.IGNORECASE)
_TEXT = (nw.String, nw.Binary)
_PLAIN = (nw.Float64, nw.Float32, nw.Int64, nw.Int32)
_CATEGORIES = (nw.Categorical, nw.Enum)


def column_label(names: Sequence[Any] | None, j: int) -> str:
    return f"column {j}" if names is None else f"column {names[j]!r}"


def as_numbers(series: Any, label: str) -> Array:
    dtype = series.dtype
    if dtype.is_numeric() or dtype == nw.Boolean:
        plain = dtype in _PLAIN  # On a small table, narwhals' cast costs more than the values do.
        values = (series if plain else series.cast(nw.Float64)).to_numpy()
        return np.asarray(values, np.float32 if dtype == nw.Float32 else np.float64)
    if (
        dtype in (nw.Object, nw.Unknown)
        and not _is_period(series)
        and series.implementation.is_pandas_like()
    ):
        return float_array(np.asarray(series.to_native()), label)
    if series.is_null().all():  # A library can't tell the type of a column that has no value.
        return np.full(len(series), np.nan)
    hint = TIME_HINT if dtype.is_temporal() or _is_period(series) else ENCODE_HINT
    raise ValueError(f"{label} is not numeric (dtype {dtype}): {hint}")


def _is_period(series: Any) -> bool:
    return hasattr(getattr(series.to_native(), "dtype", None), "freq")


def _sparse_column(series: Any) -> Any:
    """The rows and values of a pandas column that leaves out its zeros, or else None."""
    array: Any = getattr(series.to_native(), "array", None) if series.dtype == nw.Unknown else None
    if getattr(array, "fill_value", None) != 0 or array.dtype.kind not in "biuf":
        return None
    return array.sp_index.indices, array.sp_values


def _is_text(series: Any) -> bool:
    if series.dtype != nw.Object:
        return series.dtype in _TEXT
    return any(isinstance(item, str | bytes) for item in series.to_numpy())


def _refuse_numbers_as_text(labels: Labels, label: str) -> None:
    def is_number(level: Any) -> bool:
        try:
            float(level.replace(",", "") if isinstance(level, str) else level)
        except ValueError:
            return False
        return True

    levels = labels.levels
    words = [*map(_WORD.match, map(str, levels))]  # Raising takes ten times as long.
    if all(words):
        return
    numeric = np.array(
        [*(not w and is_number(v) for w, v in zip(words, levels, strict=True)), False]
    )
    present = labels.codes >= 0
    if 2 * np.count_nonzero(numeric[labels.codes]) <= present.sum():
        return
    others = labels.codes[present & ~numeric[labels.codes]]
    but = f" (but not {levels[others[0]]!r})" if len(others) else ""
    raise ValueError(
        f"{label} is text whose values mostly read as numbers{but}. Convert it to numbers, or list "
        "it in categorical_features to give each value an effect of its own"
    )


def _sparse_numbers(numeric: list[Any], n: int) -> Any:
    columns = [stored or (np.arange(n), as_numbers(*dense)) for *dense, stored in numeric]
    rows, values = zip(*columns, strict=True)
    starts = np.cumsum([0, *map(len, rows)])
    arrays = np.concatenate(values, dtype=np.float64), np.concatenate(rows), starts
    return sp.csc_array(arrays, shape=(n, len(columns))).tocsr()


def split_frame(
    frame: Any,
    names: Sequence[Any],
    name: str,
    listed: Collection[int],
    from_dtype: bool,
    declared: bool,
) -> tuple[Any, dict[int, Labels]]:
    """Part a frame's columns as `Table.split` describes. `name` is the frame's own, for
    messages.
    """
    if not listed and set(frame.schema.values()) in ({nw.Float64}, {nw.Float32}):
        return float_array(frame.to_numpy(), name), {}  # This often makes no copy.
    factors, numeric = {}, []
    for j, series in enumerate(frame.iter_columns()):
        label = f"{name}'s {column_label(names, j)}"
        if j in listed or (from_dtype and series.dtype in _CATEGORIES):
            factors[j] = as_labels(series, label, declared)
        elif from_dtype and _is_text(series):
            factors[j] = as_labels(series, label, declared)
            _refuse_numbers_as_text(factors[j], label)
        else:
            numeric.append((series, label, _sparse_column(series)))
    if any(stored for *_, stored in numeric):
        return _sparse_numbers(numeric, len(frame)), factors
    numbers = np.empty((len(frame), len(numeric)), order="F")
    for j, (series, label, _) in enumerate(numeric):
        numbers[:, j] = as_numbers(series, label)
    return numbers, factors


def decoded(frame: Any) -> Any:
    """The frame, with categories of numbers replaced by those numbers."""
    for series in list(frame.iter_columns()):
        labels = as_labels(series, "X") if series.dtype == nw.Categorical else None
        if labels and not any(isinstance(level, str | bytes) for level in labels.levels):
            values = np.array([*labels.levels, np.nan], np.float64)[labels.codes]
            frame = frame.with_columns(
                nw.new_series(series.name, values, backend=frame.implementation)
            )
    return frame
