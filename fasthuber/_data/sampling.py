"""Choose which rows a stochastic method visits in each epoch, and in what order.

A `Sampler` draws `n` rows an epoch with known chances, so that a gradient can be made unbiased.
`Sweeps` visits every row that matters at least once. A row's importance is the number to which its
chance should be proportional. A run is a stretch of neighbouring rows, which is quick to read, and
a tile is a group of runs whose draws are shuffled together.
"""

import math
from abc import ABC, abstractmethod
from typing import Any

import numpy as np

from .._kernels.arrays import Array
from .._kernels.backend import compiled_kernels
from .alias import ROWS_PER_CALL, AliasTable, draw_from, table_of
from .design import Design
from .pool import Pool

_DRAWS_PER_THREAD = 1 << 15  # It takes this many draws to pay for waking a thread.
_LEAST_CHANCE = 1e-290  # The reciprocal of a much smaller probability would overflow.
# A run of neighbouring rows takes two pages of memory, which the hardware reads ahead.
_RUN_BYTES = 8 << 10
_TILE_RUNS = 48  # A tile holds this many runs, which fit in a core's own cache.
# Small data gets shorter runs, so that sorted rows still come in this many pieces.
_LEAST_RUNS = 1024
# `Sweeps` visits up to this many neighbouring rows together. More slow the fit of sorted rows.
_SWEEP_RUN = 16
# A window of a mapped matrix has at most this many bytes, in so many pieces. A piece is then long
# enough for a disk to read at full speed.
_WINDOW_BYTES, _WINDOW_PIECES = 256 << 20, 32
_MOST_VISITS = 64  # `Sweeps` visits a row at most this often an epoch, however important it is.


class RowOrder(ABC):
    """Gives the `n` row numbers of each epoch. Any thread may ask for any stretch of them."""

    n: int

    @abstractmethod
    def next_epoch(self) -> None: ...

    @abstractmethod
    def rows(self, start: int, stop: int) -> Array: ...


class Sampler(RowOrder):
    """A row order in which each row's expected count is known."""

    def __init__(self, n: int, seed: int, chances: Array | None = None) -> None:
        """`chances` has each row's probability in one draw. By default they are all equal."""
        self.n, self._seed, self._chances = n, seed, chances
        self._first = -n  # The number of the epoch's first draw; the first `next_epoch` makes it 0.

    def next_epoch(self) -> None:
        self._first += self.n

    @abstractmethod
    def _draw(self, start: int, out: Array) -> None: ...

    def rows(self, start: int, stop: int) -> Array:
        out = np.empty(stop - start, np.int64)
        self._draw(start, out)
        return out

    def fill(self, start: int, out: Array, pool: Pool) -> None:
        """Write the epoch's row numbers, from place `start` on, into `out`."""
        size = min(max(-(-len(out) // pool.threads), _DRAWS_PER_THREAD), ROWS_PER_CALL)
        list(pool.map(lambda k: self._draw(start + k, out[k : k + size]), range(0, len(out), size)))

    def factors(self, weights: Array | None = None, out: Array | None = None) -> Array:
        """Compute the multiplier that makes each row's drawn gradient unbiased.

        It is `weightᵢ / (n P(i))`, where `P(i)` is the row's chance, or 0 if the row is never
        drawn.
        """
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
    """Visits the rows in their given order. Subclasses rewrite the stored order each epoch."""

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
    """Draws rows by their chances, but keeps nearby rows together so that reads are quick.

    Runs come in random order. Systematic resampling gives each row its share of the draws, and the
    draws are then shuffled within each tile.
    """

    def __init__(self, chances: Array, seed: int, row_bytes: float) -> None:
        super().__init__(len(chances), seed, chances)
        self._shares = chances
        self._run_length = max(1, min(int(_RUN_BYTES / row_bytes), self.n // _LEAST_RUNS))
        # `seed ^ 1` here, and `seed ^ 2` below, give random streams apart from the tiles' own.
        self._runs = _Shuffle(-(-self.n // self._run_length), seed ^ 1)

    def next_epoch(self) -> None:
        super().next_epoch()
        self._runs.next_epoch()
        run, order = self._run_length, self._order
        tile = run * _TILE_RUNS
        # `drawn` adds the rows' expected counts to a random offset. A row is drawn each time that
        # this sum passes a whole number, so the whole part of `drawn` counts the draws so far.
        drawn = compiled_kernels().draws.first_offset(self._seed ^ 2, self._first)
        shuffled = 0
        step = max(1, _DRAWS_PER_THREAD // run)
        # Resample `step` runs at a time, and shuffle the tiles that they complete.
        for first in range(0, self._runs.n, step):
            runs = self._runs.rows(first, first + step)
            drawn = compiled_kernels().draws.resample_runs(self._shares, runs, run, drawn, order)
            ready = min(int(drawn), self.n) // tile * tile
            compiled_kernels().draws.shuffle_tiles(
                order[shuffled:ready], tile, self._seed, self._first + shuffled
            )
            shuffled = ready
        # If rounding lost the last draw, repeat the one before it.
        order[int(drawn) :] = order[min(int(drawn), self.n) - 1]
        compiled_kernels().draws.shuffle_tiles(
            order[shuffled:], tile, self._seed, self._first + shuffled
        )


def sampler_for(sampling: Any, importance: Array, seed: int, X: Design | None = None) -> Sampler:
    """Make the sampler that the option `sampling` names.

    "auto" is "tiled" for a memory-mapped X, and otherwise draws rows independently by importance.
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

    Rows come in short runs of neighbours, in a new order each epoch. Runs are far quicker to
    read than single rows. Only a method that needs no unbiased draws can use this order.

    A large matrix in a file is visited a window at a time, which the system's cache can hold. A
    window is some long pieces from all over the file, so sorted rows need few more epochs.
    """

    def __init__(self, importance: Array, seed: int, X: Design) -> None:
        windows = math.ceil(X.n * X.row_bytes / _WINDOW_BYTES) if X.mapped else 1
        self._X, self._pieces = X, windows * _WINDOW_PIECES if windows > 1 else 0
        rows = np.flatnonzero(importance > 0).astype(np.min_scalar_type(-len(importance)))
        visits = importance[rows] * (len(rows) / importance.sum())
        visits = np.minimum(np.rint(visits), _MOST_VISITS)
        sweeps = []  # The first lists all these rows, and the k-th those with k visits or more.
        while len(rows):
            sweeps.append(rows)
            again = np.flatnonzero(visits > len(sweeps))
            rows, visits = rows[again], visits[again]
        self._visits = np.concatenate(sweeps)
        self._random = np.random.default_rng(seed)

    def next_epoch(self, awake: Array | None = None) -> None:
        """With `awake`, only the rows that it marks are visited."""
        visits = self._visits if awake is None else self._visits.compress(awake.take(self._visits))
        run = min(_SWEEP_RUN, len(visits) // _LEAST_RUNS + 1)
        # Each row of `runs` is a run. The few visits that are left over come last.
        whole = len(visits) // run * run
        runs = visits[:whole].reshape(-1, run)
        order = self._random.permutation(len(runs))
        self._unread: list[tuple[int, int]] = []  # each piece, after the place where it is needed
        if self._pieces:
            order = order[self._by_window(runs[order, 0], run)]
        self._order = np.append(runs.take(order, 0), visits[whole:])
        self.n = len(visits)

    def _by_window(self, first_rows: Array, run: int) -> Array:
        """Deal the pieces into windows, and return the order that sorts the runs by window."""
        window_of = self._random.permutation(self._pieces) // _WINDOW_PIECES
        pieces = first_rows.astype(np.int64) * self._pieces // self._X.n
        windows = window_of[pieces].astype(np.min_scalar_type(window_of.max()))
        starts = run * np.append(0, np.bincount(windows, minlength=window_of.max()).cumsum())
        needed = np.flatnonzero(np.bincount(pieces))
        self._unread = sorted(zip(starts[window_of[needed]], needed, strict=True), reverse=True)
        return np.argsort(windows, kind="stable")

    def rows(self, start: int, stop: int) -> Array:
        while self._unread and self._unread[-1][0] < stop:
            piece, n = int(self._unread.pop()[1]), self._X.n
            self._X[piece * n // self._pieces : (piece + 1) * n // self._pieces].page_in()
        return self._order[start:stop].astype(np.int64)


def _unbiased(table: AliasTable, importance: Array) -> AliasTable:
    """Return a caller's table, after checking that it can draw each row of positive importance."""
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
