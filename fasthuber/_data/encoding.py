"""Map a table's columns, levels and gaps to a model's coefficients.

A numeric column has one coefficient, and a second if its gaps have a 0/1 indicator. A factor has
one for each of its levels.
"""

import tempfile
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import scipy.sparse as sp

from .._kernels.arrays import Array
from .design import BLOCK_VALUES
from .labels import Labels, in_order
from .layouts import is_mapped
from .table import SplitTable, column_label


@dataclass(frozen=True)
class Encoding:
    width: int  # the number of columns of the table
    names: Sequence[Any] | None
    # The levels of each factor, by rising position. A last level of None stands for a gap.
    levels: dict[int, list[Any]]
    means: Array | None = None  # the means of the numeric columns, if those stand in for gaps
    gaps: tuple[int, ...] = ()  # the numeric columns whose gaps have a coefficient
    # If a sparse matrix has empty columns, only these have a coefficient.
    used: Array | None = None

    @cached_property
    def _coefficient_counts(self) -> Array:
        """The number of each column's coefficients."""
        counts = np.ones(self.width, int)
        counts[list(self.levels)] = [len(levels) for levels in self.levels.values()]
        counts[list(self.gaps)] = 2
        return counts

    @cached_property
    def factors(self) -> tuple[range, ...]:
        """The coefficients of each categorical column."""
        stops = (
            np.cumsum(self._coefficient_counts)[list(self.levels)].tolist() if self.levels else []
        )
        return tuple(
            range(stop - len(levels), stop)
            for stop, levels in zip(stops, self.levels.values(), strict=True)
        )

    @property
    def d(self) -> int:
        """The number of coefficients, without the intercept."""
        if self.used is not None:
            return len(self.used)
        return self.width + len(self.gaps) + sum(len(levels) - 1 for levels in self.levels.values())

    @property
    def numeric(self) -> list[int]:
        """The positions of the numeric columns."""
        return [j for j in range(self.width) if j not in self.levels]

    def sources(self) -> Array:
        """Return the table's column that each coefficient belongs to."""
        if self.used is not None:
            return self.used
        return np.repeat(np.arange(self.width), self._coefficient_counts)

    def widened(self, coefs: Array) -> Array:
        """Put coefficients, which run along the last axis, among zeros for the empty columns."""
        if self.used is None:
            return coefs
        whole = np.zeros((*coefs.shape[:-1], self.width))
        whole[..., self.used] = coefs
        return whole

    def narrowed(self, coefs: Array) -> Array:
        """Undo `widened`."""
        return coefs if self.used is None else coefs[..., self.used]

    def label(self, coefficient: int) -> str:
        """Name the column that a coefficient belongs to, for a message."""
        if self.d == self.width and not self.levels:
            return column_label(self.names, coefficient)
        return column_label(self.names, self.sources()[coefficient])

    @cached_property
    def _places(self) -> dict[Any, dict[Any, int]]:
        """Look-up tables of levels, each built on first need."""
        return {}

    def places_of(self, j: int, labels: Labels) -> list[int]:
        """Find where each of `labels.levels` lies among the levels of column `j`.

        A level that the column lacks gets the place just past its last level.
        """
        levels, value_of = self.levels[j], labels.value_of
        if labels.levels == levels:
            return list(range(len(levels)))
        if (j, value_of) not in self._places:
            values = map(value_of, levels) if value_of else levels
            self._places[j, value_of] = dict(zip(values, range(len(levels)), strict=True))
        places = self._places[j, value_of]
        wanted = map(value_of, labels.levels) if value_of else labels.levels
        return [places.get(value, len(levels)) for value in wanted]

    @cached_property
    def _kinds(self) -> dict[int, set[str]]:
        return {j: _kinds(levels) for j, levels in self.levels.items()}

    def check_types(self, factors: dict[int, Labels]) -> None:
        """Refuse a factor none of whose labels has a type of the fit's, as zip codes read anew."""
        for j, labels in factors.items():
            if not labels.levels or labels.value_of:
                continue
            old, new = self._kinds[j], _kinds(labels.levels)
            if old and not old & new:
                raise ValueError(
                    f"X's {column_label(self.names, j)} holds {' and '.join(sorted(new))}, such as "
                    f"{labels.levels[0]!r}, but in the fit it held {' and '.join(sorted(old))}, "
                    f"such as {self.levels[j][0]!r}: convert it to that type"
                )

    def indicators(self) -> Array:
        """List the coefficients that stand for gaps."""
        if self.means is None:
            return np.empty(0, np.intp)
        columns = [*self.gaps, *(j for j, levels in self.levels.items() if levels[-1] is None)]
        return np.sort(np.cumsum(self._coefficient_counts)[columns] - 1)

    def with_levels_of(self, factors: dict[int, Labels]) -> "Encoding":
        """Add the new levels of `factors`, in the order that one fit of all rows would have."""
        levels = dict(self.levels)
        for j, old in self.levels.items():
            labels = factors[j]
            new = [
                level
                for level, k in zip(labels.levels, self.places_of(j, labels), strict=True)
                if k == len(old)
            ]
            if new:
                # Sorted levels stay sorted, and a dtype that lists them all gives its order.
                levels[j] = old + new
                if old == in_order(old) and labels.levels == in_order(labels.levels):
                    levels[j] = in_order(levels[j])
                elif labels.declared and set(labels.levels) == set(levels[j]):
                    levels[j] = labels.levels
        return self if levels == self.levels else replace(self, levels=levels)

    def places_of_coefficients(self, other: "Encoding") -> Array:
        """Find the place here of each coefficient of `other`, or −1 if there is none.

        Columns match by position, and levels by label.
        """
        columns = other.sources()
        if not (self.levels or self.gaps or other.levels or other.gaps):
            return np.where(columns < self.width, columns, -1)
        places = np.full(len(columns), -1)
        here, there = self.sources(), np.searchsorted(columns, np.arange(other.width + 1))
        for j in range(min(self.width, other.width)):
            start, stop = np.searchsorted(here, [j, j + 1])
            found = np.arange(there[j + 1] - there[j])
            if j in self.levels and j in other.levels:
                found = np.array(self.places_of(j, Labels(found, other.levels[j])))
            if (j in self.levels) == (j in other.levels):
                places[there[j] : there[j + 1]] = np.where(start + found < stop, start + found, -1)
        return places

    def only(self, kept: Array) -> "Encoding":
        """Remove the levels whose coefficients aren't `kept`."""
        levels = {
            j: [levels[k] for k in np.flatnonzero(kept[factor.start : factor.stop])]
            for (j, levels), factor in zip(self.levels.items(), self.factors, strict=True)
        }
        return replace(self, levels=levels)

    def coefficient_names(self) -> list[str]:
        """Give unique names, such as `distance`, `distance[missing]` and `carrier[UA]`."""
        names, gaps = [], set(self.gaps)
        for j in range(self.width) if self.used is None else self.used.tolist():
            name = f"x{j}" if self.names is None else str(self.names[j])
            if j in self.levels:
                names += [f"{name}[{text}]" for text in _texts(self.levels[j])]
            else:
                names += [name, f"{name}[missing]"] if j in gaps else [name]
        return distinct(names)

    def one_hots(self, numbers: Any, codes: Array) -> Any:
        """Build a CSR design matrix from sparse `numbers` and a 0/1 column for each level.

        `codes[i, k]` is the coefficient of row `i`'s level in factor `k`.
        """
        numbers, n = sp.coo_array(numbers), len(codes)
        places = np.flatnonzero(~np.isin(self.sources(), list(self.levels)))
        rows = np.append(numbers.row, np.repeat(np.arange(n), codes.shape[1]))
        columns = np.append(places[numbers.col], codes)
        values = np.append(numbers.data, np.ones(codes.size))
        return sp.csr_array((values, (rows, columns)), shape=(n, self.d))


def _kinds(levels: list[Any]) -> set[str]:
    types = {kind.__name__ for kind in set(map(type, levels))} - {"NoneType"}
    return {{"str": "text", "bytes": "bytes"}.get(name, "numbers") for name in types}


def _texts(levels: list[Any]) -> list[str]:
    """Write levels as text. If two would look alike, as 1 and "1" do, all are written by `repr`."""
    texts = ["missing" if level is None else str(level) for level in levels]
    if len(set(texts)) == len(texts):
        return texts
    return ["missing" if level is None else repr(level) for level in levels]


def distinct(names: list[str]) -> list[str]:
    """Make names unique by numbering the repeats: `a`, `a #2`, `a #3`."""
    taken = set(names)
    if len(taken) == len(names):
        return names
    uses: Counter[str] = Counter()
    found = []
    for name in names:
        uses[name] += 1
        new = name
        while uses[name] > 1 and (new := f"{name} #{uses[name]}") in taken:
            uses[name] += 1
        taken.add(new)
        found.append(new)
    return found


# Gaps
# ----
# A gap in a numeric column is filled with the column's weighted mean, and a 0/1 indicator column
# marks it. A gap in a categorical column becomes one more level. Below, `numbers` holds the
# numeric columns with NaN for a gap, and `codes` the categorical ones with −1 for a gap.

INDICATOR_NEEDS = 'missing="indicator" needs a frame or a dense array in memory, given to fit: '
INDICATOR_NEEDS += 'for {}, use missing="drop", or fill the gaps and add their indicators yourself'


def rows_with_gaps(numbers: Any, codes: Array) -> Array:
    """Mark the rows of X that have a gap."""
    missing = np.zeros(len(codes), bool)
    for column in codes.T:
        missing |= column < 0
    if not sp.issparse(numbers):
        # Only a NaN makes a sum of squares NaN. On short rows, `max` is several times slower.
        return missing | np.isnan(np.einsum("ij,ij->i", numbers, numbers))
    for start in range(0, numbers.nnz, BLOCK_VALUES):
        places = start + np.flatnonzero(np.isnan(numbers.data[start : start + BLOCK_VALUES]))
        missing[
            np.searchsorted(numbers.indptr, places.astype(numbers.indptr.dtype), "right") - 1
        ] = True
    return missing


def lies_in_file(numbers: Any) -> bool:
    return is_mapped(numbers.data if sp.issparse(numbers) else numbers)


def kept_rows(numbers: Any, kept: Array) -> Any:
    """Copy some rows. Those of a memory map go to a temporary file, which is mapped in turn."""
    if not (lies_in_file(numbers) and len(kept) and numbers.size):
        return numbers[kept]
    parts = np.array_split(kept, min(numbers.size // BLOCK_VALUES + 1, len(kept)))

    def spilled(piece_of: Callable[[Array], Array], dtype: Any) -> Array:
        with tempfile.TemporaryFile() as file:
            for part in parts:
                file.write(np.ascontiguousarray(piece_of(part), dtype).tobytes())
            file.write(bytes(8))  # An empty file can't be mapped.
            file.flush()
            return np.memmap(file, dtype, "r")[: -8 // np.dtype(dtype).itemsize]

    if not sp.issparse(numbers):
        return spilled(lambda part: numbers[part], numbers.dtype).reshape(len(kept), -1)
    data = spilled(lambda part: numbers[part].data, numbers.dtype)
    indices = spilled(lambda part: numbers[part].indices, numbers.indices.dtype)
    indptr = np.append(0, np.diff(numbers.indptr)[kept].cumsum()).astype(numbers.indptr.dtype)
    return sp.csr_array((data, indices, indptr), (len(kept), numbers.shape[1]))


def most_gaps(numbers: Any, codes: Array, targets: Array, encoding: Encoding) -> str:
    """Write a remark, for an error, on the column of X or y that lacks the most values."""
    counts = np.zeros(encoding.width, int)
    factors = list(encoding.levels)
    counts[factors] = (codes < 0).sum(axis=0)
    if sp.issparse(numbers):
        numeric_counts = np.bincount(
            numbers.indices[np.isnan(numbers.data)], minlength=numbers.shape[1]
        )
    else:
        numeric_counts = np.isnan(numbers).sum(axis=0)
    counts[np.delete(np.arange(encoding.width), factors)] = numeric_counts
    j = int(counts.argmax())
    in_y = int(np.isnan(targets).sum())
    name = "y" if in_y > counts[j] else f"X's {column_label(encoding.names, j)}"
    return f" ({name} is missing in {max(in_y, counts[j])} of {len(targets)} rows)"


def with_indicators(encoding: Encoding, split: SplitTable, weights: Array) -> Encoding:
    """Add the columns' means to an encoding, and a coefficient for each column that has gaps.

    In numeric columns, only the rows of positive weight count.
    """
    numbers = split.numbers
    has_weight = weights > 0
    if sp.issparse(numbers) or is_mapped(numbers):
        raise ValueError(INDICATOR_NEEDS.format("sparse data or a memory map"))
    means, gaps = np.zeros(numbers.shape[1]), []
    for k, (j, column) in enumerate(zip(encoding.numeric, numbers.T, strict=True)):
        known = np.isfinite(column) & has_weight
        if known.any():
            means[k] = np.average(column[known].astype(np.float64), weights=weights[known])
        if (np.isnan(column) & has_weight).any():
            gaps.append(j)
    levels = {
        j: [*old, None] if (split.factors[j].codes < 0).any() else old
        for j, old in encoding.levels.items()
    }
    return replace(encoding, levels=levels, means=means, gaps=tuple(gaps))


def filled(numbers: Any, encoding: Encoding) -> tuple[Array, dict[int, Array]]:
    """Fill the gaps with the encoding's means, and insert each indicator after its column.

    The second result has, for each column with gaps but no indicator, a mask of those gaps.
    """
    if sp.issparse(numbers):
        raise ValueError(INDICATOR_NEEDS.format("sparse data"))
    is_gap = np.isnan(numbers)
    positions = np.array(encoding.numeric, int)
    if not (encoding.gaps or is_gap.any()):
        return numbers, {}
    has_indicator = np.isin(positions, encoding.gaps)
    unseen = {
        int(positions[k]): is_gap[:, k] for k in np.flatnonzero(is_gap.any(axis=0) & ~has_indicator)
    }
    numbers = np.where(is_gap, np.asarray(encoding.means), numbers)
    places = np.flatnonzero(has_indicator) + 1
    return np.insert(numbers, places, is_gap[:, has_indicator], axis=1), unseen
