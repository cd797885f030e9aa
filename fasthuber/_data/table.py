"""Wrap a caller's frame, array or sparse matrix as a `Table`, and split it into numbers and labels.

Frames and series are read through narwhals, which gives pandas, polars and Arrow one interface.
"""

import datetime
import re
import sys
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import narwhals.stable.v2 as nw
import numpy as np
import scipy.sparse as sp

from .._kernels.arrays import Array
from .labels import Labels, as_labels, is_missing, without_views
from .options import check_memory

MOST_COLUMNS = 2**31 - 1  # A column's number must fit in a 32-bit integer.
ENCODE_HINT = (
    "encode it as numbers first, or give the table to an estimator, which takes categories"
)
TIME_HINT = (
    "give a date as a number, such as the days since a start, or as categories, such as its "
    "month; and divide a duration by its unit"
)
_NO_TABLE = (
    "{} must be a table or a 2-D array, not a {}: give a DataFrame, such as "
    "pandas.DataFrame([row]) for one row, or pandas.DataFrame(columns)"
)
# This matches text that can't be a number: it starts with a letter, but not with "nan", "inf" or
# the "b'" that `str` puts before bytes.
_WORD = re.compile(r"(?!nan|inf|b')[^\W\d]", re.IGNORECASE)
_TEXT = (nw.String, nw.Binary)
# NumPy converts these types itself. On a small table, narwhals' cast would take most of the time.
_NEEDS_NO_CAST = (nw.Float64, nw.Float32, nw.Int64, nw.Int32)
_CATEGORIES = (nw.Categorical, nw.Enum)
# Up to this many numeric columns, filling a row-major array is quicker than transposing it later.
_MOST_COLUMNS_BY_ROWS = 7


# Arrays
# ------


def _rectangular(value: Any, name: str) -> Array:
    try:
        return np.asarray(value)
    except ValueError as error:
        raise ValueError(f"{name} is not a rectangular array: {error}") from None


def float_array(value: Any, name: str) -> Array:
    """Convert to float32 or float64, with NaN for missing values, and copy only if needed."""
    array = _rectangular(value, name)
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


# The columns of a frame
# ----------------------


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


# The table
# ---------


class SplitTable(NamedTuple):
    numbers: Any  # the numeric columns, as an array or a sparse matrix
    factors: dict[int, Labels]  # the categorical ones, by position


class Table(NamedTuple):
    values: Any  # a narwhals frame, an array or a sparse matrix
    names: list[Any] | None = None
    pandas_index: Any = None
    name: str = "X"  # what errors call it

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape

    def split(
        self, listed: Collection[int] = (), from_dtype: bool = False, declared: bool = True
    ) -> SplitTable:
        """Split the columns into numbers and factors.

        The columns at the positions `listed` are factors. With `from_dtype`, so are those of text
        or of categories. With `declared`, a categorical dtype fixes the levels and their order.
        """
        values = self.values
        if isinstance(values, nw.DataFrame):
            return self._split_frame(listed, from_dtype, declared)
        if sp.issparse(values):
            if listed:
                raise ValueError(
                    "X is sparse, so it has no categorical columns: give it as a frame"
                )
            return SplitTable(values, {})
        if listed:
            factors = {j: as_labels(values[:, j], f"X's column {j}") for j in sorted(listed)}
            others = [j for j in range(self.shape[1]) if j not in factors]
            numbers = values[:, others] if others else np.empty((len(values), 0))
            return SplitTable(float_array(numbers, "X"), factors)
        # Kernels read integers as they are, so a file of them needn't be loaded to be converted.
        as_is = type(values) is np.memmap and values.dtype.kind in "iu" and values.dtype.isnative
        return SplitTable(values if as_is else float_array(values, "X"), {})

    def _split_frame(self, listed: Collection[int], from_dtype: bool, declared: bool) -> SplitTable:
        """The numbers are sparse if any numeric column is."""
        frame = self.values
        if not listed and set(frame.schema.values()) in ({nw.Float64}, {nw.Float32}):
            return SplitTable(float_array(frame.to_numpy(), self.name), {})  # Often this is a view.
        factors, numeric = {}, []
        for j, series in enumerate(frame.iter_columns()):
            column_name, dtype = f"{self.name}'s {column_label(self.names, j)}", series.dtype
            if j in listed or (from_dtype and dtype in _CATEGORIES):
                factors[j] = as_labels(series, column_name, declared)
            elif from_dtype and _is_text(series, dtype):
                factors[j] = as_labels(series, column_name, declared)
                _refuse_numbers_as_text(factors[j], column_name)
            else:
                stored = _sparse_column(series) if dtype == nw.Unknown else None
                numeric.append((series, column_name, stored))
        if any(stored for *_, stored in numeric):
            return SplitTable(_sparse_numbers(numeric, len(frame)), factors)
        # A design with factors stores its numbers in row-major order.
        by_rows = factors and len(numeric) <= _MOST_COLUMNS_BY_ROWS
        numbers = np.empty((len(frame), len(numeric)), order="C" if by_rows else "F")
        for j, (series, column_name, _) in enumerate(numeric):
            numbers[:, j] = as_numbers(series, column_name)
        return SplitTable(numbers, factors)

    def decoded(self) -> "Table":
        """Replace categories of numbers by those numbers, which is how scikit-learn reads them."""
        frame = self.values
        for series in list(frame.iter_columns()) if isinstance(frame, nw.DataFrame) else ():
            labels = as_labels(series, "X") if series.dtype in _CATEGORIES else None
            if labels and not any(isinstance(level, str | bytes) for level in labels.levels):
                # A missing label's code, −1, picks the last entry.
                values = np.array([*labels.levels, np.nan], np.float64)[labels.codes]
                numbers = nw.new_series(series.name, values, backend=frame.implementation)
                frame = frame.with_columns(numbers)
        return self._replace(values=frame)


def is_dask(value: Any) -> bool:
    """Whether a value is a lazy Dask collection.

    An xarray object in memory has `__dask_graph__` too, but there it returns None.
    """
    # The type is asked, because a pandas frame would slowly search its columns for that name.
    return hasattr(type(value), "__dask_graph__") and value.__dask_graph__() is not None


def real_names(names: list[Any]) -> list[Any] | None:
    """Return None for pandas' default labels 0, 1, 2 and so on, which count as no names."""
    return None if names == list(range(len(names))) else names


def index_of(value: Any) -> Any:
    """Return the pandas index of a frame, a series or a `Table`, or None if it has none."""
    if isinstance(value, Table):
        return value.pandas_index
    if value is None or isinstance(value, np.ndarray):
        return None
    is_frame = nw.dependencies.is_pandas_like_dataframe(value)
    return value.index if is_frame or nw.dependencies.is_pandas_like_series(value) else None


def _wrapped(value: Any, name: str) -> Any:
    """Wrap a frame as a `Table` and a series for narwhals. Return anything else as it is."""
    if isinstance(value, np.ndarray | Table):
        return value
    names = None
    index = index_of(value)
    arrow = nw.dependencies.get_pyarrow()
    # narwhals refuses repeated column names, so the real names are kept apart from the frame.
    if arrow and isinstance(value, arrow.Table | arrow.RecordBatch):
        names = value.schema.names
        columns = [without_views(column) for column in value.columns]
        value = arrow.table(columns, names=list(map(str, range(len(names)))))
    elif nw.dependencies.is_pandas_like_dataframe(value):
        names = value.columns.tolist()
        if not value.columns.is_unique:
            value = value.set_axis(range(len(names)), axis=1)
    wrapped = (
        value if is_dask(value) else nw.from_native(value, pass_through=True, allow_series=True)
    )
    if is_dask(value) or isinstance(wrapped, nw.LazyFrame):
        raise TypeError(
            f"{name} is lazy, and this call needs it in memory: call its collect() or compute()"
        )
    if isinstance(wrapped, nw.DataFrame):
        return Table(wrapped, real_names(wrapped.columns if names is None else names), index, name)
    return wrapped


def as_table(X: Any) -> Table:
    """Wrap X, and check its shape. Its values are checked later."""
    table = _wrapped(X, "X")
    is_records = isinstance(X, list) and X and isinstance(X[0], Mapping)
    if is_records or (isinstance(X, Mapping) and not sp.issparse(X)):
        raise TypeError(_NO_TABLE.format("X", "list of dicts" if is_records else "dict"))
    if isinstance(table, nw.Series):
        check_shape(table.shape)  # This raises, with advice on reshaping.
    if not isinstance(table, Table):
        table = Table(X if sp.issparse(X) or isinstance(X, np.ndarray) else _as_array(X))
    check_shape(table.shape)
    return table


def _as_array(X: Any) -> Array:
    array = _rectangular(X, "X")
    # NumPy would turn the numbers of a list that also has text into text.
    return np.array(X, object) if array.dtype.kind in "US" and not hasattr(X, "dtype") else array


def as_table_unless_lazy(X: Any) -> Any:
    return X if is_dask(X) else as_table(X)


def header_of(X: Any) -> tuple[list[Any] | None, int | None]:
    """Return the column names and count of a `Table` or a Dask collection, where known."""
    if isinstance(X, Table):
        return X.names, X.shape[1]
    if hasattr(getattr(X, "_meta", None), "columns"):
        return real_names(X.columns.tolist()), len(X.columns)
    is_known = len(X.shape) == 2 and not np.isnan(X.shape[1])
    return None, int(X.shape[1]) if is_known else None


def names_of(value: Any, name: str) -> list[Any] | None:
    """Return the names of a frame's columns, or None for anything else."""
    table = _wrapped(value, name)
    return table.names if isinstance(table, Table) else None


def columns_of(value: Any, name: str) -> list[Any]:
    """List the columns of a frame or a 2-D array. Any other value counts as one column."""
    if isinstance(wrapped := _wrapped(value, name), Table):
        return list(wrapped.values.iter_columns())
    if isinstance(wrapped, nw.Series):
        return [wrapped]
    nested = isinstance(value, list) and value and isinstance(value[0], list | tuple)
    value = np.array(value, object) if nested else value
    return list(value.T) if getattr(value, "ndim", 1) == 2 else [value]


def as_floats(value: Any, name: str) -> Array:
    """Convert an array, a series or a frame of numbers to floats, with NaN for missing values."""
    if nw.dependencies.is_pandas_series(value) and value.dtype in (np.float64, np.int64):
        value = value.to_numpy()  # This is several times quicker than through narwhals.
    wrapped = _wrapped(value, name)
    if isinstance(wrapped, nw.Series):
        return as_numbers(wrapped, name)
    if isinstance(wrapped, Table):
        numbers = wrapped.split().numbers
        return numbers.toarray() if sp.issparse(numbers) else numbers
    return float_array(value, name)


def check_shape(shape: tuple[int, ...]) -> None:
    if len(shape) != 2:
        raise ValueError(
            f"X must be 2-D, got shape {shape}. Reshape your data: X.reshape(-1, 1) is one "
            "column, as is the DataFrame series.to_frame(), and X.reshape(1, -1) is one row"
        )
    for size, what in zip(shape, ("rows: 0 sample(s)", "columns: 0 feature(s)"), strict=True):
        if size == 0:
            raise ValueError(f"X has no {what} (shape={shape}) while a minimum of 1 is required.")
    if shape[1] > MOST_COLUMNS:
        raise ValueError(f"X has {shape[1]} columns; the most allowed is {MOST_COLUMNS}")
    check_memory(shape[1], "columns of X", bytes_each=9)  # a coefficient and a mark each
