"""The estimators' input: raw tables with categories and missing values, as designs."""

import numbers
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse as sp

from .._kernels.arrays import Array, frozen
from . import options
from .design import Design
from .encoding import Encoding
from .frames import Table, as_table, column_label, column_names, decoded
from .inputs import (
    Data,
    Origin,
    as_column,
    as_design,
    as_weights,
    check_shape,
    check_values,
    require_targets,
    warn_of_indexes,
)
from .labels import Labels, recode
from .layouts.coded import coded_design
from .layouts.csr import trusted_csr
from .pool import Pool

_COLUMN_BYTES = 128  # the most that a fit takes for each column
_DROP_HINT = '; an estimator with missing="drop" leaves out rows with missing values'


class Rows(NamedTuple):
    """What was read. The values of X are not yet checked, since a fit may do so as it goes."""

    data: Data  # without the dropped rows; X is None if that leaves none
    origin: Origin
    total: int  # rows given
    factors: dict[int, Labels]  # their own labels
    dropping: bool

    @property
    def dropped(self) -> int:
        return self.total - len(self.data.y)

    def kept(self, values: Array) -> Array:
        """Of one value for each row given."""
        return values if self.origin.rows is None else values[self.origin.rows]

    def spread(self, values: Array) -> Array:
        """One value for each row given: NaN where it was dropped."""
        if self.origin.rows is None:
            return values
        out = np.full((self.total, *values.shape[1:]), np.nan)
        out[self.origin.rows] = values
        return out

    def require_some(self) -> None:
        if not len(self.data.y):
            raise ValueError(f"Every row has a missing value{self.origin.gaps}, so none is left")

    def checked(self, pool: Pool) -> Data:
        if len(self.data.y):
            self.origin.check(self.data.X, pool)
        return self.data


def positions(
    chosen: Iterable[Any], names: Sequence[Any] | None, width: int, option: str
) -> set[int]:
    """Of columns given by name or by position. A name comes first."""
    found, named = set(), {name: j for j, name in enumerate(() if names is None else names)}
    for item in chosen:
        if isinstance(item, bool | np.bool_):
            raise TypeError(f"{option} takes names or positions of columns, and no mask")
        if item in named:
            found.add(named[item])
        elif isinstance(item, numbers.Integral) and -width <= int(item) < width:
            found.add(int(item) % width)
        else:
            raise ValueError(f"{option} has {item!r}, which is no column of X")
    return found


class Reader(NamedTuple):
    listed: tuple[Any, ...] = ()
    drop: bool = False
    categories: bool = True  # or else those of numbers are numbers, as in scikit-learn

    @classmethod
    def of(cls, categorical_features: Any, missing: Any) -> "Reader":
        drop = options.choice("missing", missing, ("raise", "drop")) == "drop"
        if isinstance(categorical_features, str) and categorical_features == "from_dtype":
            return cls((), drop)
        return cls(
            options.columns("categorical_features", categorical_features, "from_dtype"), drop
        )

    def table(self, X: Any) -> Table:
        """X as the options say, for a first fit."""
        listed: set[int] = set()
        if self.listed:
            shape = X.shape if hasattr(X, "shape") else np.array(X, object).shape
            check_shape(shape)
            listed = positions(self.listed, column_names(X), shape[1], "categorical_features")
        return as_table(X, listed, True) if self.categories else as_table(decoded(X))

    def learn(self, X: Any, y: Any, weights: Any, pool: Pool) -> Rows:
        """Read rows to fit, with the levels that they have."""
        table = self.table(X)
        rows = self.encode(table, encoding_of(table), require_targets(y), weights, pool)
        options.check_memory(rows.origin.encoding.d, "columns of X", _COLUMN_BYTES)
        warn_of_indexes(X=X, y=y, sample_weight=weights)
        rows.require_some()
        return rows

    def read(self, X: Any, encoding: Encoding, y: Any, weights: Any, pool: Pool) -> Rows:
        """Read rows with the levels of a fit. y may be None."""
        width = X.shape[1] if len(getattr(X, "shape", ())) == 2 else encoding.width
        X = X if self.categories else decoded(X)
        table = as_table(X, encoding.levels if width == encoding.width else ())
        rows = self.encode(table, encoding, y, weights, pool)
        warn_of_indexes(X=X, y=y, sample_weight=weights)
        return rows

    def complete(self, fitted: Array, y: Any, weights: Any) -> tuple[Array, Array, Array | None]:
        """Targets, predictions and weights, without the rows that miss either of the first."""
        y = as_column(y, "y", len(fitted))
        kept = ~(np.isnan(fitted) | np.isnan(y)) if self.drop else slice(None)
        check_values(
            np.nan_to_num(y, posinf=np.inf, neginf=-np.inf) if self.drop else y,
            "y",
            hint=_DROP_HINT,
        )
        weights = None if weights is None else as_weights(weights, "sample_weight", len(y))[kept]
        return y[kept], fitted[kept], weights

    def encode(self, table: Table, encoding: Encoding, y: Any, weights: Any, pool: Pool) -> Rows:
        n, width = _shape(table)
        if width != encoding.width:
            raise ValueError(
                f"X has {width} features, but fasthuber is expecting {encoding.width} features "
                "as input"
            )
        codes = _codes(table, encoding)
        if not self.drop and (codes < 0).any():
            row, k = np.argwhere(codes < 0)[0]
            where = f"row {row}, {column_label(table.names, list(encoding.levels)[k])}"
            raise ValueError(f"X has a missing value at {where}{_DROP_HINT}")
        numbers = table.numbers
        if self.drop and sp.issparse(numbers):
            numbers = as_design(numbers, pool).array()
        targets = None if y is None else as_column(y, "y", n)
        weights = None if weights is None else as_weights(weights, "sample_weight", n)
        kept = _complete_rows(numbers, codes, targets) if self.drop else None
        if targets is not None:
            present = targets if kept is None else np.where(np.isnan(targets), 0.0, targets)
            check_values(present, "y", hint=_DROP_HINT)
        targets = np.broadcast_to(0.0, n) if targets is None else targets
        gaps = ""
        if kept is not None:
            gaps = _most_gaps(numbers, codes, targets, encoding) if 2 * len(kept) < n else ""
            numbers, codes, targets = numbers[kept], codes[kept], frozen(targets[kept])
            weights = None if weights is None else frozen(weights[kept])
        design: Any = _design(numbers, codes, encoding, pool) if len(targets) else None
        origin = Origin(encoding, kept, _DROP_HINT, gaps)
        return Rows(Data(design, targets, weights), origin, n, table.factors, self.drop)


def _shape(table: Table) -> tuple[int, int]:
    shape = table.numbers.shape
    shape = (shape[0], shape[1] + len(table.factors)) if table.factors else shape
    check_shape(shape)
    return shape


def encoding_of(table: Table) -> Encoding:
    levels = {j: labels.levels for j, labels in table.factors.items()}
    return Encoding(_shape(table)[1], table.names, levels)


def require_declared(table: Table, user: str) -> None:
    """Rows that are read in pieces need the same levels in each."""
    for j, labels in table.factors.items():
        if not labels.declared:
            raise ValueError(
                f"{user} needs all levels of X's {column_label(table.names, j)} declared in its "
                "dtype, such as pandas' CategoricalDtype(levels) or polars' Enum(levels)"
            )


def _codes(table: Table, encoding: Encoding) -> Array:
    """Each row's coefficient in each factor, or -1. Unseen labels take a spare level, if any."""
    codes = np.empty((table.numbers.shape[0], len(encoding.levels)), np.int32)
    for k, (j, levels) in enumerate(encoding.levels.items()):
        labels, spare = table.factors[j], bool(levels) and levels[-1] is None
        own = recode(labels, levels, len(levels) - spare)
        if own is not labels.codes and not spare and own.max() == len(levels):
            label = labels.levels[labels.codes[np.argmax(own)]]
            raise ValueError(
                f"X's {column_label(table.names, j)} has the level {label!r}, which the model "
                "was not fitted with: declare all levels in the dtype from the start"
            )
        codes[:, k] = own + encoding.factors[k].start
        if own.min() < 0:
            codes[own < 0, k] = -1
    return codes


def _complete_rows(numbers: Any, codes: Array, targets: Array | None) -> Array | None:
    """Their numbers, or None if all are."""
    missing: Any = (codes < 0).any(axis=1)
    if targets is not None:
        missing |= np.isnan(targets)
    if sp.issparse(numbers):
        places = np.flatnonzero(np.isnan(numbers.data))
        missing[np.searchsorted(numbers.indptr, places, "right") - 1] = True
    elif numbers.size:
        missing |= np.isnan(numbers.max(axis=1))
    return np.flatnonzero(~missing) if missing.any() else None


def _most_gaps(numbers: Any, codes: Array, targets: Array, encoding: Encoding) -> str:
    """A remark on the column that lacks the most values."""
    counts, factors = np.zeros(encoding.width, int), list(encoding.levels)
    counts[factors] = (codes < 0).sum(axis=0)
    if sp.issparse(numbers):
        own = np.bincount(numbers.indices[np.isnan(numbers.data)], minlength=numbers.shape[1])
    else:
        own = np.isnan(numbers).sum(axis=0)
    counts[np.delete(np.arange(encoding.width), factors)] = own
    j, in_y = int(counts.argmax()), int(np.isnan(targets).sum())
    name = "y" if in_y > counts[j] else f"X's {column_label(encoding.names, j)}"
    return f" ({name} is missing in {max(in_y, counts[j])} of {len(targets)} rows)"


def _design(numbers: Any, codes: Array, encoding: Encoding, pool: Pool) -> Design:
    if not encoding.levels:
        return as_design(numbers, pool)
    if sp.issparse(numbers):
        return trusted_csr(encoding.one_hots(numbers, codes), encoding.factors)
    return coded_design(numbers, codes, encoding.factors, encoding.d)
