"""Turn an estimator's table, targets and weights into a `Block`, and note its `Origin`.

The option `missing` refuses gaps, drops their rows, or fills them and adds a 0/1 indicator column.
X's values aren't checked here, since a fit may do that as it goes.
"""

import numbers
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse as sp

from .._kernels.arrays import Array, frozen
from . import options
from .blocks import Block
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
from .inputs import (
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
from .table import SplitTable, Table, column_label

_COLUMN_BYTES = 128  # A fit takes at most this much memory for each used column.
_MISSING_HINT = (
    '; an estimator with missing="drop" leaves out such rows, '
    'and one with missing="indicator" keeps them'
)
_TARGET_HINT = '; an estimator with missing="drop" or "indicator" leaves out such rows'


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
    """An estimator's options for reading tables."""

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

    def learn(self, table: Table, y: Any, weights: Any, pool: Pool) -> tuple[Block, Origin]:
        """Read rows to fit, with the levels and gaps that they have."""
        n = table.shape[0]
        split = self.split(table)
        encoding = encoding_of(table, split)
        if self.missing == "indicator":
            row_weights = as_weights(1.0 if weights is None else weights, "sample_weight", n)
            has_target = ~np.isnan(as_column(require_targets(y), "y", n))
            encoding = with_indicators(encoding, split, row_weights * has_target)
        return self.encode(table, split, encoding, require_targets(y), weights, pool)

    def read(
        self,
        table: Table,
        encoding: Encoding,
        y: Any,
        weights: Any,
        pool: Pool,
        lenient: bool = False,
    ) -> tuple[Block, Origin]:
        """Read rows with the encoding of an earlier fit. y may be None.

        A level or a gap that the fit did not see is an error, unless `lenient` is true.
        """
        split = self.split(table, encoding, declared=False)
        data, origin = self.encode(table, split, encoding, y, weights, pool)
        if origin.unseen and not lenient:
            j, (_, value) = next(iter(origin.unseen.items()))
            raise ValueError(
                f"X's {column_label(table.names, j)} has {value}, which the model was not fitted "
                "with. Only predict takes such rows: leave them out"
            )
        return data, origin

    def read_chunk(
        self, table: Table, old: Encoding | None, y: Any, weights: Any, pool: Pool
    ) -> tuple[Block, Origin]:
        """Read and check a stream's chunk, whose new levels and columns add to the `old` ones."""
        known = replace(old, used=None) if old else None
        split = self.split(table, known)
        encoding = (known or encoding_of(table, split)).with_levels_of(split.factors)
        data, origin = self.encode(table, split, encoding, require_targets(y), weights, pool)
        origin.check(data.X, pool)
        # A stream that has used all columns goes on with all.
        if not len(data.y) or (old and old.used is None):
            return data, origin
        return compacted(data, origin, pool, old.used if old else None)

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
    ) -> tuple[Block, Origin]:
        """Code the factors, refuse, fill or drop the gaps, and build the design matrix.

        That is None if no row is left.
        """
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
        dropped = n - len(targets) + len(void)
        origin = Origin(encoding, n, dropped, kept, void, gaps, _MISSING_HINT)
        design: Any = _design(numbers, codes, encoding, pool) if len(targets) else None
        data = Block(design, targets, row_weights)
        return data, origin._replace(unseen=_described(unseen, split, data, origin))


def _described(
    unseen: dict[int, Array], split: SplitTable, data: Block, origin: Origin
) -> dict[int, tuple[Array, str]]:
    """Return `Origin.unseen`. An unseen level or gap matters only in a row that has weight."""
    found = {}
    for j, given in unseen.items():
        mask, labels = origin.kept(given), split.factors.get(j)
        if data.weights_or_ones[mask].any():
            code = origin.kept(labels.codes)[mask.argmax()] if labels else -1
            found[j] = (
                mask,
                f"the level {labels.levels[code]!r}" if labels and code >= 0 else "a gap",
            )
    return found


def require_rows(origin: Origin) -> None:
    if origin.dropped == origin.total:
        raise ValueError(
            f"Every row has a missing value{origin.worst_gaps}, so none is left. "
            'With missing="indicator", gaps in X keep their rows'
        )


def compacted(
    data: Block, origin: Origin, pool: Pool, known: Array | None = None
) -> tuple[Block, Origin]:
    """Leave out the empty columns of a sparse X, but for those that are `known` already."""
    used = used_columns(data.X, known)
    encoding = replace(origin.encoding, used=used)
    options.check_memory(encoding.d, "used columns of X", _COLUMN_BYTES)
    return data._replace(X=renumbered(data.X, used, pool)), origin._replace(encoding=encoding)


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
