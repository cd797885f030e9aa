"""Numbers beside category codes. It stands for the one-hots of the codes, and never holds them."""

from dataclasses import replace
from typing import Any, Self

import numpy as np
import scipy.sparse as sp

from ..._kernels import scan
from ..._kernels.jit import Array
from ..._kernels.rows import Coded
from ..._kernels.tiles import Tile
from ..._kernels.vectors import QUAD
from ..design import TILE_ROWS, Design, aligned_zeros, frozen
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
            return dense_design(self._numbers)
        if np.isin(chosen, self.rows.numeric).all():
            return dense_design(self._numbers.take(np.searchsorted(self.rows.numeric, chosen), 1))
        return trusted_csr(self.array()[:, chosen])

    def tile(self, centre: Array) -> Tile:
        width = (len(self.rows.numeric) // QUAD + 1) * QUAD
        values, products = aligned_zeros(TILE_ROWS, width), aligned_zeros(self.d + 1, width)
        return super().tile(centre)._replace(values=values, products=products)

    def complete(self, tile: Tile, out: Array, places: Array | None = None) -> Array:
        places = np.arange(self.d + 1) if places is None else places
        size = out.shape[1]
        square, own = out[:size], np.minimum(places[np.append(self.rows.numeric, -1)], size - 1)
        out[places[:, None], own] = tile.products[:, : len(own)]
        diagonal = square[:, own[-1]].copy()  # a level's column is its own square
        diagonal[own] = square[own, own]
        square[own] = square[:, own].T
        np.fill_diagonal(square, diagonal)
        return out

    def array(self) -> Any:
        numbers, codes = self._numbers, self.codes()
        width, kind = self.stored // self.n, np.int32 if self.stored < 2**31 else np.int64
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
        size = scan.largest_size(self.rows.data, 0, self._numbers.size, 1)
        return float(np.maximum(size, 1.0))

    def common_columns(self) -> Array:
        return self.rows.numeric.astype(np.intp)

    def always_stored(self, columns: Array, weights: Array) -> Array:
        return np.isin(columns, self.rows.numeric)


def coded_design(numbers: Array, codes: Array, factors: tuple[range, ...], d: int) -> Design:
    """`codes` are columns within `factors`. The numbers take the other columns, in order."""
    numeric = np.ones(d, bool)
    for factor in factors:
        numeric[factor.start : factor.stop] = False
    arrays = np.asarray(numbers, np.float64), np.flatnonzero(numeric), codes
    data, places, flat = (frozen(np.ascontiguousarray(array).reshape(-1)) for array in arrays)
    return Categorical(
        Coded(data, places, flat.view("u4"), len(factors)), len(codes), d, False, factors
    )
