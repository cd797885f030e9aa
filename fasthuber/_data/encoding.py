"""How a table's columns map to coefficients: one for a number, and one for each level."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import scipy.sparse as sp

from .._kernels.arrays import Array
from .frames import column_label


@dataclass(frozen=True)
class Encoding:
    width: int  # of the table
    names: Sequence[Any] | None
    levels: dict[int, list[Any]]  # of the categorical columns, by rising position

    @cached_property
    def factors(self) -> tuple[range, ...]:
        """The coefficients of each categorical column."""
        found, added = [], 0
        for j, levels in self.levels.items():
            found.append(range(j + added, j + added + len(levels)))
            added += len(levels) - 1
        return tuple(found)

    @property
    def d(self) -> int:
        return self.width + sum(len(levels) - 1 for levels in self.levels.values())

    def sources(self) -> Array:
        """The table's column that each coefficient belongs to."""
        sizes = np.ones(self.width, int)
        sizes[list(self.levels)] = [len(levels) for levels in self.levels.values()]
        return np.repeat(np.arange(self.width), sizes)

    def label(self, coefficient: int) -> str:
        """Of that coefficient's column, for messages."""
        return column_label(self.names, self.sources()[coefficient] if self.levels else coefficient)

    def with_spare_levels(self) -> "Encoding":
        """Each categorical column gains a last level, for labels that it has not seen."""
        return replace(self, levels={j: [*levels, None] for j, levels in self.levels.items()})

    def only(self, kept: Array) -> "Encoding":
        """Without the levels whose coefficients aren't `kept`."""
        levels = {
            j: [levels[k] for k in np.flatnonzero(kept[factor.start : factor.stop])]
            for (j, levels), factor in zip(self.levels.items(), self.factors, strict=True)
        }
        return replace(self, levels=levels)

    def coefficient_names(self) -> list[str]:
        """`distance` and `carrier[UA]`, all different."""
        names = []
        for j in range(self.width):
            name = f"x{j}" if self.names is None else str(self.names[j])
            if j not in self.levels:
                names.append(name)
            else:
                names += [f"{name}[{text}]" for text in _texts(self.levels[j])]
        return distinct(names)

    def one_hots(self, numbers: Any, codes: Array) -> Any:
        """Sparse numbers beside the one-hots of `codes`, as CSR."""
        numbers, n = sp.coo_array(numbers), len(codes)
        places = np.flatnonzero(~np.isin(self.sources(), list(self.levels)))
        rows = np.append(numbers.row, np.repeat(np.arange(n), codes.shape[1]))
        columns = np.append(places[numbers.col], codes)
        values = np.append(numbers.data, np.ones(codes.size))
        return sp.csr_array((values, (rows, columns)), shape=(n, self.d))


def _texts(levels: list[Any]) -> list[str]:
    """1 and "1" are different labels, so where texts clash they are shown as Python would."""
    texts = list(map(str, levels))
    return texts if len(set(texts)) == len(texts) else list(map(repr, levels))


def distinct(names: list[str]) -> list[str]:
    """A name that has been taken gets a number."""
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
