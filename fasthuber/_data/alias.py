"""Draw rows with given probabilities, each in constant time, by Walker's (1977) alias method.

The table has a slot for each row. A draw picks a slot uniformly, and a biased coin then chooses
between the slot's own row and one other row, its alias.
"""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from .._kernels.arrays import Array, frozen
from .._kernels.backend import compiled_kernels
from . import options
from .inputs import as_weights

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
