"""A full pass is a sum over fixed row blocks, added in order.

Solvers hand in a pure function of one block and its state. Threads, memory maps and Dask differ
only in who runs it, so results never depend on the thread count.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import reduce
from typing import Any, NamedTuple

from .._kernels.jit import Array
from .inputs import Data, as_data
from .matrix import Matrix
from .pool import Pool
from .tables import is_dask


class Block(NamedTuple):
    X: Matrix
    y: Array
    weights: Array | None
    part: slice | None = None  # its place among all rows, where they are in one process


def add(total: Any, more: Any) -> Any:
    """The sum of two summaries: numbers, arrays, objects with `+`, None, or tuples of those."""
    if isinstance(total, tuple):
        return tuple(map(add, total, more))
    if total is None or more is None:
        return more if total is None else total
    return total + more


class Blocks(ABC):
    n: int
    d: int
    stored: int
    sparse: bool
    rounds = 0  # calls so far; on a cluster each costs a network trip

    @abstractmethod
    def sum(self, function: Callable[..., Any], *args: Any) -> Any:
        """Add up `function(block, state, *args)`."""

    @abstractmethod
    def update(self, function: Callable[..., tuple[Any, Any]], *args: Any) -> Any:
        """`sum` for a function that returns a summary and the block's new state."""


class LocalBlocks(Blocks):
    def __init__(self, data: Data, pool: Pool) -> None:
        X, y, weights = data
        self.data, self.pool = data, pool
        self.n, self.d, self.stored, self.sparse = X.n, X.d, X.stored, X.sparse
        self._blocks = [
            Block(X[part], y[part], None if weights is None else weights[part], part)
            for part in X.parts()
        ]
        self._states: list[Any] = [None] * len(self._blocks)

    def _run(self, task: Callable[[int], Any]) -> Any:
        self.rounds += 1
        return reduce(add, self.pool.map(task, range(len(self._blocks))))

    def sum(self, function: Callable[..., Any], *args: Any) -> Any:
        return self._run(lambda k: function(self._blocks[k], self._states[k], *args))

    def update(self, function: Callable[..., tuple[Any, Any]], *args: Any) -> Any:
        def task(k: int) -> Any:
            summary, self._states[k] = function(self._blocks[k], self._states[k], *args)
            return summary

        return self._run(task)


def as_blocks(X: Any, y: Any, weights: Any, pool: Pool) -> Blocks:
    if is_dask(X):
        from .cluster import DaskBlocks

        return DaskBlocks(X, y, weights)
    return LocalBlocks(as_data(X, y, weights, pool), pool)
