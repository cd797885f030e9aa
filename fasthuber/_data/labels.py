"""Convert a pandas, polars, Arrow or NumPy column of labels to integer codes and levels.

Each library finds its own distinct values, since narwhals' common way takes ten times as long on
pandas. `_tidy` then converts those to built-in types, merges equal ones and orders them, so that
labels match by value across libraries.
"""

import datetime
import decimal
import numbers
import re
import sys
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import narwhals.stable.v2 as nw
import numpy as np

from .._kernels.arrays import Array

# This captures a timestamp's digits past the microseconds, which Python's datetime can't hold.
_NANOSECONDS = re.compile(r"\.\d{6}(\d*)")
_CLOCK_DURATION = re.compile(r"(?:(-?\d+) days?,? \+?)?(\d+):(\d\d):(\d\d)(?:\.(\d+))?")
_NANOSECONDS_IN = {"nanoseconds": 1, "microseconds": 10**3, "milliseconds": 10**6, "seconds": 10**9}
_NANOSECONDS_IN |= {"minutes": 60 * 10**9, "hours": 3600 * 10**9, "days": 86400 * 10**9}


def is_missing(item: Any) -> bool:
    """Whether a value is None, NaN, NaT or pandas' NA."""
    return item is None or item is getattr(sys.modules.get("pandas"), "NA", None) or item != item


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
