"""Read the rows to fit or to summarise into blocks, from memory, a memory map or Dask."""

from typing import Any, NamedTuple

from .._data.arrays import is_dask
from .._data.blocks import Blocks, LocalBlocks
from .._data.encoding import Encoding
from .._data.inputs import Origin, require_targets
from .._data.pool import Pool
from .._data.reader import Reader, Rows


class Source(NamedTuple):
    blocks: Blocks
    origin: Origin  # the caller's columns, and row numbers unless X is Dask's, for messages
    dropped: int  # the number of rows left out for a missing value
    total: int  # the number of rows that were given
    missing: str = "raise"  # the estimator's option for missing values

    @classmethod
    def of(cls, rows: Rows, pool: Pool, missing: str) -> "Source":
        blocks = LocalBlocks(rows.data, pool, rows.origin)
        return cls(blocks, rows.origin, rows.dropped, rows.total, missing)


def open_source(
    X: Any, y: Any, weights: Any, reader: Reader, pool: Pool, fitted: Encoding | None = None
) -> Source:
    """Read X, which is a `Table` or a Dask collection, with its targets and weights.

    Categorical columns get the levels of the `fitted` encoding, or without one, those found in X.
    """
    if is_dask(X):
        from .._data import cluster

        blocks, encoding, dropped = cluster.read(X, y, weights, reader, fitted)
        return Source(blocks, Origin(encoding), dropped, blocks.shape.n + dropped, reader.missing)
    if fitted:
        rows = reader.read(X, fitted, require_targets(y), weights, pool)
        rows.require_some()
    else:  # `learn` makes the same two checks itself.
        rows = reader.learn(X, y, weights, pool)
    return Source.of(rows.compact(pool), pool, reader.missing)
