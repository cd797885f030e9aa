"""Which rows a stochastic method visits, and in what order."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from .._kernels import draws
from .._kernels.jit import Array
from . import options
from .inputs import as_weights
from .matrix import frozen
from .pool import Pool

SAMPLINGS = ("importance", "uniform", "shuffle", "cyclic")
_RUN = 16  # neighbouring rows that a sweep visits together
_CALL = 1 << 21  # rows a kernel call, so that Ctrl-C is heard
_PIECE = 1 << 15  # draws that pay for waking a thread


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
        self._bits = n.bit_length()
        self._slots = np.arange(n, dtype=np.uint64)
        shares = probabilities * n
        full = min(1.0, float(shares.max()))  # rounding may leave every share below 1
        first = int(np.argmax(shares >= full))
        donor = np.array([first, shares[first], first + 1])
        for start in range(0, n, _CALL):
            stop = min(start + _CALL, n)
            draws.fill_slots(shares, full, self._bits, start, stop, donor, self._slots)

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
        for start in range(0, len(out), _CALL):
            draws.draw_alias(self._slots, self._bits, seed, start, out[start : start + _CALL])
        return out

    def __getstate__(self) -> dict[str, Any]:
        return {"format": 1, "probabilities": self._probabilities}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._build(state["probabilities"])


def check_sampling(sampling: Any, *also: str) -> Any:
    if isinstance(sampling, AliasTable):
        return sampling
    if not isinstance(sampling, str) and hasattr(sampling, "__len__"):
        raise ValueError("sampling takes weights of rows only as AliasTable(weights)")
    return options.choice("sampling", sampling, (*also, *SAMPLINGS))


class Sampler:
    """The rows of each epoch. Any stretch of one can be asked for, from any thread."""

    def __init__(self, sampling: Any, importance: Array, seed: int) -> None:
        self.n = len(importance)
        self._seed, self._first = seed, -self.n
        self._table = None
        self._order = None
        if isinstance(sampling, AliasTable):
            self._table = _unbiased(sampling, importance)
        elif sampling == "importance" and importance.any():
            self._table = AliasTable.__new__(AliasTable)
            self._table._build(importance / importance.sum())
        elif sampling in ("shuffle", "cyclic"):
            self._order = np.arange(self.n)
        self._shuffles = sampling == "shuffle"

    def factors(self, weights: Array | None = None, out: Array | None = None) -> Array:
        """`weightᵢ / (n P(i))`, which makes a drawn gradient unbiased; 0 for rows never drawn."""
        out = np.empty(self.n) if out is None else out
        if self._table is None:
            out[:] = 1.0 if weights is None else weights
        else:
            chances = self._table.probabilities
            out[:] = 0.0
            share = 1 / self.n if weights is None else weights / self.n
            np.divide(share, chances, out=out, where=chances > 1e-290)
        return out

    def next_epoch(self) -> None:
        self._first += self.n
        if self._shuffles and self._order is not None:
            for start in range(0, self.n, _CALL):
                stop = min(start + _CALL, self.n)
                draws.shuffle(self._order, self._seed, self._first, start, stop)

    def rows(self, start: int, stop: int) -> Array:
        if self._order is not None:
            return self._order[start:stop]
        return self._draw(start, np.empty(stop - start, np.int64))

    def fill(self, start: int, out: Array, pool: Pool) -> None:
        """Write the rows from `start` on into `out`."""
        size = min(max(-(-len(out) // pool.threads), _PIECE), _CALL)
        list(pool.map(lambda k: self._draw(start + k, out[k : k + size]), range(0, len(out), size)))

    def _draw(self, start: int, out: Array) -> Array:
        table = self._table
        if self._order is not None:
            out[:] = self._order[start : start + len(out)]
        elif table is None:
            draws.draw_uniform(self.n, self._seed, self._first + start, out)
        else:
            draws.draw_alias(table._slots, table._bits, self._seed, self._first + start, out)
        return out


class Sweeps:
    """An epoch visits every row of positive importance, and the weightier ones several times.

    Rows come in short runs of neighbours, in a new order each epoch. That costs memory far less
    than single draws do. Only a method that needs no unbiased draws can use it.
    """

    def __init__(self, importance: Array, seed: int) -> None:
        rows = np.flatnonzero(importance > 0).astype(np.min_scalar_type(-len(importance)))
        visits = importance[rows] * (len(rows) / importance.sum())
        visits = np.minimum(np.rint(visits), 64)
        sweeps = []
        while len(rows):
            sweeps.append(rows)
            again = visits > len(sweeps)
            rows, visits = rows[again], visits[again]
        order = np.concatenate(sweeps)
        run = min(_RUN, len(order) // 1024 + 1)
        self._runs = np.resize(order, (-(-len(order) // run), run))
        self.n = self._runs.size
        self._order = Sampler("shuffle", self._runs[:, 0], seed)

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
