"""A column of labels, of any library and type, as integer codes."""

import numbers
from typing import Any, NamedTuple

import narwhals.stable.v2 as nw
import numpy as np

from .._kernels.arrays import Array
from .arrays import is_missing


class Labels(NamedTuple):
    codes: Array  # places in `levels`, or -1 where the label is missing
    levels: list[Any]  # built-in values, in the dtype's order or else sorted
    declared: bool = False  # by the dtype, so that other rows have the same levels


def _built_in(label: Any) -> Any:
    """Pickles hold no other values, so a date or an interval becomes its text."""
    if isinstance(label, np.generic) and label.dtype.kind in "biufSU":
        return label.item()
    return label if type(label) in (str, int, float, bool, bytes) else str(label)


def _order(label: Any) -> tuple[str, Any]:
    return ("", label) if isinstance(label, numbers.Real) else (type(label).__name__, label)


def _tidy(codes: Array, levels: list[Any], declared: bool = False) -> Labels:
    """Drop missing labels, and merge and sort the others."""
    if not set(map(type, levels)) <= {str, int}:
        levels = [None if is_missing(label) else _built_in(label) for label in levels]
    distinct = dict.fromkeys(levels)
    distinct.pop(None, None)
    mixed = len(set(map(type, distinct))) > 1
    ordered = list(distinct) if declared else sorted(distinct, key=_order if mixed else None)
    labels = Labels(codes, levels)
    return Labels(codes if ordered == levels else recode(labels, ordered, -1), ordered, declared)


def recode(labels: Labels, levels: list[Any], unseen: int) -> Array:
    """The places of the labels among other `levels`."""
    if labels.levels == levels:
        return labels.codes
    places = {label: k for k, label in enumerate(levels)}
    table = [places.get(label, unseen) for label in labels.levels]
    return np.array([*table, -1], np.int32).take(labels.codes)


def _from_series(series: Any) -> Labels:
    """Narwhals gives no codes, and its `replace_strict` takes ten times as long as pandas' own."""
    if series.implementation.is_pandas_like():
        native = series.to_native()
        if native.dtype.name == "category":
            return _tidy(native.cat.codes.to_numpy(np.int32), native.cat.categories.tolist(), True)
        codes, levels = native.factorize()
        declared = series.dtype == nw.Categorical  # an Arrow dictionary
        return _tidy(codes.astype(np.int32), levels.tolist(), declared)
    # The categories of polars' Categorical are shared between columns, and have no order.
    unordered = series.implementation.is_polars() and series.dtype == nw.Categorical
    declared = series.dtype in (nw.Categorical, nw.Enum) and not unordered
    series = series.cast(nw.String) if unordered else series
    found = series.cat.get_categories() if declared else series.unique()
    levels = found.drop_nulls().to_list()
    if not levels:
        return Labels(np.full(len(series), -1, np.int32), [], declared)
    codes = series.replace_strict(levels, range(len(levels)), return_dtype=nw.Int32)
    return _tidy(codes.fill_null(-1).to_numpy(), levels, declared)


def as_labels(values: Any, name: str, declared: bool = True) -> Labels:
    """From a series, a 1-D array or a list. Without `declared`, a dtype's order doesn't count."""
    series = nw.from_native(values, series_only=True, pass_through=True)
    try:
        if isinstance(series, nw.Series):
            labels = _from_series(series)
            return labels if declared else _tidy(labels.codes, labels.levels)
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
        elif (
            array.dtype.kind in "iu" and len(array) and 0 <= array.min() <= array.max() < len(array)
        ):
            present = np.bincount(array.astype(np.intp, copy=False)) > 0  # spares a sort
            codes, levels = (np.cumsum(present) - 1)[array], np.flatnonzero(present).tolist()
        else:
            distinct, codes = np.unique(array, return_inverse=True)
            levels = list(distinct) if array.dtype.kind in "mM" else distinct.tolist()
    except TypeError as error:
        raise TypeError(f"{name} has a value that can't be a label: {error}") from None
    return _tidy(np.where(np.ma.getmask(values), -1, codes).astype(np.int32), levels)
