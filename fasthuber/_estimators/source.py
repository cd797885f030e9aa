"""Rows to fit, from memory, a file or a cluster."""

from typing import Any, NamedTuple

from .._data.arrays import is_dask
from .._data.blocks import Blocks, LocalBlocks
from .._data.inputs import Origin
from .._data.pool import Pool
from .._data.reader import Reader


class Source(NamedTuple):
    blocks: Blocks
    origin: Origin
    dropped: int  # rows with missing values


def open_source(X: Any, y: Any, weights: Any, reader: Reader, pool: Pool) -> Source:
    if is_dask(X):
        from .._data import cluster

        blocks, encoding, dropped = cluster.read(X, y, weights, reader)
        return Source(blocks, Origin(encoding), dropped)
    rows = reader.learn(X, y, weights, pool)
    return Source(LocalBlocks(rows.data, pool, rows.origin), rows.origin, rows.dropped)
