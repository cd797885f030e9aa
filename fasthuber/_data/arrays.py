"""Convert lists and arrays of any dtype to arrays of floats, and refuse what isn't numeric."""

import datetime
import sys
from typing import Any

import numpy as np

from .._kernels.arrays import Array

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
