"""Turn a caller's X into a `Table` of named columns."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import narwhals.stable.v2 as nw
import numpy as np
import scipy.sparse as sp

from .._kernels.arrays import Array
from . import options
from .frames import (
    Labels,
    as_labels,
    as_numbers,
    built_in,
    decoded,
    float_array,
    is_dask,
    split_frame,
    without_views,
)
from .options import check_memory

# Names
# -----
# Check that X's columns are named as in the fit, with the messages that scikit-learn expects.

_LISTED = 5  # A message lists at most this many names.


def real_names(names: list[Any]) -> list[Any] | None:
    """Return None for pandas' default labels 0, 1, 2 and so on, which count as no names."""
    return None if names == list(range(len(names))) else names


def _listed(title: str, names: set[str]) -> str:
    if not names:
        return ""
    lines = [title, *(f"- {name}" for name in sorted(names)[:_LISTED])]
    if len(names) > _LISTED:
        lines.append("- ...")
    return "\n".join(lines) + "\n"


def check_names(model: str, fitted: Sequence[Any] | None, given: Sequence[Any] | None) -> None:
    """Compare the `given` names with the `fitted` ones. `model` names the fit in messages.

    Names of any type are compared as text, since a Parquet file turns a year into that.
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


# Tables
# ------
# Wrap a caller's frame, array or sparse matrix as a `Table`, which all later code reads.
#
# A table splits into numeric columns and factors, which are categorical columns. Frames are read
# through narwhals, which gives pandas, polars and Arrow one interface.

_NO_TABLE = (
    "{} must be a table or a 2-D array, not a {}: give a DataFrame, such as "
    "pandas.DataFrame([row]) for one row, or pandas.DataFrame(columns)"
)


class SplitTable(NamedTuple):
    """A table's columns, parted by kind."""

    numbers: Any  # the numeric ones, as an array or a sparse matrix
    factors: dict[int, Labels]  # the categorical ones, by position


class Table(ABC):
    shape: tuple[int, ...]
    names: list[Any] | None = None
    index: Any = None  # pandas' index, if it had one

    @abstractmethod
    def split(
        self, listed: Collection[int] = (), from_dtype: bool = False, declared: bool = True
    ) -> SplitTable:
        """Split the columns into numbers and factors.

        The columns at the positions `listed` are factors. With `from_dtype`, so are those of text
        or of categories. With `declared`, a categorical dtype fixes the levels and their order.
        """

    def decoded(self) -> "Table":
        """Replace categories of numbers by those numbers, which is how scikit-learn reads them."""
        return self


@dataclass
class _Frame(Table):
    frame: Any  # a narwhals frame
    name: str  # what errors call the frame
    names: list[Any] | None
    index: Any

    def __post_init__(self) -> None:
        self.shape = self.frame.shape

    def split(
        self, listed: Collection[int] = (), from_dtype: bool = False, declared: bool = True
    ) -> SplitTable:
        return SplitTable(
            *split_frame(self.frame, self.names, self.name, listed, from_dtype, declared)
        )

    def decoded(self) -> Table:
        return replace(self, frame=decoded(self.frame))


class _Matrix(Table):
    def __init__(self, values: Any) -> None:
        self._values, self.shape = values, values.shape

    def split(
        self, listed: Collection[int] = (), from_dtype: bool = False, declared: bool = True
    ) -> SplitTable:
        values = self._values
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


def index_of(value: Any) -> Any:
    """Return the pandas index of a frame, a series or a `Table`, or None if it has none."""
    if value is None or isinstance(value, np.ndarray):
        return None
    is_pandas = nw.dependencies.is_pandas_like_dataframe(
        value
    ) or nw.dependencies.is_pandas_like_series(value)
    return value.index if is_pandas or isinstance(value, Table) else None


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
        return _Frame(wrapped, name, real_names(wrapped.columns if names is None else names), index)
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
        table = _Matrix(X if sp.issparse(X) or isinstance(X, np.ndarray) else _as_array(X))
    check_shape(table.shape)
    return table


def _as_array(X: Any) -> Array:
    try:
        array = np.asarray(X)
    except ValueError as error:
        raise ValueError(f"X is not a rectangular array: {error}") from None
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
    if isinstance(wrapped := _wrapped(value, name), _Frame):
        return list(wrapped.frame.iter_columns())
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


MOST_COLUMNS = 2**31 - 1  # A column's number must fit in a 32-bit integer.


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
