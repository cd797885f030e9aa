"""Draw the rows of a stochastic method."""

import math
from abc import ABC, abstractmethod
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from .._data import options
from .._data.design import Design
from .._data.inputs import as_weights
from .._data.pool import Pool
from .._kernels.arrays import Array, frozen
from .._kernels.backend import compiled_kernels

# Alias tables
# ------------
# Walker's (1977) table has a slot for each row. A draw picks a slot uniformly, and a biased coin
# then chooses between the slot's own row and one other row, its alias.

# A kernel call handles at most this many rows, so that Ctrl-C acts quickly.
ROWS_PER_CALL = 1 << 21


@options.public
class AliasTable:
    """Draws indices in proportion to given weights: O(n) to build, O(1) a draw.

    Parameters
    ----------
    weights : array-like of shape (n,)
        From 0 to 1e100, with at least one above zero. An index of weight zero is never drawn.

    Examples
    --------
    >>> table = AliasTable([1, 0, 3])
    >>> table.probabilities
    array([0.25, 0.  , 0.75])
    >>> sorted(set(table.draw(100, random_state=0).tolist()))
    [0, 2]
    """

    def __init__(self, weights: ArrayLike) -> None:
        checked = as_weights(weights, "weights", None)
        if not checked.any():
            raise ValueError("weights are all zero")
        self._build(checked / checked.sum())

    def _build(self, probabilities: Array) -> None:
        n = len(probabilities)
        self._probabilities = frozen(probabilities)
        self._bits = n.bit_length()  # A slot keeps its alias in this many low bits.
        self._slots = np.arange(n, dtype=np.uint64)
        # Shares average 1. A slot whose share is below `full` is topped up from a donor's share.
        shares = probabilities * n
        full = min(1.0, float(shares.max()))  # Rounding may leave every share below 1.
        first = int(np.argmax(shares >= full))
        # Between kernel calls, this holds the donor's slot, its remaining share, and where the
        # search for the next donor resumes.
        donor = np.array([first, shares[first], first + 1])
        for start in range(0, n, ROWS_PER_CALL):
            stop = min(start + ROWS_PER_CALL, n)
            compiled_kernels().draws.fill_slots(
                shares, full, self._bits, start, stop, donor, self._slots
            )

    @property
    def probabilities(self) -> Array:
        """The chance of each index, read-only."""
        return self._probabilities

    def draw(self, size: int, random_state: Any = None) -> Array:
        """Draw `size` independent indices.

        Parameters
        ----------
        size : int
            How many.
        random_state : int, Generator, RandomState or None
            The seed. None takes fresh entropy.
        """
        out = np.empty(options.count("size", size, 0), np.int64)
        seed = options.seed(random_state)
        for start in range(0, len(out), ROWS_PER_CALL):
            draw_from(self, seed, start, out[start : start + ROWS_PER_CALL])
        return out

    def __getstate__(self) -> dict[str, Any]:
        return {"format": 1, "probabilities": self._probabilities}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._build(state["probabilities"])


def table_of(probabilities: Array) -> AliasTable:
    """Build a table without checking or copying the probabilities."""
    table = AliasTable.__new__(AliasTable)
    table._build(probabilities)
    return table


def draw_from(table: AliasTable, seed: int, first: int, out: Array) -> None:
    """Fill `out` with the seed's draws, from draw number `first` on."""
    compiled_kernels().draws.draw_alias(table._slots, table._bits, seed, first, out)


SAMPLINGS = ("importance", "uniform", "shuffle", "cyclic", "tiled")


def check_sampling(sampling: Any, *also: str) -> Any:
    """Check that `sampling` is an `AliasTable`, or a name in `SAMPLINGS` or in `also`."""
    if isinstance(sampling, AliasTable):
        return sampling
    if not isinstance(sampling, str) and hasattr(sampling, "__len__"):
        raise ValueError("sampling takes weights of rows only as AliasTable(weights)")
    return options.choice("sampling", sampling, (*also, *SAMPLINGS))


# The order of an epoch
# ---------------------
# A `Sampler` draws `n` rows an epoch with known chances, so that a gradient can be made unbiased.
# `Sweeps` visits every row that matters at least once. A row's importance is the number to which
# its chance should be proportional. A run is a stretch of neighbouring rows, which is quick to
# read, and a tile is a group of runs whose draws are shuffled together.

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
