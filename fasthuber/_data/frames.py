"""Frames of any library, and arrays, as numbers beside columns of labels."""

import re
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import narwhals.stable.v2 as nw
import numpy as np
import scipy.sparse as sp

from .._kernels.arrays import Array
from .arrays import ENCODE_HINT, TIME_HINT, float_array, is_dask
from .labels import Labels, as_labels

# A first letter that starts neither a number nor the text of bytes.
_WORD = re.compile(r"(?!nan|inf|b')[^\W\d]", re.IGNORECASE)
_TEXT = (nw.String, nw.Binary)
_PLAIN = (nw.Float64, nw.Float32, nw.Int64, nw.Int32)
_CATEGORIES = (nw.Categorical, nw.Enum)


class Table(NamedTuple):
    numbers: Any  # the numeric columns, as an array or a sparse matrix
    factors: dict[int, Labels]  # the others, by position
    names: Sequence[Any] | None


def column_label(names: Sequence[Any] | None, j: int) -> str:
    return f"column {j}" if names is None else f"column {names[j]!r}"


def _in_memory(value: Any, name: str) -> Any:
    """A narwhals frame or series, or else the value itself."""
    if isinstance(value, np.ndarray):
        return value
    if nw.dependencies.is_pandas_like_dataframe(value) and not value.columns.is_unique:
        value = value.set_axis(range(value.shape[1]), axis=1)  # narwhals takes no name twice
    if (arrow := nw.dependencies.get_pyarrow()) and isinstance(value, arrow.RecordBatch):
        value = arrow.Table.from_batches([value])
    wrapped = (
        value if is_dask(value) else nw.from_native(value, pass_through=True, allow_series=True)
    )
    if is_dask(value) or isinstance(wrapped, nw.LazyFrame):
        raise TypeError(
            f"{name} is lazy, and this call needs it in memory: call its collect() or compute()"
        )
    return wrapped


def column_names(X: Any) -> Sequence[Any] | None:
    frame = _in_memory(X, "X")
    return frame.columns if isinstance(frame, nw.DataFrame) else None


def columns_of(value: Any, name: str) -> list[Any]:
    """The columns of a frame or a 2-D array, or else the value as one column."""
    frame = _in_memory(value, name)
    if isinstance(frame, nw.DataFrame):
        return [series.to_native() for series in frame.iter_columns()]
    nested = isinstance(value, list) and value and isinstance(value[0], list | tuple)
    value = np.array(value, object) if nested else value
    return list(value.T) if getattr(value, "ndim", 1) == 2 else [value]


def as_floats(value: Any, name: str) -> Array:
    """Any array, series or frame of numbers, with NaN for what is missing."""
    wrapped = _in_memory(value, name)
    if isinstance(wrapped, nw.Series):
        return _numbers(wrapped, name)
    if isinstance(wrapped, nw.DataFrame):
        numbers = _from_frame(wrapped, name, (), False).numbers
        return numbers.toarray() if sp.issparse(numbers) else numbers
    return float_array(value, name)


def as_table(X: Any, listed: Collection[int] = (), from_dtype: bool = False) -> Table:
    """The columns `listed` are categorical, and with `from_dtype` those of text or categories."""
    wrapped = _in_memory(X, "X")
    if isinstance(wrapped, nw.DataFrame):
        return _from_frame(wrapped, "X", listed, from_dtype)
    if sp.issparse(X):
        if listed:
            raise ValueError("X is sparse, so it has no categorical columns: give it as a frame")
        return Table(X, {}, None)
    if listed:
        array = X if isinstance(X, np.ndarray) else np.array(X, object)
        factors = {j: as_labels(array[:, j], f"X's column {j}") for j in sorted(listed)}
        others = [j for j in range(array.shape[1]) if j not in factors]
        return Table(float_array(array[:, others], "X"), factors, None)
    # Kernels read integers as they are, so a file of them needn't be loaded to be converted.
    as_is = type(X) is np.memmap and X.dtype.kind in "iu" and X.dtype.isnative
    return Table(X if as_is else as_floats(X, "X"), {}, None)


def decoded(X: Any) -> Any:
    """X, with a frame's categories replaced by the values that they stand for."""
    frame = _in_memory(X, "X")
    if not (isinstance(frame, nw.DataFrame) and nw.Categorical in frame.schema.values()):
        return X
    for series in list(frame.iter_columns()):
        labels = as_labels(series, "X") if series.dtype == nw.Categorical else None
        if labels and not any(isinstance(level, str | bytes) for level in labels.levels):
            values = np.array([*labels.levels, np.nan], np.float64)[labels.codes]
            frame = frame.with_columns(
                nw.new_series(series.name, values, backend=frame.implementation)
            )
    return frame.to_native()


def _numbers(series: Any, label: str) -> Array:
    dtype = series.dtype
    if dtype.is_numeric() or dtype == nw.Boolean:
        plain = dtype in _PLAIN  # on a small table, narwhals' cast costs more than the values do
        values = (series if plain else series.cast(nw.Float64)).to_numpy()
        return np.asarray(values, np.float32 if dtype == nw.Float32 else np.float64)
    if dtype in (nw.Object, nw.Unknown) and not _is_period(series):
        return float_array(np.asarray(series.to_native()), label)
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
    words = [*map(_WORD.match, map(str, levels))]  # raising takes ten times as long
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


def _from_frame(frame: Any, name: str, listed: Collection[int], from_dtype: bool) -> Table:
    names = frame.columns
    if not listed and set(frame.schema.values()) in ({nw.Float64}, {nw.Float32}):
        return Table(float_array(frame.to_numpy(), name), {}, names)  # often with no copy
    factors, numeric = {}, []
    for j, series in enumerate(frame.iter_columns()):
        label = f"{name}'s {column_label(names, j)}"
        if j in listed or (from_dtype and series.dtype in _CATEGORIES):
            factors[j] = as_labels(series, label)
        elif from_dtype and _is_text(series):
            factors[j] = as_labels(series, label)
            _refuse_numbers_as_text(factors[j], label)
        else:
            numeric.append((series, label, _sparse_column(series)))
    if any(stored for *_, stored in numeric):
        return Table(_sparse_numbers(numeric, len(frame)), factors, names)
    numbers = np.empty((len(frame), len(numeric)), order="F")
    for j, (series, label, _) in enumerate(numeric):
        numbers[:, j] = _numbers(series, label)
    return Table(numbers, factors, names)


def _sparse_numbers(numeric: list[Any], n: int) -> Any:
    columns = [stored or (np.arange(n), _numbers(*dense)) for *dense, stored in numeric]
    rows, values = zip(*columns, strict=True)
    starts = np.cumsum([0, *map(len, rows)])
    arrays = np.concatenate(values, dtype=np.float64), np.concatenate(rows), starts
    return sp.csc_array(arrays, shape=(n, len(columns))).tocsr()


def index_of(value: Any) -> Any:
    """A pandas object's index, or else None."""
    if value is None or isinstance(value, np.ndarray):
        return None
    wrapped = nw.dependencies
    indexed = wrapped.is_pandas_like_dataframe(value) or wrapped.is_pandas_like_series(value)
    return value.index if indexed else None
