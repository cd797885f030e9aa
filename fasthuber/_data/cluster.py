"""Row blocks that live on Dask workers.

Blocks and their states are persisted, and each pass is one round: a task for each block, and a
tree of sums in a fixed order. Tasks are pure, so the scheduler can redo what a lost worker held.
"""

import re
from collections.abc import Callable
from functools import reduce
from typing import Any

import dask
import dask.array as da
import numpy as np

from .._kernels.jit import Array
from .blocks import Block, Blocks, add
from .inputs import as_data, as_matrix, as_vector, as_weights
from .pool import Pool
from .tables import as_floats, is_dask

_FAN = 8  # summaries that one task adds up


def _pieces(value: Any, name: str) -> list[Any]:
    """Whole rows, lazily."""
    if isinstance(value, da.Array):
        if value.ndim not in ((2,) if name == "X" else (1, 2)):
            raise ValueError(f"{name} must be {1 + (name == 'X')}-D, got shape {value.shape}")
        if value.numblocks[-1] > 1 and value.ndim == 2:
            value = value.rechunk({1: -1})
    return list(np.ravel(value.to_delayed()) if isinstance(value, da.Array) else value.to_delayed())


def _length(piece: Any) -> int:
    return int(piece.shape[0])


def _recut(value: Any, name: str, pieces: Any, lengths: Any, wanted: list[int]) -> list[Any]:
    """A vector in pieces of the `wanted` lengths."""
    if value is None:
        return [None] * len(wanted)
    if not is_dask(value):
        whole = da.asarray((as_vector if name == "y" else as_weights)(value, name, sum(wanted)))
    elif sum(lengths) != sum(wanted):
        raise ValueError(f"{name} has {sum(lengths)} values, but X has {sum(wanted)} rows")
    elif lengths == wanted:
        return pieces
    else:
        flat = [dask.delayed(_as_column)(piece, name) for piece in pieces]
        whole = da.concatenate(
            [da.from_delayed(p, (k,), np.float64) for p, k in zip(flat, lengths, strict=True) if k]
        )
    cut = iter(whole.rechunk((tuple(k for k in wanted if k),)).to_delayed())
    return [next(cut) if k else None for k in wanted]


def _as_column(piece: Any, name: str) -> Array:
    column = as_floats(piece, name)
    if column.size != len(column):
        raise ValueError(f"{name} must be 1-D or a single column, got shape {column.shape}")
    return column.reshape(-1).astype(np.float64)


def _checked(X: Any, y: Any, weights: Any, start: int) -> Block:
    try:
        return Block(*as_data(X, y, weights, Pool(), allow_no_weight=True))
    except (TypeError, ValueError) as error:
        message = re.sub(r"(?<= (?:at|in) row )\d+", lambda k: str(int(k[0]) + start), str(error))
        raise type(error)(message) from None


def _measure(block: Block) -> tuple[int, int, bool]:
    return block.X.d, block.X.stored, block.X.sparse


def _call(block: Block, state: Any, call: "_Call") -> Any:
    return call.function(block, state, *call.args)


def _add_all(*summaries: Any) -> Any:
    return reduce(add, summaries)


class _Call:
    """Opaque to Dask, which would otherwise search the arguments for graphs."""

    def __init__(self, function: Callable[..., Any], args: tuple[Any, ...]) -> None:
        self.function, self.args = function, args


class DaskBlocks(Blocks):
    def __init__(self, X: Any, y: Any, weights: Any) -> None:
        if y is None:
            raise ValueError("fasthuber requires y to be passed, but the target y is None")
        named = {"X": X, "y": y, "sample_weight": weights}
        lazy = {name: value for name, value in named.items() if is_dask(value)}
        held = dict(zip(lazy, dask.persist(*lazy.values()), strict=True))
        pieces = {name: _pieces(value, name) for name, value in held.items()}
        lengths = {name: list(map(dask.delayed(_length), p)) for name, p in pieces.items()}
        (lengths,) = dask.compute(lengths)
        counts, self.n = lengths["X"], sum(lengths["X"])
        if not self.n:
            raise ValueError("X has no rows")
        targets, shares = (
            _recut(named[name], name, pieces.get(name), lengths.get(name), counts)
            for name in ("y", "sample_weight")
        )
        starts = np.cumsum([0, *counts]).tolist()
        blocks = [
            dask.delayed(_checked)(pieces["X"][k], targets[k], shares[k], starts[k])
            for k in np.flatnonzero(counts)
        ]
        self._blocks = dask.persist(*blocks, optimize_graph=False)
        widths, stored, sparse = zip(
            *dask.compute(*map(dask.delayed(_measure), self._blocks)), strict=True
        )
        if len(set(widths)) > 1:
            raise ValueError(f"X's blocks have from {min(widths)} to {max(widths)} columns")
        self.d, self.stored, self.sparse = widths[0], sum(stored), any(sparse)
        self._states: Any = [None] * len(blocks)
        self.rounds = 2

    def _tasks(self, function: Callable[..., Any], args: tuple[Any, ...]) -> list[Any]:
        self.rounds += 1
        call = dask.delayed(_Call(function, args), traverse=False)
        task = dask.delayed(_call)
        return [task(*pair, call) for pair in zip(self._blocks, self._states, strict=True)]

    @staticmethod
    def _total(summaries: list[Any]) -> Any:
        while len(summaries) > 1:
            starts = range(0, len(summaries), _FAN)
            summaries = [dask.delayed(_add_all)(*summaries[k : k + _FAN]) for k in starts]
        return summaries[0]

    def sum(self, function: Callable[..., Any], *args: Any) -> Any:
        return self._total(self._tasks(function, args)).compute(optimize_graph=False)

    def update(self, function: Callable[..., tuple[Any, Any]], *args: Any) -> Any:
        pairs = self._tasks(function, args)
        total = self._total([pair[0] for pair in pairs])
        total, *states = dask.persist(total, *(pair[1] for pair in pairs), optimize_graph=False)
        total, self._states = total.compute(optimize_graph=False), states
        return total


def _predict(X: Any, theta: Array) -> Array:
    if not _length(X):
        return np.empty(0)
    matrix = as_matrix(X, Pool())
    if matrix.d != len(theta) - 1:
        raise ValueError(f"X has a block of {matrix.d} columns, but the model has {len(theta) - 1}")
    return matrix.dot(theta[:-1], theta[-1])


def predict(X: Any, theta: Array) -> Any:
    """A lazy `X @ coef + intercept`, with X's row blocks."""
    pieces, shared = _pieces(X, "X"), dask.delayed(theta, traverse=False)
    lengths = X.chunks[0] if isinstance(X, da.Array) else [np.nan] * len(pieces)
    parts = [
        da.from_delayed(dask.delayed(_predict)(piece, shared), (length,), np.float64)
        for piece, length in zip(pieces, lengths, strict=True)
    ]
    return da.concatenate(parts, allow_unknown_chunksizes=True)
