"""Store a design matrix that has categorical columns, without forming their one-hot columns.

A categorical column is called a factor, and X has a column for each of its levels. A row stores its
numeric values, and one code for each factor: the index of the column of X in which it has a 1.
"""

from dataclasses import replace
from typing import Any, Self

import numpy as np
import scipy.sparse as sp

from ..._kernels.arrays import Array, frozen
from ..._kernels.layouts import Coded
from ..design import Design, largest_magnitude
from .csr import trusted_csr
from .dense import dense_design


class Categorical(Design):
    """A design of numbers and codes. `rows.numeric` lists the columns that hold the numbers, and
    `rows.factors` is the number of factors.
    """

    @property
    def _numbers(self) -> Array:
        width = len(self.rows.numeric)
        return self.rows.data[: self.n * width].reshape(self.n, width)

    def codes(self) -> Array:
        return self.rows.codes[: self.n * self.rows.factors].reshape(self.n, self.rows.factors)

    @property
    def stored(self) -> int:
        return self.n * (len(self.rows.numeric) + self.rows.factors)

    @property
    def gram_cost(self) -> float:
        return self.stored / self.n / 2

    def _with_rows(self, numbers: Array, codes: Array) -> Self:
        """Return a design with the same columns and other rows."""
        rows = self.rows._replace(data=frozen(numbers.reshape(-1)), codes=frozen(codes.reshape(-1)))
        return replace(self, rows=rows, n=len(codes))

    def __getitem__(self, part: slice) -> Self:
        return self._with_rows(self._numbers[part], self.codes()[part])

    def take(self, chosen: Array) -> Design:
        return self._with_rows(self._numbers.take(chosen, 0), self.codes().take(chosen, 0))

    def columns(self, chosen: Array) -> Design:
        if np.array_equal(chosen, self.rows.numeric):
            return dense_design(self._numbers).on(self.compiled)
        if self._is_numeric(chosen).all():
            places = np.searchsorted(self.rows.numeric, chosen)
            return dense_design(self._numbers.take(places, 1)).on(self.compiled)
        return trusted_csr(self.array()[:, chosen]).on(self.compiled)

    def matmat(self, thetas: Array) -> Array:
        product = self._numbers @ thetas[self.rows.numeric]
        for column in self.codes().T:
            product += thetas.take(column, axis=0)
        product += thetas[-1]  # the intercepts
        return product

    def presence(self, weights: Array) -> Array:
        sums = np.zeros(self.d)
        sums[self.rows.numeric] = weights.sum()
        for column in self.codes().T:
            sums += np.bincount(column, weights, self.d)
        return sums

    def _product(self, w: Array) -> Array:
        product = np.einsum("ij,j", self._numbers, w[self.rows.numeric])
        for column in self.codes().T:
            product += w.take(column)
        return product

    def array(self) -> Any:
        """Build the CSR array. Each row holds its numbers, and then a 1 for each factor."""
        numbers, codes = self._numbers, self.codes()
        per_row = self.stored // self.n
        n_numeric = numbers.shape[1]
        index_type = np.int32 if self.stored < 2**31 else np.int64
        data = np.ones((self.n, per_row))
        data[:, :n_numeric] = numbers
        indices = np.empty((self.n, per_row), index_type)
        indices[:, :n_numeric] = self.rows.numeric
        indices[:, n_numeric:] = codes
        starts = np.arange(0, self.stored + 1, per_row, dtype=index_type)
        return sp.csr_array((data.ravel(), indices.ravel(), starts), shape=(self.n, self.d))

    def toarray(self) -> Array:
        out = np.zeros((self.n, self.d))
        out[:, self.rows.numeric] = self._numbers
        out[np.arange(self.n)[:, None], self.codes()] = 1.0
        return out

    def largest(self) -> float:
        return float(np.maximum(largest_magnitude(self._numbers), 1.0))

    def common_columns(self) -> Array:
        return self.rows.numeric.astype(np.intp)

    def always_stored(self, columns: Array, weights: Array) -> Array:
        return self._is_numeric(columns)

    def _is_numeric(self, columns: Array) -> Array:
        mask = np.zeros(self.d, bool)
        mask[self.rows.numeric] = True
        return mask[columns]


def coded_design(numbers: Array, codes: Array, factors: tuple[range, ...], d: int) -> Design:
    """Build a design of `d` columns from numbers and codes, which both have a row per row of X.

    `factors` gives the range of columns of each factor, and its codes must lie in that range. The
    numbers fill the other columns, in order.
    """
    # The numeric columns are the gaps before, between and after the factors.
    gap_starts = [0, *(f.stop for f in factors)]
    gap_stops = [*(f.start for f in factors), d]
    numeric = np.concatenate(list(map(np.arange, gap_starts, gap_stops)))
    arrays = np.asarray(numbers, np.float64), numeric, codes
    data, numeric, flat_codes = (frozen(np.ascontiguousarray(a).reshape(-1)) for a in arrays)
    rows = Coded(data, numeric, flat_codes.view("u4"), len(factors))
    return Categorical(rows, len(codes), d, mapped=False, factors=factors)
