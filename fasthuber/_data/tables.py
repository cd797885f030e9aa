"""Frames, series, lists and arrays of any dtype, as arrays of floats."""

import sys
from typing import Any

import numpy as np

from .._kernels.jit import Array

_HINT = "encode it as numbers first, for example with scikit-learn's OneHotEncoder"


def is_a(value: Any, module: str, *classes: str) -> bool:
    """`isinstance`, without importing a library that the caller hasn't."""
    library = sys.modules.get(module)
    return isinstance(value, tuple(getattr(library, name, ()) for name in classes))


def is_dask(value: Any) -> bool:
    return hasattr(value, "__dask_graph__")


def column_label(X: Any, j: int) -> str:
    names = getattr(X, "columns", None)
    return f"column {j}" if names is None else f"column {list(names)[j]!r}"


def as_floats(value: Any, name: str) -> Array:
    """Float32 or float64, with NaN for what is missing. Arrays of those types aren't copied."""
    if is_a(value, "pandas", "DataFrame", "Series"):
        return _from_pandas(value, name)
    if is_a(value, "polars", "DataFrame", "Series"):
        return _from_polars(value, name)
    if is_a(value, "polars", "LazyFrame") or is_dask(value):
        raise TypeError(f"{name} is lazy, and this call needs it in memory: compute it first")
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
        raise ValueError(f"{name} is not numeric (dtype {dtype}): {_HINT}")


def _from_objects(array: Array, name: str) -> Array:
    missing = getattr(sys.modules.get("pandas"), "NA", None)
    out = np.empty(array.shape)
    for place, item in np.ndenumerate(array):
        try:
            if isinstance(item, str | bytes):
                raise ValueError(f"the text {item!r}; {_HINT}")
            out[place] = np.nan if item is None or item is missing else float(item)
        except (TypeError, ValueError, OverflowError) as error:
            where = ", ".join(f"{a} {k}" for a, k in zip(("row", "column"), place, strict=False))
            kind = TypeError if isinstance(error, TypeError) else ValueError
            raise kind(f"{name} is not numeric at {where or 'all'}: {error}") from None
    return out


def _from_pandas(table: Any, name: str) -> Array:
    frame = table.to_frame() if table.ndim == 1 else table
    dtypes = list(frame.dtypes)
    for j, dtype in enumerate(dtypes):
        label = f"{name}'s {column_label(frame, j)}" if table.ndim == 2 else name
        if dtype == np.dtype(object):
            frame = frame.copy(deep=False)
            frame.isetitem(j, _from_objects(frame.iloc[:, j].to_numpy(), label))
        else:
            check_kind(dtype, label)
    single = all(dtype == np.dtype(np.float32) for dtype in dtypes)
    plain = all(isinstance(dtype, np.dtype) for dtype in dtypes)
    missing = {} if plain else {"na_value": np.nan}
    return frame.to_numpy(np.float32 if single else np.float64, **missing).reshape(table.shape)


def _from_polars(table: Any, name: str) -> Array:
    polars = sys.modules["polars"]
    frame = table.to_frame() if len(table.shape) == 1 else table
    for j, dtype in enumerate(frame.dtypes):
        if not (dtype.is_numeric() or dtype == polars.Boolean):
            label = f"{name}'s {column_label(frame, j)}" if len(table.shape) == 2 else name
            raise ValueError(f"{label} is not numeric (dtype {dtype}): {_HINT}")
    single = all(dtype == polars.Float32 for dtype in frame.dtypes)
    return frame.cast(polars.Float32 if single else polars.Float64).to_numpy().reshape(table.shape)
