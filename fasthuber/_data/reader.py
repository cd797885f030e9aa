"""Turn an estimator's table, targets and weights into the design matrix and vectors of a fit.

A factor is a categorical column, and its levels are its distinct labels. A gap is a missing value.
The option `missing` refuses gaps, drops their rows, or fills them and adds a 0/1 indicator column.
An `Encoding` records which coefficients each column of the table has.
"""

import numbers
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse as sp

from .._kernels.arrays import Array, frozen
from . import options
from .design import Design
from .encoding import (
    Encoding,
    filled,
    kept_rows,
    lies_in_file,
    most_gaps,
    rows_with_gaps,
    with_indicators,
)
from .frames import Labels, column_label
from .inputs import (
    Data,
    Origin,
    as_column,
    as_design,
    as_weights,
    check_indexes,
    check_values,
    require_targets,
)
from .layouts import coded_design, renumbered, trusted_csr, used_columns
from .pool import Pool
from .table import SplitTable, Table

_COLUMN_BYTES = 128  # A fit takes at most this much memory for each used column.
_MISSING_HINT = (
    '; an estimator with missing="drop" leaves out such rows, '
    'and one with missing="indicator" keeps them'
)
_TARGET_HINT = '; an estimator with missing="drop" or "indicator" leaves out such rows'


class Rows(NamedTuple):
    """Holds the rows that were read. X's values aren't yet checked: a fit may do so as it goes."""

    data: Data  # without the dropped rows; X is None if that leaves none
    origin: Origin
    total: int  # the number of rows given, dropped ones included
    factors: dict[int, Labels]  # each factor's labels in the rows given, by column
    # For a prediction: masks of the rows whose level or gap the fit did not see, by column. Such a
    # level has been read as its column's first, and such a gap as its mean.
    unseen: dict[int, Array]
    void: Array  # rows of a memory map that lack a target, and stay in `data` with no weight

    @property
    def dropped(self) -> int:
        return self.total - len(self.data.y) + len(self.void)

    def kept(self, values: Array) -> Array:
        """From one value for each row that was given, select those of the rows that were kept."""
        return values if self.origin.rows is None else values[self.origin.rows]

    def spread(self, values: Array) -> Array:
        """Put values back among all the rows that were given, with NaN for the dropped ones."""
        if not self.dropped:
            return values
        out = np.full((self.total, *values.shape[1:]), np.nan)
        out[self.kept(np.arange(self.total))] = values
        out[self.void] = np.nan
        return out

    def unseen_label(self, j: int) -> str:
        """Describe, for a message, the first value in column `j` that the fit did not see."""
        code = (
            self.kept(self.factors[j].codes)[self.unseen[j].argmax()] if j in self.factors else -1
        )
        return "a gap" if code < 0 else f"the level {self.factors[j].levels[code]!r}"

    def require_some(self) -> None:
        if not len(self.data.y):
            raise ValueError(
                f"Every row has a missing value{self.origin.gaps}, so none is left. "
                'With missing="indicator", gaps in X keep their rows'
            )

    def compact(self, pool: Pool, known: Array | None = None) -> "Rows":
        """Leave out the empty columns of a sparse X, but for those that are `known` already."""
        used = used_columns(self.data.X, known)
        encoding = replace(self.origin.encoding, used=used)
        options.check_memory(encoding.d, "used columns of X", _COLUMN_BYTES)
        return self._replace(
            data=self.data._replace(X=renumbered(self.data.X, used, pool)),
            origin=self.origin._replace(encoding=encoding),
        )

    def checked(self, pool: Pool) -> Data:
        if len(self.data.y):
            self.origin.check(self.data.X, pool)
        return self.data


def positions(
    chosen: Iterable[Any], names: Sequence[Any] | None, width: int, option: str
) -> set[int]:
    """Find the columns that are given by name or by position. A name takes precedence."""
    found = set()
    named = {name: j for j, name in enumerate(() if names is None else names)}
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
    """Holds an estimator's options for reading tables, and applies them."""

    listed: tuple[Any, ...] = ()  # names or positions of columns to read as factors
    missing: str = "raise"
    categories: bool = True  # Otherwise categories of numbers are numbers, as in scikit-learn.

    @classmethod
    def of(cls, categorical_features: Any, missing: Any) -> "Reader":
        options.choice("missing", missing, ("raise", "drop", "indicator"))
        if isinstance(categorical_features, str) and categorical_features == "from_dtype":
            return cls((), missing)
        return cls(
            options.columns("categorical_features", categorical_features, "from_dtype"), missing
        )

    def split(
        self, table: Table, fitted: Encoding | None = None, declared: bool = True
    ) -> SplitTable:
        """Split the columns into numbers and factors, by the `fitted` encoding or the options."""
        if fitted and table.shape[1] != fitted.width:
            raise ValueError(
                f"X has {table.shape[1]} features, but fasthuber is expecting {fitted.width} "
                "features as input"
            )
        if not self.categories:
            return table.decoded().split()
        if fitted:
            split = table.split(fitted.levels, declared=declared)
            fitted.check_types(split.factors)
            return split
        listed = positions(self.listed, table.names, table.shape[1], "categorical_features")
        return table.split(listed, from_dtype=True)

    def learn(self, table: Table, y: Any, weights: Any, pool: Pool) -> Rows:
        """Read rows to fit, with the levels and gaps that they have."""
        n = table.shape[0]
        split = self.split(table)
        encoding = encoding_of(table, split)
        if self.missing == "indicator":
            row_weights = as_weights(1.0 if weights is None else weights, "sample_weight", n)
            has_target = ~np.isnan(as_column(require_targets(y), "y", n))
            encoding = with_indicators(encoding, split, row_weights * has_target)
        rows = self.encode(table, split, encoding, require_targets(y), weights, pool)
        rows.require_some()
        return rows

    def read(
        self,
        table: Table,
        encoding: Encoding,
        y: Any,
        weights: Any,
        pool: Pool,
        lenient: bool = False,
    ) -> Rows:
        """Read rows with the encoding of an earlier fit. y may be None.

        A level or a gap that the fit did not see is an error, unless `lenient` is true.
        """
        rows = self.encode(
            table, self.split(table, encoding, declared=False), encoding, y, weights, pool
        )
        if rows.unseen and not lenient:
            j = next(iter(rows.unseen))
            raise ValueError(
                f"X's {column_label(table.names, j)} has {rows.unseen_label(j)}, which the model "
                "was not fitted with. Only predict takes such rows: leave them out"
            )
        return rows

    def complete(self, fitted: Array, y: Any, weights: Any) -> tuple[Array, Array, Array | None]:
        """Return the targets, the predictions `fitted` and the weights.

        Unless gaps are refused, rows whose target or prediction is NaN are left out.
        """
        y = as_column(y, "y", len(fitted))
        kept = slice(None) if self.missing == "raise" else ~(np.isnan(fitted) | np.isnan(y))
        self._check_targets(y)
        weights = None if weights is None else as_weights(weights, "sample_weight", len(y))[kept]
        return y[kept], fitted[kept], weights

    def _check_targets(self, y: Array) -> None:
        check_values(
            y if self.missing == "raise" else np.where(np.isnan(y), 0.0, y), "y", hint=_TARGET_HINT
        )

    def encode(
        self, table: Table, split: SplitTable, encoding: Encoding, y: Any, weights: Any, pool: Pool
    ) -> Rows:
        """Code the factors, refuse, fill or drop the gaps, and build the design matrix."""
        n = table.shape[0]
        numbers = split.numbers
        keeps_gaps = encoding.means is not None
        codes, unseen = _codes(split, encoding, n)
        if self.missing == "raise" and (codes < 0).any():
            row, k = np.argwhere(codes < 0)[0]
            where = f"row {row}, {column_label(table.names, list(encoding.levels)[k])}"
            raise ValueError(f"X has a missing value at {where}{_MISSING_HINT}")
        if keeps_gaps:
            numbers, unseen_gaps = filled(numbers, encoding)
            unseen |= unseen_gaps
        elif self.missing != "raise" and sp.issparse(numbers):
            numbers = as_design(numbers, pool).array()  # The search for gaps needs valid CSR.

        targets = np.broadcast_to(0.0, n) if y is None else as_column(y, "y", n)
        row_weights = None if weights is None else as_weights(weights, "sample_weight", n)
        if y is not None:
            self._check_targets(targets)
        check_indexes(X=table, y=y, sample_weight=weights)

        # Drop the rows that still have a gap. If most do, note the worst column for messages.
        kept, void, gaps = None, np.empty(0, np.intp), ""
        if self.missing != "raise":
            in_x, in_y = rows_with_gaps(numbers, codes), np.isnan(targets)
            if lies_in_file(numbers) and in_y.any() and not in_y.all() and not in_x.any():
                # Rather than copy a whole file, give those rows no weight.
                void, targets = np.flatnonzero(in_y), frozen(np.nan_to_num(targets))
                row_weights = frozen(~in_y * (1.0 if row_weights is None else row_weights))
            elif in_x.any() or in_y.any():
                kept = np.flatnonzero(~(in_x | in_y))
        if kept is not None:
            if 2 * len(kept) < n and not keeps_gaps:
                gaps = most_gaps(numbers, codes, targets, encoding)
            numbers, codes, targets = kept_rows(numbers, kept), codes[kept], frozen(targets[kept])
            row_weights = None if row_weights is None else frozen(row_weights[kept])
            unseen = {j: mask[kept] for j, mask in unseen.items()}
        # An unseen level or gap matters only in a row of positive weight.
        unseen = {
            j: mask
            for j, mask in unseen.items()
            if (mask if row_weights is None else mask & (row_weights > 0)).any()
        }
        design: Any = _design(numbers, codes, encoding, pool) if len(targets) else None
        return Rows(
            Data(design, targets, row_weights),
            Origin(encoding, kept, _MISSING_HINT, gaps),
            n,
            split.factors,
            unseen,
            void,
        )


def encoding_of(table: Table, split: SplitTable) -> Encoding:
    return Encoding(
        table.shape[1], table.names, {j: labels.levels for j, labels in split.factors.items()}
    )


def _codes(split: SplitTable, encoding: Encoding, n: int) -> tuple[Array, dict[int, Array]]:
    """Find the coefficient of each row's level in each factor, or −1 for a gap that isn't kept.

    The second result has, by column, a mask of the rows whose level the encoding lacks. Those rows
    get the factor's first level.
    """
    codes, unseen = np.empty((n, len(encoding.levels)), np.int32), {}
    for k, ((j, levels), factor) in enumerate(
        zip(encoding.levels.items(), encoding.factors, strict=True)
    ):
        # A place counts within the encoding's levels, and `len(levels)` marks an unseen level.
        labels = split.factors[j]
        gap = -1
        if encoding.means is not None:
            gap = len(levels) - 1 if levels[-1] is None else len(levels)
        places = labels.codes
        if labels.levels != levels or gap >= 0:
            # A missing label's code, −1, picks the last entry.
            places = np.array([*encoding.places_of(j, labels), gap], np.int32).take(places)
        if places.max() == len(levels):
            unseen[j] = places == len(levels)
            places = np.where(unseen[j], 0, places)
        codes[:, k] = (
            places + factor.start
            if places.min() >= 0
            else np.where(places < 0, -1, places + factor.start)
        )
    return codes, unseen


def _design(numbers: Any, codes: Array, encoding: Encoding, pool: Pool) -> Design:
    if not encoding.levels:
        return as_design(numbers, pool)
    if sp.issparse(numbers):
        return trusted_csr(encoding.one_hots(numbers, codes), encoding.factors)
    return coded_design(numbers, codes, encoding.factors, encoding.d)
