"""Numbers beside category codes. It stands for the one-hots of the codes, and never holds them."""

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

    def _with(self, numbers: Array, codes: Array) -> Self:
        rows = self.rows._replace(data=frozen(numbers.reshape(-1)), codes=frozen(codes.reshape(-1)))
        return replace(self, rows=rows, n=len(codes))

    def __getitem__(self, part: slice) -> Self:
        return self._with(self._numbers[part], self.codes()[part])

    def take(self, chosen: Array) -> Design:
        return self._with(self._numbers.take(chosen, 0), self.codes().take(chosen, 0))

    def columns(self, chosen: Array) -> Design:
        if np.array_equal(chosen, self.rows.numeric):
            return dense_design(self._numbers).on(self.compiled)
        if np.isin(chosen, self.rows.numeric).all():
            places = np.searchsorted(self.rows.numeric, chosen)
            return dense_design(self._numbers.take(places, 1)).on(self.compiled)
        return trusted_csr(self.array()[:, chosen]).on(self.compiled)

    def matmat(self, thetas: Array) -> Array:
        product = self._numbers @ thetas[self.rows.numeric]
        for column in self.codes().T:
            product += thetas.take(column, axis=0)
        product += thetas[-1]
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
        numbers, codes = self._numbers, self.codes()
        width = self.stored // self.n
        kind = np.int32 if self.stored < 2**31 else np.int64
        data, indices = np.ones((self.n, width)), np.empty((self.n, width), kind)
        count = numbers.shape[1]
        data[:, :count], indices[:, :count], indices[:, count:] = numbers, self.rows.numeric, codes
        starts = np.arange(0, self.stored + 1, width, dtype=kind)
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
        return np.isin(columns, self.rows.numeric)


def coded_design(numbers: Array, codes: Array, factors: tuple[range, ...], d: int) -> Design:
    """`codes` are columns within `factors`. The numbers take the other columns, in order."""
    starts, stops = [0, *(f.stop for f in factors)], [*(f.start for f in factors), d]
    numeric = np.concatenate(list(map(np.arange, starts, stops)))
    arrays = np.asarray(numbers, np.float64), numeric, codes
    data, places, flat = (frozen(np.ascontiguousarray(array).reshape(-1)) for array in arrays)
    return Categorical(
        Coded(data, places, flat.view("u4"), len(factors)), len(codes), d, False, factors
    )
