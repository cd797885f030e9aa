"""Convert what callers hold to numbers or to category labels."""

import datetime
import decimal
import numbers
import re
import sys
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, NamedTuple

import narwhals.stable.v2 as nw
import numpy as np
import scipy.sparse as sp

from .._kernels.arrays import Array

# Numbers
# -------
# Convert lists and arrays of any dtype to arrays of floats, and refuse what isn't numeric.

ENCODE_HINT = (
    "encode it as numbers first, or give the table to an estimator, which takes categories"
)
TIME_HINT = (
    "give a date as a number, such as the days since a start, or as categories, such as its "
    "month; and divide a duration by its unit"
)


def is_dask(value: Any) -> bool:
    """Whether a value is a lazy Dask collection.

    An xarray object in memory has `__dask_graph__` too, but there it returns None.
    """
    # The type is asked, because a pandas frame would slowly search its columns for that name.
    return hasattr(type(value), "__dask_graph__") and value.__dask_graph__() is not None


def is_missing(item: Any) -> bool:
    """Whether a value is None, NaN, NaT or pandas' NA."""
    return item is None or item is getattr(sys.modules.get("pandas"), "NA", None) or item != item


def float_array(value: Any, name: str) -> Array:
    """Convert to float32 or float64, with NaN for missing values, and copy only if needed."""
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise ValueError(f"{name} is not a rectangular array: {error}") from None
    if array.dtype.kind == "O":
        array = _from_objects(array, name)
    check_kind(array.dtype, name)
    array = array.astype(float_type(array.dtype), copy=False)
    return np.where(np.ma.getmask(value), np.nan, array) if np.ma.is_masked(value) else array


def float_type(dtype: np.dtype) -> type:
    return np.float32 if dtype.kind == "f" and dtype.itemsize <= 4 else np.float64


def check_kind(dtype: Any, name: str) -> None:
    if dtype.kind == "c":
        raise ValueError(f"Complex data not supported: {name} has dtype {dtype}")
    if dtype.kind not in "biuf":
        hint = TIME_HINT if dtype.kind in "mM" else ENCODE_HINT
        raise ValueError(f"{name} is not numeric (dtype {dtype}): {hint}")


def _from_objects(array: Array, name: str) -> Array:
    out = np.empty(array.shape)
    pandas_na = getattr(sys.modules.get("pandas"), "NA", None)
    for place, item in np.ndenumerate(array):
        try:
            if isinstance(item, str | bytes):
                raise ValueError(f"the text {item!r}; {ENCODE_HINT}")
            if isinstance(item, datetime.date | datetime.time | datetime.timedelta):
                raise ValueError(f"{item!r}; {TIME_HINT}")
            out[place] = np.nan if item is None or item is pandas_na else float(item)
        except (TypeError, ValueError, OverflowError) as error:
            where = ", ".join(f"{a} {k}" for a, k in zip(("row", "column"), place, strict=False))
            kind = TypeError if isinstance(error, TypeError) else ValueError
            raise kind(f"{name} is not numeric at {where or 'all'}: {error}") from None
    return out


# Labels
# ------
# Convert a pandas, polars, Arrow or NumPy column of labels to integer codes and levels.
#
# The levels are the distinct labels, and a row's code is the place of its label among them. Each
# library finds its own distinct values. `_tidy` then converts those to built-in types, merges
# equal ones and orders them, so that labels match by value across libraries.

# This captures a timestamp's digits past the microseconds, which Python's datetime can't hold.
_NANOSECONDS = re.compile(r"\.\d{6}(\d*)")
_CLOCK_DURATION = re.compile(r"(?:(-?\d+) days?,? \+?)?(\d+):(\d\d):(\d\d)(?:\.(\d+))?")
_NANOSECONDS_IN = {"nanoseconds": 1, "microseconds": 10**3, "milliseconds": 10**6, "seconds": 10**9}
_NANOSECONDS_IN |= {"minutes": 60 * 10**9, "hours": 3600 * 10**9, "days": 86400 * 10**9}


class Labels(NamedTuple):
    codes: Array  # places in `levels`, or -1 where the label is missing
    levels: list[Any]  # built-in values, in the dtype's order or else sorted
    declared: bool = False  # whether the dtype fixes the levels and their order
    # One time or decimal may have many spellings, such as "2024-01-01" and "2024-01-01 00:00:00".
    # To match new data with a fit, the levels of both are passed through this function.
    value_of: Callable[[Any], Any] | None = None


def time_of(level: Any) -> Any:
    """Turn a timestamp's text into a key for comparison: its datetime, and its digits past the
    microseconds. Any other level is returned as is.
    """
    try:
        finer = _NANOSECONDS.search(level)
        finer_digits = finer[1].rstrip("0") if finer else ""
        return datetime.datetime.fromisoformat(level), finer_digits
    except (TypeError, ValueError):
        return level


def duration_of(level: Any) -> Any:
    """Turn a duration's text, as Python, pandas or NumPy writes it, into nanoseconds."""
    if clock := isinstance(level, str) and _CLOCK_DURATION.fullmatch(level):
        days, hours, minutes, seconds = (int(part or 0) for part in clock.groups()[:4])
        whole = ((24 * days + hours) * 60 + minutes) * 60 + seconds
        return "duration", whole * 10**9 + int((clock[5] or "").ljust(9, "0"))
    count, _, unit = str(level).partition(" ")
    return (
        ("duration", int(count) * _NANOSECONDS_IN[unit])
        if unit in _NANOSECONDS_IN and count.lstrip("-").isdigit()
        else level
    )


def number_of(level: Any) -> Any:
    """Parse a level as a number if it is one. Models stored by 0.2 hold decimals as text."""
    try:
        return float(level)
    except (TypeError, ValueError):
        return level


def built_in(label: Any) -> Any:
    """Convert a label to a built-in number, text or bytes. A date or an interval becomes text.

    A stored model then opens without the library, or the version of it, that made its labels.
    """
    if isinstance(label, np.generic) and label.dtype.kind in "biufSU":
        return label.item()
    if isinstance(label, decimal.Decimal):
        return int(label) if label.is_finite() and label == int(label) else float(label)
    return label if type(label) in (str, int, float, bool, bytes) else str(label)


def in_order(levels: Iterable[Any]) -> list[Any]:
    """Sort levels. Mixed types are grouped by type, with numbers first."""

    def by_type(label: Any) -> tuple[str, Any]:
        return ("", label) if isinstance(label, numbers.Real) else (type(label).__name__, label)

    levels = list(levels)
    return sorted(levels, key=by_type if len(set(map(type, levels))) > 1 else None)


def _tidy(codes: Array, levels: list[Any], declared: bool = False) -> Labels:
    """Give missing labels the code −1, merge equal levels, and sort them unless `declared`.

    Levels of other types than `str` and `int` are first converted to built-in ones. Times,
    durations and decimals also get the function by which they are compared, `Labels.value_of`.
    """
    value_of: Any = None
    kinds = set(map(type, levels))
    if not kinds <= {str, int}:
        levels = [None if is_missing(label) else built_in(label) for label in levels]
        if any(issubclass(kind, datetime.date | np.datetime64 | _TimestampText) for kind in kinds):
            value_of = time_of
            # Each time takes the first spelling that was seen for it.
            times = [time_of(level) for level in levels]
            first_spellings: dict[Any, Any] = {}
            for time, level in zip(times, levels, strict=True):
                first_spellings.setdefault(time, level)
            levels = [first_spellings[time] for time in times]
        elif any(issubclass(kind, datetime.timedelta | np.timedelta64) for kind in kinds):
            value_of = duration_of
        elif decimal.Decimal in kinds:
            value_of = number_of
    distinct = dict.fromkeys(levels)
    distinct.pop(None, None)
    ordered = list(distinct) if declared else in_order(distinct)
    if ordered != levels:
        places = {label: k for k, label in enumerate(ordered)}
        codes = recoded(codes, [places.get(label, -1) for label in levels])
    return Labels(codes.astype(np.int32, copy=False), ordered, declared, value_of)


def recoded(codes: Array, new_codes: list[int]) -> Array:
    """Replace each code `k` by `new_codes[k]`. A missing label stays −1."""
    return np.array([*new_codes, -1], np.int32).take(codes)


def without_views(column: Any) -> Any:
    """Cast the string views that polars exports to types that Arrow's functions accept."""
    arrow, kind = nw.dependencies.get_pyarrow(), column.type
    plain = {"string_view": arrow.large_string(), "binary_view": arrow.large_binary()}
    if arrow.types.is_dictionary(kind) and str(kind.value_type) in plain:
        return column.cast(
            arrow.dictionary(kind.index_type, plain[str(kind.value_type)], kind.ordered)
        )
    return column.cast(plain[str(kind)]) if str(kind) in plain else column


def _from_pandas(series: Any, declared: bool) -> Labels:
    native = series.to_native()
    if native.dtype.name == "category":
        codes, levels = native.array.codes, native.array.categories
        if not declared and len(codes) < len(levels):
            # Keep only the levels in use, so that a few rows are quick to read. The added −1 sorts
            # first, so a missing label's code stays −1 after the subtraction.
            used, places = np.unique(np.append(-1, codes), return_inverse=True)
            codes, levels = places[1:] - 1, levels[used[1:]]
        return _tidy(codes, levels.tolist(), declared)
    if getattr(native.dtype, "storage", None) == "pyarrow":
        return _from_arrow(native.array.__arrow_array__(), declared)
    codes, levels = native.array.factorize()
    return _tidy(codes, list(levels.tolist()))


def _from_arrow(column: Any, declared: bool) -> Labels:
    arrow, column = nw.dependencies.get_pyarrow(), without_views(column)
    is_dictionary = arrow.types.is_dictionary(column.type)
    chunks = column.chunks if is_dictionary else [column.dictionary_encode().combine_chunks()]
    # Each chunk may have a dictionary of its own, which may hold a null. Arrow's own merging
    # refuses that, and keeps indices that may be too short. So the dictionaries are encoded anew.
    merged = arrow.concat_arrays([chunk.dictionary for chunk in chunks]).dictionary_encode()
    places = np.append(merged.indices.fill_null(-1).to_numpy(), np.int32(-1))
    starts = np.cumsum([0, *(len(chunk.dictionary) for chunk in chunks)])
    codes = [
        np.append(places[start:stop], places[-1]).take(
            chunk.indices.cast(arrow.int32()).fill_null(-1).to_numpy()
        )
        for chunk, start, stop in zip(chunks, starts, starts[1:], strict=False)
    ]
    return _tidy(np.concatenate(codes), merged.dictionary.to_pylist(), declared and is_dictionary)


def _from_polars(series: Any, declared: bool) -> Labels:
    """Read a polars series. Only an Enum can declare levels: the categories of a Categorical are
    shared between columns, and have no order.
    """
    if declared and series.dtype == nw.Enum:
        codes = series.to_native().to_physical().cast(int).fill_null(-1).to_numpy()
        return _tidy(codes, list(series.dtype.categories), True)
    native = (
        series.cast(nw.String) if series.dtype in (nw.Categorical, nw.Enum) else series
    ).to_native()
    found = native.drop_nulls().unique()
    if not len(found):
        return Labels(np.full(len(series), -1, np.int32), [])
    codes = native.replace_strict(found, np.arange(len(found), dtype=np.int32), default=-1)
    levels = found.to_list()
    if series.dtype == nw.Datetime and series.dtype.time_unit == "ns":
        # Python's datetimes stop at microseconds.
        finer = (found.to_physical() % 1000).to_list()
        levels = [_with_nanoseconds(*pair) for pair in zip(levels, finer, strict=True)]
    return _tidy(codes.to_numpy(), levels)


def _with_nanoseconds(time: datetime.datetime, nanoseconds: int) -> Any:
    if not nanoseconds:
        return time
    text = time.isoformat(" ", "microseconds")
    end = len("2000-01-01 00:00:00.000000")  # A time zone may follow.
    return _TimestampText(f"{text[:end]}{nanoseconds:03}{text[end:]}")


class _TimestampText(str):
    """Marks a string as a timestamp, so that `_tidy` compares it as a time."""


def _from_array(values: Any, name: str) -> Labels:
    array = np.asarray(values, None if hasattr(values, "dtype") else object)
    if isinstance(values, str):
        raise ValueError(f"{name} takes a column and not its name: give table[{values!r}]")
    if array.ndim != 1:
        raise ValueError(f"{name} must have one label for each row, got shape {array.shape}")
    codes: Array
    if array.dtype == object:
        seen: dict[Any, int] = {}
        codes = np.array([seen.setdefault(label, len(seen)) for label in array], np.int32)
        levels = list(seen)
    elif array.dtype.kind in "iu" and len(array) and 0 <= array.min() <= array.max() < len(array):
        present = np.bincount(array.astype(np.intp, copy=False)) > 0  # Counting saves a sort.
        codes = (np.cumsum(present) - 1)[array]
        levels = np.flatnonzero(present).tolist()
    else:
        distinct, codes = np.unique(array, return_inverse=True)
        levels = list(distinct) if array.dtype.kind in "mM" else distinct.tolist()
    return _tidy(np.where(np.ma.getmask(values), -1, codes), levels)


def as_labels(values: Any, name: str, declared: bool = True) -> Labels:
    """Find the codes and levels of a series, a 1-D array or a list. Errors call it `name`.

    With `declared`, a categorical dtype fixes the levels and their order. Without it the levels are
    sorted, and those that no row has may be left out.
    """
    # A library's bare arrays become its series, since NumPy would turn large ids into floats.
    series, arrow, pandas = values, nw.dependencies.get_pyarrow(), nw.dependencies.get_pandas()
    if arrow and isinstance(values, arrow.Array):
        series = arrow.chunked_array([values])
    elif pandas and isinstance(values, pandas.api.extensions.ExtensionArray | pandas.Index):
        series = pandas.Series(values.to_flat_index() if hasattr(values, "nlevels") else values)
    if not isinstance(series, nw.Series):
        series = nw.from_native(series, series_only=True, pass_through=True)
    try:
        if not isinstance(series, nw.Series):
            return _from_array(values, name)
        if series.implementation.is_polars():
            return _from_polars(series, declared)
        if series.implementation.is_pandas_like():
            return _from_pandas(series, declared)
        return _from_arrow(series.to_native(), declared)
    except (TypeError, NotImplementedError) as error:
        raise TypeError(f"{name} has a value that can't be a label: {error}") from None


# The columns of a frame
# ----------------------
# Read each column of a pandas, polars or Arrow frame as numbers or as category labels.
#
# Frames and series here are narwhals' wrappers, which give all those libraries one interface.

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
