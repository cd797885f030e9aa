"""Row blocks that live on Dask workers.

Blocks and their states are persisted, and each pass is one round: a task for each block, and a
tree of sums in a fixed order. Tasks are pure, so the scheduler can redo what a lost worker held.
"""

import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property, partial, reduce
from itertools import accumulate, pairwise
from typing import Any

import dask
import dask.array as da
import numpy as np

from .._kernels.arrays import Array
from .._kernels.backend import should_compile
from .arrays import is_dask
from .blocks import Block, Blocks, RowState, Shape, add, join, sample_of
from .encoding import Encoding
from .frames import column_label
from .gaps import INDICATOR_NEEDS
from .inputs import DIFFERENT_INDEXES, Data, as_column, as_weights, require_targets
from .options import warn
from .pool import Pool
from .reader import Reader, encoding_of
from .table import as_floats, as_table, header_of, index_of

# One task adds up this many results, which keeps both the tree and each task small.
_SUMMARIES_PER_TASK = 8


def _pieces(value: Any, name: str) -> list[Any]:
    """Cut a collection into lazy pieces of whole rows."""
    value = value if hasattr(value, "to_delayed") else value.data  # xarray holds a Dask array
    if value.ndim not in ((2,) if name == "X" else (1, 2)):
        raise ValueError(f"{name} must be {1 + (name == 'X')}-D, but is {value.ndim}-D")
    if isinstance(value, da.Array) and value.ndim == 2 and value.numblocks[1] > 1:
        value = value.rechunk({1: -1})
    return list(np.ravel(value.to_delayed()) if isinstance(value, da.Array) else value.to_delayed())


def _length(piece: Any) -> int:
    return int(piece.shape[0])


def _index_sums(piece: Any) -> tuple[int, int]:
    """Sum the index's hashes, plain and weighted by place. That is enough to compare indexes."""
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
        whole = da.asarray((as_column if name == "y" else as_weights)(value, name, sum(wanted)))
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


def _read(X: Any, y: Any, weights: Any, start: int, reader: Reader, encoding: Any) -> Any:
    """A block, its shape and largest value, and which of the given rows it holds. The first two are
    None if all of its rows are dropped.
    """
    with _counting_from(start):  # Indexes have been compared, so the vectors leave theirs behind.
        y = as_floats(y, "y")
        weights = None if weights is None else as_floats(weights, "weights")
        table = as_table(X)
        rows = reader.read(
            table, encoding or Encoding(table.shape[1], None, {}), y, weights, Pool()
        )
        if not len(rows.data.y):
            return None, None
        return (
            rows.data,
            (Shape.of(rows.data.X), rows.origin.check(rows.data.X, Pool())),
            (start, rows.total, rows.origin.rows),
        )


def _derive(block: Block, call: "_Call") -> Any:
    data = call(block)
    return data, (Shape.of(data.X), data.X.largest())


def _place(pair: Any, start: int, compiled: bool) -> Block:
    X, y, weights = pair[0].on(compiled)
    return Block(X, y, weights, start)


def _own_values(place: tuple[int, int, Array | None], values: Array) -> Array:
    return values if place[2] is None else values[place[2]]


def _sample(block: Block, _: Any, share: float, seed: int) -> list[Data]:
    size = int(share * len(block.y)) + 1
    return [sample_of(block.data, size, seed)] if _live(block, None) else []


def _live(block: Block, _: Any) -> int:
    return len(block.y) if block.weights is None else int(np.count_nonzero(block.weights))


def _call(call: "_Call", *first: Any) -> Any:
    return call(*first)


def _add_all(*summaries: Any) -> Any:
    return reduce(add, summaries)


class _Call:
    """Opaque to Dask, which would otherwise search the arguments for graphs."""

    def __init__(self, function: Callable[..., Any], args: tuple[Any, ...]) -> None:
        self.function, self.args = function, args

    def __call__(self, *first: Any) -> Any:
        return self.function(*first, *self.args)


def _encoding(X: Any, reader: Reader) -> Encoding | None:
    """Find the encoding of a Dask frame. An array has only numbers, and gets None."""
    if reader.missing == "indicator":
        raise ValueError(INDICATOR_NEEDS.format("Dask input"))
    if header_of(X)[0] is None:
        if reader.listed:
            raise ValueError("A Dask array has no categorical columns: give X as a Dask frame")
        return None
    table = as_table(X._meta_nonempty.reset_index(drop=True))
    split = reader.split(table)
    for j, labels in split.factors.items():
        if not (labels.declared and X[X.columns[j]].cat.known):
            raise ValueError(
                f"A Dask frame needs all levels of X's {column_label(table.names, j)} declared in "
                "its dtype: call the frame's categorize method, or give it a CategoricalDtype"
            )
    return encoding_of(table, split)


def read(
    X: Any, y: Any, weights: Any, reader: Reader, fitted: Encoding | None = None
) -> tuple["DaskBlocks", Encoding, int]:
    """The blocks, their encoding, and the number of rows dropped."""
    named = {"X": X, "y": require_targets(y), "sample_weight": weights}
    encoding = fitted or _encoding(X, reader)
    lazy = {name: value for name, value in named.items() if is_dask(value)}
    held = dict(zip(lazy, persisted_together(*lazy.values()), strict=True))
    pieces = {name: _pieces(value, name) for name, value in held.items()}
    lengths = {name: list(map(dask.delayed(_length), p)) for name, p in pieces.items()}
    sums = {
        name: list(map(dask.delayed(_index_sums), pieces.get(name, [value])))
        for name, value in named.items()
        if index_of(getattr(value, "_meta", value)) is not None
    }
    lengths, sums = dask.compute(lengths, sums if len(sums) > 1 else {})
    counts = lengths["X"]
    if not sum(counts):
        raise ValueError("X has no rows")
    targets, shares = (
        _recut(named[name], name, pieces.get(name), lengths.get(name), counts)
        for name in ("y", "sample_weight")
    )
    _warn_of_indexes(sums, lengths)
    starts = np.cumsum([0, *counts]).tolist()
    call = dask.delayed(_Call(_read, (reader, encoding)), traverse=False)
    tasks = [
        dask.delayed(_call)(call, pieces["X"][k], targets[k], shares[k], starts[k])
        for k in np.flatnonzero(counts)
    ]
    blocks = DaskBlocks(tasks, _Rounds())
    return blocks, encoding or Encoding(blocks.shape.d, None, {}), sum(counts) - blocks.shape.n


def persisted_together(*values: Any) -> list[Any]:
    """Persist any collections among these from one evaluation of what they have in common.

    After a merge or a shuffle, a second evaluation may order the rows differently.
    """
    # Dask would fuse the partitions of each read by its own columns, so X and y would differ.
    with dask.config.set({"optimization.tune.active": False}):
        held = iter(dask.persist(*filter(is_dask, values)))
    return [next(held) if is_dask(value) else value for value in values]


def computed_together(X: Any, y: Any, weights: Any, function: Callable[[Any], Any]) -> Any:
    """`function(X)`, y and the weights, in memory."""
    X, y, weights = persisted_together(X, y, weights)
    return [v.compute() if is_dask(v) else v for v in (function(X), y, weights)]


class _Rounds:
    count = 1


class DaskBlocks(Blocks):
    def __init__(self, tasks: list[Any], rounds: _Rounds) -> None:
        """Each task gives a block's data, and its shape and largest value."""
        pairs = dask.persist(*tasks, optimize_graph=False)
        facts = dask.compute(*(pair[1] for pair in pairs), optimize_graph=False)
        if not any(facts):
            raise ValueError("Every row has a missing value, so none is left to fit")
        pairs = [pair for pair, found in zip(pairs, facts, strict=True) if found]
        shapes, largest = zip(*filter(None, facts), strict=True)
        lengths, widths, stored, costs, factors = zip(*shapes, strict=True)
        if len(set(widths)) > 1:
            raise ValueError(f"X's blocks have from {min(widths)} to {max(widths)} columns")
        self.shape = Shape(sum(lengths), widths[0], sum(stored), max(costs), factors[0])
        self.compiled = should_compile(self.shape.is_large)
        place = dask.delayed(partial(_place, compiled=self.compiled))
        placed = map(place, pairs, accumulate(lengths, initial=0))
        self._blocks = dask.persist(*placed, optimize_graph=False)
        self._largest, self._rounds = max(largest), rounds
        self._read = pairs
        rounds.count += 1

    @property
    def rounds(self) -> int:  # type: ignore[override]
        return self._rounds.count

    def _tasks(self, function: Callable[..., Any], args: Any, state: RowState | None) -> list[Any]:
        self._rounds.count += 1
        call = dask.delayed(_Call(function, args), traverse=False)
        pairs = zip(self._blocks, state or [None] * len(self._blocks), strict=True)
        return [dask.delayed(_call)(call, *pair) for pair in pairs]

    @staticmethod
    def _total(summaries: list[Any]) -> Any:
        while len(summaries) > 1:
            starts = range(0, len(summaries), _SUMMARIES_PER_TASK)
            summaries = [
                dask.delayed(_add_all)(*summaries[k : k + _SUMMARIES_PER_TASK]) for k in starts
            ]
        return summaries[0]

    def sum(self, function: Callable[..., Any], *args: Any, state: RowState | None = None) -> Any:
        return self._total(self._tasks(function, args, state)).compute(optimize_graph=False)

    def map(
        self, function: Callable[..., tuple[Any, Any]], *args: Any, state: RowState | None = None
    ) -> tuple[Any, RowState]:
        pairs = self._tasks(function, args, state)
        total = self._total([pair[0] for pair in pairs])
        total, *states = dask.persist(total, *(pair[1] for pair in pairs), optimize_graph=False)
        return total.compute(optimize_graph=False), states

    def derive(self, function: Callable[..., Data], *args: Any) -> Blocks:
        call = dask.delayed(_Call(function, args), traverse=False)
        return DaskBlocks([dask.delayed(_derive)(b, call) for b in self._blocks], self._rounds)

    def distribute(self, values: Array) -> RowState:
        spans = dask.compute(*(read[2][:2] for read in self._read), optimize_graph=False)
        parts = (values[start : start + count] for start, count in spans)
        tasks = map(dask.delayed(_own_values), (read[2] for read in self._read), parts)
        return dask.persist(*tasks, optimize_graph=False)

    @cached_property
    def _live(self) -> int:
        return self.sum(_live)

    def sample(self, size: int, seed: int = 0) -> Data:
        return join(self.sum(_sample, size / self._live, seed))

    def check(self, extents: Array | None = None) -> Array:
        return np.broadcast_to(self._largest, self.shape.d) if extents is None else extents


def _apply(function: Callable[[Any], Array], X: Any, start: float) -> Array:
    if not _length(X):
        return np.empty(0)
    with _counting_from(start):
        return function(X)


def map_rows(function: Callable[..., Array], X: Any) -> Any:
    """A lazy array of one value for each row, with X's row blocks."""
    pieces, shared = _pieces(X, "X"), dask.delayed(function, traverse=False)
    lengths = X.chunks[0] if header_of(X)[0] is None else [np.nan] * len(pieces)
    parts = [
        da.from_delayed(dask.delayed(_apply)(shared, piece, start), (length,), np.float64)
        for piece, length, start in zip(pieces, lengths, np.cumsum([0, *lengths]), strict=False)
    ]
    return da.concatenate(parts, allow_unknown_chunksizes=True)
