"""Row blocks that live on Dask workers.

Blocks and their states are persisted, and each pass is one round: a task for each block, and a
tree of sums in a fixed order. Tasks are pure, so the scheduler can redo what a lost worker held.
"""

import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import reduce
from itertools import accumulate, pairwise
from typing import Any

import dask
import dask.array as da
import numpy as np

from .._kernels.jit import Array
from .blocks import Block, Blocks, add
from .inputs import DIFFERENT_INDEXES, as_data, as_matrix, as_vector, as_weights
from .options import warn
from .pool import Pool
from .tables import as_floats, is_a, is_dask

_FAN = 8  # summaries that one task adds up


def _pieces(value: Any, name: str) -> list[Any]:
    """Whole rows, lazily."""
    if value.ndim not in ((2,) if name == "X" else (1, 2)):
        raise ValueError(f"{name} must be {1 + (name == 'X')}-D, but is {value.ndim}-D")
    if isinstance(value, da.Array) and value.ndim == 2 and value.numblocks[1] > 1:
        value = value.rechunk({1: -1})
    return list(np.ravel(value.to_delayed()) if isinstance(value, da.Array) else value.to_delayed())


def _length(piece: Any) -> int:
    return int(piece.shape[0])


def _index_sums(piece: Any) -> tuple[int, int]:
    """Of the index's hashes, plain and weighted by place: enough to compare whole indexes."""
    hashes = sys.modules["pandas"].util.hash_pandas_object(piece.index).to_numpy()
    return int(hashes.sum()), int(hashes @ np.arange(len(hashes), dtype=np.uint64))


def _warn_of_indexes(sums: dict[str, Any], lengths: dict[str, list[int]]) -> None:
    def digest(name: str) -> int:
        starts = accumulate(lengths.get(name, []), initial=0)
        return sum(k * a + b for k, (a, b) in zip(starts, sums[name], strict=False)) % 2**64

    for first, name in pairwise(sums):
        if digest(first) != digest(name):
            warn(DIFFERENT_INDEXES.format(first, name))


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


@contextmanager
def _counting_from(start: float) -> Iterator[None]:
    """Make errors name a row's place among all rows, where that is known."""
    try:
        yield
    except (TypeError, ValueError) as error:

        def place(row: re.Match[str]) -> str:
            return f"{row[0]} of a block" if np.isnan(start) else str(int(row[0]) + int(start))

        raise type(error)(re.sub(r"(?<= (?:at|in) row )\d+", place, str(error))) from None


def _checked(X: Any, y: Any, weights: Any, start: int) -> Block:
    with _counting_from(start):  # indexes have been compared, so the vectors leave theirs behind
        y, weights = as_floats(y, "y"), None if weights is None else as_floats(weights, "weights")
        return Block(*as_data(X, y, weights, Pool(), allow_no_weight=True))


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
        sums = {
            name: list(map(dask.delayed(_index_sums), pieces.get(name, [value])))
            for name, value in named.items()
            if is_a(getattr(value, "_meta", value), "pandas", "DataFrame", "Series")
        }
        lengths, sums = dask.compute(lengths, sums if len(sums) > 1 else {})
        counts, self.n = lengths["X"], sum(lengths["X"])
        if not self.n:
            raise ValueError("X has no rows")
        targets, shares = (
            _recut(named[name], name, pieces.get(name), lengths.get(name), counts)
            for name in ("y", "sample_weight")
        )
        _warn_of_indexes(sums, lengths)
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


def _predict(X: Any, theta: Array, start: float) -> Array:
    if not _length(X):
        return np.empty(0)
    with _counting_from(start):
        matrix = as_matrix(X, Pool())
    if matrix.d != len(theta) - 1:
        raise ValueError(f"X has a block of {matrix.d} columns, but the model has {len(theta) - 1}")
    return matrix.dot(theta[:-1], theta[-1])


def predict(X: Any, theta: Array) -> Any:
    """A lazy `X @ coef + intercept`, with X's row blocks."""
    pieces, shared = _pieces(X, "X"), dask.delayed(theta, traverse=False)
    lengths = X.chunks[0] if isinstance(X, da.Array) else [np.nan] * len(pieces)
    parts = [
        da.from_delayed(dask.delayed(_predict)(piece, shared, start), (length,), np.float64)
        for piece, length, start in zip(pieces, lengths, np.cumsum([0, *lengths]), strict=False)
    ]
    return da.concatenate(parts, allow_unknown_chunksizes=True)
