"""Read Dask collections into blocks of rows that stay on the workers, and sum over those blocks.

Each pass over the rows is one round trip to the cluster: a task for each block, and a tree of sums
in a fixed order. A block's state, which is what a pass leaves for each row, stays on the workers
too. Tasks are pure, so the scheduler can redo what a lost worker held.
"""

import re
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property, partial, reduce
from itertools import accumulate, combinations
from typing import Any, NamedTuple, TypeVar

import dask
import dask.array as da
import numpy as np
from dask.base import collections_to_expr
from dask.core import flatten
from dask.optimization import cull

from .._kernels.arrays import Array
from .._kernels.backend import should_compile
from .blocks import Block, Blocks, RowState, Shape, add, join, sample_of
from .encoding import INDICATOR_NEEDS, Encoding
from .inputs import REORDERED_INDEX, Origin, as_column, as_weights, check_indexes, require_targets
from .layouts import renumbered, used_columns
from .pool import Pool
from .reader import Reader, encoding_of
from .table import as_floats, as_table, column_label, index_of, is_dask

T = TypeVar("T")
# One task adds up this many results, which keeps both the tree and each task small.
_SUMMARIES_PER_TASK = 8
_BARRIER = re.compile("(shuffle-)?barrier-")


def _pieces(value: Any, name: str) -> list[Any]:
    """Cut a collection into lazy pieces of whole rows."""
    value = value if hasattr(value, "to_delayed") else value.data  # xarray holds a Dask array
    if value.ndim not in ((2,) if name == "X" else (1, 2)):
        raise ValueError(f"{name} must be {2 if name == 'X' else 1}-D, but is {value.ndim}-D")
    if isinstance(value, da.Array) and value.ndim == 2 and value.numblocks[1] > 1:
        value = value.rechunk({1: -1})
    return list(np.ravel(value.to_delayed()) if isinstance(value, da.Array) else value.to_delayed())


def _length(piece: Any) -> int:
    return int(piece.shape[0])


def _index_sums(piece: Any) -> tuple[int, int]:
    """Sum the index's hashes, plain and weighted by place. That is enough to compare indexes."""
    hashes = sys.modules["pandas"].util.hash_pandas_object(piece.index).to_numpy()
    return int(hashes.sum()), int(hashes @ np.arange(len(hashes), dtype=np.uint64))


def _check_indexes(sums: dict[str, Any], lengths: dict[str, list[int]]) -> None:
    """Refuse pandas indexes that differ only in order. `sums` has their pieces' `_index_sums`."""

    def digests(name: str) -> tuple[int, int]:
        # These are Σ hash and Σ row number × hash, however the rows are cut into pieces.
        pieces = zip(accumulate(lengths.get(name, []), initial=0), sums[name], strict=False)
        ordered = sum(start * plain + weighted for start, (plain, weighted) in pieces)
        return sum(plain for plain, _ in sums[name]) % 2**64, ordered % 2**64

    for first, name in combinations(sums, 2):
        (labels, order), (other_labels, other_order) = digests(first), digests(name)
        if labels == other_labels and order != other_order:
            raise ValueError(REORDERED_INDEX.format(first, name))


def _recut(value: Any, name: str, pieces: Any, lengths: Any, wanted: list[int]) -> list[Any]:
    """Cut y or the weights, now in `pieces` of these `lengths`, to the `wanted` lengths."""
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
    """Add a block's `start` to the row numbers in errors. A start of NaN means it is unknown."""
    try:
        yield
    except (TypeError, ValueError) as error:

        def place(row: re.Match[str]) -> str:
            return f"{row[0]} of a block" if np.isnan(start) else str(int(row[0]) + int(start))

        raise type(error)(re.sub(r"(?<= (?:at|in) row )\d+", place, str(error))) from None


class _Piece(NamedTuple):
    """A worker's rows. Only the shape and the largest magnitude are fetched."""

    data: Block
    shape: Shape
    largest: float
    first: int = 0  # the caller's number of the first row that was given
    origin: Origin | None = None


def _read(
    X: Any, y: Any, weights: Any, first: int, reader: Reader, encoding: Encoding | None
) -> _Piece | None:
    """Read one piece of the input. Return None if every row is dropped."""
    with _counting_from(first):
        # `read` has compared the pandas indexes. Arrays have none, so no block compares them again.
        y = as_floats(y, "y")
        weights = None if weights is None else as_floats(weights, "weights")
        table = as_table(X)
        encoding = encoding or Encoding(table.shape[1], None, {})
        data, origin = reader.read(table, encoding, y, weights, Pool())
        if not len(data.y):
            return None
        return _Piece(data, Shape.of(data.X), origin.check(data.X, Pool()), first, origin)


def _derive(block: Block, call: Callable[[Block], Block]) -> _Piece:
    data = call(block)
    return _Piece(data, Shape.of(data.X), data.X.largest())


def _facts(piece: _Piece | None) -> tuple[Shape, float] | None:
    return (piece.shape, piece.largest) if piece else None


def _placed(piece: _Piece, start: int, compiled: bool) -> Block:
    return piece.data._replace(start=start).on(compiled)


def _given_rows(piece: _Piece) -> slice:
    assert piece.origin
    return slice(piece.first, piece.first + piece.origin.total)


def _kept_values(piece: _Piece, values: Array) -> Array:
    assert piece.origin
    return piece.origin.kept(values)


def _sample(block: Block, share: float, seed: int) -> list[Block]:
    size = int(share * len(block.y)) + 1
    return [sample_of(block, size, seed)] if _count_weighted(block) else []


def _count_weighted(block: Block) -> int:
    return len(block.y) if block.weights is None else int(np.count_nonzero(block.weights))


def _run(call: Callable[..., Any], *first: Any) -> Any:
    return call(*first)


def _add_all(*summaries: Any) -> Any:
    return reduce(add, summaries)


class _BoundFunction:
    """Binds a function's last arguments, and hides them from Dask's search for graphs.

    A `RowState` must stay in Dask's sight. So it leaves a gap, which the call fills.
    """

    def __init__(self, function: Callable[..., Any], args: tuple[Any, ...]) -> None:
        self._function = function
        self._gaps = [k for k, arg in enumerate(args) if isinstance(arg, RowState)]
        self._args = [None if isinstance(arg, RowState) else arg for arg in args]

    def __call__(self, block: Any, *states: Any) -> Any:
        args = list(self._args)
        for k, state in zip(self._gaps, states, strict=True):
            args[k] = state
        return self._function(block, *args)


def _encoding(X: Any, reader: Reader) -> Encoding | None:
    """Find the encoding of a Dask frame. An array has only numbers, and gets None."""
    if reader.missing == "indicator":
        raise ValueError(INDICATOR_NEEDS.format("Dask input"))
    if not hasattr(X, "columns"):
        if reader.listed:
            raise ValueError("A Dask array has no categorical columns: give X as a Dask frame")
        return None
    table = as_table(_example_of(X))
    split = reader.split(table)
    for j in split.factors:
        if not (X.dtypes.iloc[j] == "category" and X[X.columns[j]].cat.known):
            raise ValueError(
                f"A Dask frame needs all levels of X's {column_label(table.names, j)} declared in "
                "its dtype: call the frame's categorize method, or give it a CategoricalDtype"
            )
    return encoding_of(table, split)


def _example_of(X: Any) -> Any:
    """Make up some rows of a frame's dtypes. Dask can't for Arrow's dictionaries, so use text."""
    dictionaries = [name for name, dtype in X.dtypes.items() if str(dtype).startswith("dictionary")]
    text = X._meta.astype(dict.fromkeys(dictionaries, "string"))
    return sys.modules["dask.dataframe"].utils.meta_nonempty(text).reset_index(drop=True)


def read(
    X: Any, y: Any, weights: Any, reader: Reader, fitted: Encoding | None = None
) -> "DaskBlocks":
    """Read the rows on the workers, with the `fitted` encoding or the one that X's dtypes give."""
    named = {"X": X, "y": require_targets(y), "sample_weight": weights}
    encoding = fitted or _encoding(X, reader)
    # Evaluate the lazy inputs once, and fetch only each piece's length and index sums.
    held = dict(zip(named, persisted_together(*named.values()), strict=True))
    pieces = {name: _pieces(value, name) for name, value in held.items() if is_dask(value)}
    lengths = {name: list(map(dask.delayed(_length), p)) for name, p in pieces.items()}
    index_sums = {
        name: list(map(dask.delayed(_index_sums), pieces.get(name, [value])))
        for name, value in named.items()
        if index_of(getattr(value, "_meta", value)) is not None
    }
    lengths, index_sums = dask.compute(lengths, index_sums if len(index_sums) > 1 else {})
    counts = lengths["X"]
    if not sum(counts):
        raise ValueError("X has no rows")
    # Cut y and the weights as X is cut, and then read each piece on its worker.
    targets, row_weights = (
        _recut(named[name], name, pieces.get(name), lengths.get(name), counts)
        for name in ("y", "sample_weight")
    )
    _check_indexes(index_sums, lengths)
    starts = np.cumsum([0, *counts]).tolist()
    call = dask.delayed(partial(_read, reader=reader, encoding=encoding), traverse=False)
    tasks = [
        dask.delayed(_run)(call, pieces["X"][k], targets[k], row_weights[k], starts[k])
        for k in np.flatnonzero(counts)
    ]
    blocks = DaskBlocks(tasks, _Rounds())
    shape = blocks.shape
    encoding = encoding or Encoding(shape.d, None, {})
    if shape.is_sparse and not shape.factors:
        found = blocks.sum(_used_columns)
        if all(used is not None for used in found):
            encoding = replace(encoding, used=np.unique(np.concatenate(found)))
            blocks = blocks.derive(_renumbered, encoding.used)
    blocks.origin = Origin(encoding, sum(counts), sum(counts) - shape.n)
    return blocks


def _used_columns(block: Block) -> list[Any]:
    return [used_columns(block.X)]


def _renumbered(block: Block, used: Array) -> Block:
    return block._replace(X=renumbered(block.X, used, Pool()))


def _shuffles(graph: Any, keys: Any) -> set[str]:
    """Name the shuffles that some keys depend on, and whose rows come in order of arrival.

    Each such shuffle has one barrier task. Rechunking an array has one too, but keeps the order.
    """
    return {
        str(key)
        for key, task in cull(graph, list(flatten(keys)))[0].items()
        if _BARRIER.match(str(key[0] if isinstance(key, tuple) else key))
        and "Rechunk" not in type(getattr(task, "spec", None)).__name__
    }


def persisted_together(*values: Any) -> list[Any]:
    """Persist any collections among these values, whose rows must belong together.

    Each evaluation of a shuffle, as in a merge, may order the rows anew. So all values must come
    from the same one.
    """
    lazy = list(filter(is_dask, values))
    # Dask's tuning merges a file's partitions by how many columns are read. So X and y would be
    # cut differently.
    with dask.config.set({"optimization.tune.active": False}), warnings.catch_warnings():
        # Dask advises against evaluating arrays and frames together, but that pairs their rows.
        warnings.filterwarnings("ignore", "Computing mixed collections")
        plan = collections_to_expr(lazy).optimize()
        graph = dict(plan.__dask_graph__())
        shuffles = [_shuffles(graph, keys) for keys in plan.__dask_keys__()]
        shuffles += [set() for value in values if not (is_dask(value) or _is_constant(value))]
        if any(found != shuffles[0] for found in shuffles):
            raise ValueError(
                "X, y, the weights or the groups come from a merge or a shuffle, and not all from "
                "one evaluation of it, so their rows may be in different orders. First persist the "
                "frame, with frame = frame.persist(), and then take them all from it"
            )
        held = iter(dask.persist(*lazy))
    return [next(held) if is_dask(value) else value for value in values]


def _is_constant(value: Any) -> bool:
    return value is None or np.isscalar(value)


def computed_together(X: Any, y: Any, weights: Any, function: Callable[[Any], Any]) -> Any:
    """Compute `function(X)`, y and the weights into memory, with their rows in the same order."""
    X, y, weights = persisted_together(X, y, weights)
    index = X.index if index_of(getattr(X, "_meta", None)) is not None else index_of(X)
    fitted, index, y, weights = (
        v.compute() if is_dask(v) else v for v in (function(X), index, y, weights)
    )
    check_indexes(X=None if index is None else index.to_series(), y=y, sample_weight=weights)
    return fitted, y, weights


def with_groups(X: Any, y: Any, weights: Any, groups: Any) -> tuple[Any, Any, Any, Any]:
    """Persist the rows, and compute their `groups` into memory in the same order."""
    X, y, weights, groups = persisted_together(X, y, weights, groups)
    groups = groups.compute() if is_dask(groups) else groups
    if is_dask(y) and index_of(groups) is not None:
        check_indexes(y=y.compute(), groups=groups)
    return X, y, weights, groups


class _Rounds:
    """Counts the round trips to the cluster, for some blocks and all those derived from them."""

    count = 1  # `read` has made one, to find the lengths.


class DaskBlocks(Blocks):
    def __init__(self, tasks: list[Any], rounds: _Rounds) -> None:
        """Run tasks of `_read` or of `_derive`, and keep the blocks that have rows."""
        pieces = dask.persist(*tasks, optimize_graph=False)
        facts = dask.compute(*map(dask.delayed(_facts), pieces), optimize_graph=False)
        if not any(facts):
            raise ValueError("Every row has a missing value, so none is left to fit")
        pieces = [piece for piece, found in zip(pieces, facts, strict=True) if found]
        shapes, largest = zip(*filter(None, facts), strict=True)
        lengths, widths, stored, costs, factors = zip(*shapes, strict=True)
        if len(set(widths)) > 1:
            raise ValueError(f"X's blocks have from {min(widths)} to {max(widths)} columns")
        self.shape = Shape(sum(lengths), widths[0], sum(stored), max(costs), factors[0])
        self.compiled = should_compile(self.shape.is_large)
        place = dask.delayed(partial(_placed, compiled=self.compiled))
        placed = map(place, pieces, accumulate(lengths, initial=0))
        self._blocks = dask.persist(*placed, optimize_graph=False)
        self._largest, self._rounds = max(largest), rounds
        self._pieces = pieces
        rounds.count += 1

    @property
    def rounds(self) -> int:  # type: ignore[override]
        return self._rounds.count

    def _tasks(self, function: Callable[..., Any], args: tuple[Any, ...]) -> list[Any]:
        self._rounds.count += 1
        call = dask.delayed(_BoundFunction(function, args), traverse=False)
        states = [arg for arg in args if isinstance(arg, RowState)]
        return [dask.delayed(_run)(call, *own) for own in zip(self._blocks, *states, strict=True)]

    @staticmethod
    def _total(summaries: list[Any]) -> Any:
        while len(summaries) > 1:
            starts = range(0, len(summaries), _SUMMARIES_PER_TASK)
            summaries = [
                dask.delayed(_add_all)(*summaries[k : k + _SUMMARIES_PER_TASK]) for k in starts
            ]
        return summaries[0]

    def sum(self, function: Callable[..., T], *args: Any) -> T:
        return self._total(self._tasks(function, args)).compute(optimize_graph=False)

    def map(self, function: Callable[..., tuple[T, Any]], *args: Any) -> tuple[T, RowState]:
        pairs = self._tasks(function, args)
        total = self._total([pair[0] for pair in pairs])
        total, *states = dask.persist(total, *(pair[1] for pair in pairs), optimize_graph=False)
        return total.compute(optimize_graph=False), RowState(states)

    def derive(self, function: Callable[..., Block], *args: Any) -> "DaskBlocks":
        call = dask.delayed(_BoundFunction(function, args), traverse=False)
        derived = DaskBlocks([dask.delayed(_derive)(b, call) for b in self._blocks], self._rounds)
        derived._pieces, derived.origin = self._pieces, self.origin  # The rows stay the same.
        return derived

    def distribute(self, values: Array) -> RowState:
        spans = dask.compute(*map(dask.delayed(_given_rows), self._pieces), optimize_graph=False)
        tasks = map(dask.delayed(_kept_values), self._pieces, (values[span] for span in spans))
        return RowState(dask.persist(*tasks, optimize_graph=False))

    @cached_property
    def _weighted_rows(self) -> int:
        return self.sum(_count_weighted)

    def sample(self, size: int, seed: int = 0) -> Block:
        return join(self.sum(_sample, size / self._weighted_rows, seed))

    def check(self, largest: float = np.nan) -> float:
        return self._largest


def _apply(function: Callable[[Any], Array], X: Any, start: float) -> Array:
    if not _length(X):
        return np.empty(0)
    with _counting_from(start):
        return function(X)


def map_rows(function: Callable[..., Array], X: Any) -> Any:
    """Apply `function` lazily to each piece of X, for a Dask array of one value a row."""
    pieces, shared = _pieces(X, "X"), dask.delayed(function, traverse=False)
    lengths = [np.nan] * len(pieces) if hasattr(X, "columns") else X.chunks[0]
    parts = [
        da.from_delayed(dask.delayed(_apply)(shared, piece, start), (length,), np.float64)
        for piece, length, start in zip(pieces, lengths, np.cumsum([0, *lengths]), strict=False)
    ]
    return da.concatenate(parts, allow_unknown_chunksizes=True)
