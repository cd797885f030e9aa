"""Which rows a stochastic method visits, and in what order."""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np

from .._kernels.arrays import Array
from .._kernels.backend import compiled_kernels
from .alias import ROWS_PER_CALL, AliasTable, draw_from, table_of
from .design import Design
from .pool import Pool

_DRAWS_PER_THREAD = 1 << 15  # It takes this many draws to pay for waking a thread.
_LEAST_CHANCE = 1e-290  # The reciprocal of a smaller probability would overflow.
# A run of neighbouring rows takes two pages of memory, which the hardware reads ahead.
_RUN_BYTES = 8 << 10
_TILE_RUNS = 48  # A tile holds this many runs, which fit in a core's own cache.
# Small data gets shorter runs, so that sorted rows still come in this many pieces.
_LEAST_RUNS = 1024
_SWEEP_RUN = 16  # A sweep visits this many neighbouring rows together.
_MOST_VISITS = 64  # A sweep visits one row at most this often, however important it is.


class RowOrder(ABC):
    """The rows of each epoch. Any stretch of one can be asked for, from any thread."""

    n: int

    @abstractmethod
    def next_epoch(self) -> None: ...

    @abstractmethod
    def rows(self, start: int, stop: int) -> Array: ...


class Sampler(RowOrder):
    """A row order in which each row's expected count is known."""

    def __init__(self, n: int, seed: int, chances: Array | None = None) -> None:
        """Without `chances`, all rows have the same."""
        self.n, self._seed, self._first, self._chances = n, seed, -n, chances

    def next_epoch(self) -> None:
        self._first += self.n

    @abstractmethod
    def _draw(self, start: int, out: Array) -> None: ...

    def rows(self, start: int, stop: int) -> Array:
        out = np.empty(stop - start, np.int64)
        self._draw(start, out)
        return out

    def fill(self, start: int, out: Array, pool: Pool) -> None:
        """Write the rows from `start` on into `out`."""
        size = min(max(-(-len(out) // pool.threads), _DRAWS_PER_THREAD), ROWS_PER_CALL)
        list(pool.map(lambda k: self._draw(start + k, out[k : k + size]), range(0, len(out), size)))

    def factors(self, weights: Array | None = None, out: Array | None = None) -> Array:
        """`weightᵢ / (n P(i))`, which makes a drawn gradient unbiased; 0 for rows never drawn."""
        out = np.empty(self.n) if out is None else out
        if self._chances is None:
            out[:] = 1.0 if weights is None else weights
        else:
            out[:] = 0.0
            share = 1 / self.n if weights is None else weights / self.n
            np.divide(share, self._chances, out=out, where=self._chances > _LEAST_CHANCE)
        return out


class _Uniform(Sampler):
    def _draw(self, start: int, out: Array) -> None:
        compiled_kernels().draws.draw_uniform(self.n, self._seed, self._first + start, out)


class _Alias(Sampler):
    def __init__(self, table: AliasTable, seed: int) -> None:
        super().__init__(len(table.probabilities), seed, table.probabilities)
        self._table = table

    def _draw(self, start: int, out: Array) -> None:
        draw_from(self._table, self._seed, self._first + start, out)


class _Cyclic(Sampler):
    """An epoch's order is stored whole."""

    def __init__(self, n: int, seed: int, chances: Array | None = None) -> None:
        super().__init__(n, seed, chances)
        self._order = np.arange(n)

    def rows(self, start: int, stop: int) -> Array:
        return self._order[start:stop]

    def _draw(self, start: int, out: Array) -> None:
        out[:] = self._order[start : start + len(out)]


class _Shuffle(_Cyclic):
    def next_epoch(self) -> None:
        super().next_epoch()
        for start in range(0, self.n, ROWS_PER_CALL):
            compiled_kernels().draws.shuffle(
                self._order, self._seed, self._first, start, min(start + ROWS_PER_CALL, self.n)
            )


class _Tiled(_Cyclic):
    """Runs of neighbouring rows come in random order. Systematic resampling gives each row its
    share of the draws, and the draws of a few runs at a time are shuffled.
    """

    def __init__(self, chances: Array, seed: int, row_bytes: float) -> None:
        super().__init__(len(chances), seed, chances)
        self._shares = chances
        self._run = max(1, min(int(_RUN_BYTES / row_bytes), self.n // _LEAST_RUNS))
        self._runs = _Shuffle(-(-self.n // self._run), seed ^ 1)

    def next_epoch(self) -> None:
        super().next_epoch()
        self._runs.next_epoch()
        run, order, tile = self._run, self._order, self._run * _TILE_RUNS
        drawn, shuffled = compiled_kernels().draws.first_offset(self._seed ^ 2, self._first), 0
        for first in range(0, self._runs.n, step := max(1, _DRAWS_PER_THREAD // run)):
            runs = self._runs.rows(first, first + step)
            drawn = compiled_kernels().draws.resample_runs(self._shares, runs, run, drawn, order)
            ready = min(int(drawn), self.n) // tile * tile
            compiled_kernels().draws.shuffle_tiles(
                order[shuffled:ready], tile, self._seed, self._first + shuffled
            )
            shuffled = ready
        order[int(drawn) :] = order[min(int(drawn), self.n) - 1]  # if rounding lost the last draw
        compiled_kernels().draws.shuffle_tiles(
            order[shuffled:], tile, self._seed, self._first + shuffled
        )


def sampler_for(sampling: Any, importance: Array, seed: int, X: Design | None = None) -> Sampler:
    """Make the sampler that an option names. "auto" tiles rows in a file, and draws others
    independently.
    """
    n = len(importance)
    if isinstance(sampling, AliasTable):
        return _Alias(_unbiased(sampling, importance), seed)
    if sampling in ("shuffle", "cyclic"):
        return (_Shuffle if sampling == "shuffle" else _Cyclic)(n, seed)
    if sampling == "uniform" or not importance.any():
        return _Uniform(n, seed)
    chances = importance / importance.sum()
    if sampling == "tiled" or (sampling == "auto" and X and X.mapped):
        return _Tiled(chances, seed, X.row_bytes if X else _RUN_BYTES)
    return _Alias(table_of(chances), seed)


class Sweeps(RowOrder):
    """An epoch visits every row of positive importance, and the weightier ones several times.

    Rows come in short runs of neighbours, in a new order each epoch. That costs memory far less
    than single draws do. Only a method that needs no unbiased draws can use it.
    """

    def __init__(self, importance: Array, seed: int) -> None:
        rows = np.flatnonzero(importance > 0).astype(np.min_scalar_type(-len(importance)))
        visits = importance[rows] * (len(rows) / importance.sum())
        visits = np.minimum(np.rint(visits), _MOST_VISITS)
        sweeps = []
        while len(rows):
            sweeps.append(rows)
            again = visits > len(sweeps)
            rows, visits = rows[again], visits[again]
        order = np.concatenate(sweeps)
        run = min(_SWEEP_RUN, len(order) // _LEAST_RUNS + 1)
        self._runs = np.resize(order, (-(-len(order) // run), run))
        self.n = self._runs.size
        self._order = _Shuffle(len(self._runs), seed)

    def next_epoch(self) -> None:
        self._order.next_epoch()

    def rows(self, start: int, stop: int) -> Array:
        run = self._runs.shape[1]
        chosen = self._order.rows(-(-start // run), -(-stop // run))
        return np.take(self._runs, chosen, axis=0).astype(np.int64).ravel()


def _unbiased(table: AliasTable, importance: Array) -> AliasTable:
    chances = table.probabilities
    if len(chances) != len(importance):
        raise ValueError(f"sampling has {len(chances)} weights for {len(importance)} rows")
    missed = np.flatnonzero((chances == 0) & (importance > 0))
    if len(missed):
        raise ValueError(
            f"sampling can never draw row {missed[0]}, whose Lipschitz constant is positive, "
            "so the result would be biased"
        )
    return table
