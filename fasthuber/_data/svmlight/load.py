"""The public readers."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import scipy.sparse as sp

from ..._kernels.arrays import Array
from .. import options
from ..pool import Pool
from ..table import MOST_COLUMNS
from .parse import Format, Piece, pieces_of
from .source import check_source

_SPARE = 1.05  # The arrays are made this much larger than the file so far predicts.
# Full arrays grow by at least this factor, so that growing costs little and wastes little.
_GROWTH = 1.25


class _Growing:
    """An array that grows in place, so that it is never held twice."""

    def __init__(self, dtype: Any) -> None:
        self._array, self.size = np.empty(0, dtype), 0

    def extend(self, values: Array, share: float) -> None:
        """With these, it has about that `share` of all that will come, if that is not 0."""
        size = self.size + len(values)
        if size > len(self._array):
            room = int(size * (_SPARE / share if share else _GROWTH))
            if self.size:
                self._array.resize(max(room, int(size * _GROWTH)), refcheck=False)
            else:  # memory that is taken at once comes in large pages, which fill far faster
                self._array = np.empty(room, self._array.dtype)
        self._array[self.size : size], self.size = values, size

    def finished(self) -> Array:
        self._array.resize(self.size, refcheck=False)
        return self._array


class _Rows:
    def __init__(self, form: Format) -> None:
        self._form, self.count = form, 0
        kinds = np.float64, np.int64, np.int64, np.int32, form.dtype
        self._targets, self._queries, self._ends, self._indices, self._values = map(_Growing, kinds)

    def add(self, piece: Piece, start: int, stop: int, share: float) -> None:
        first, last = int(piece.ends[start]), int(piece.ends[stop])
        ends = piece.ends[start + bool(self.count) : stop + 1].astype(np.int64)
        self._ends.extend(ends + (self._values.size - first), 0.0)
        self._targets.extend(piece.targets[start:stop], 0.0)
        self._queries.extend(piece.queries[start : stop * self._form.query_id], 0.0)
        self._indices.extend(piece.indices[first:last], share)
        self._values.extend(piece.values[first:last], share)
        self.count += stop - start

    def result(self, width: int, zero_based: bool) -> tuple[Any, ...]:
        kind = np.int32 if max(self._values.size, self.count) < 2**31 else np.int64
        X = sp.csr_array((self.count, width), dtype=self._form.dtype)
        X.data, X.indptr = self._values.finished(), self._ends.finished().astype(kind, copy=False)
        X.indices = self._indices.finished().astype(kind, copy=False)
        if not zero_based:
            X.indices -= 1
        X.has_canonical_format = True
        y = self._targets.finished()
        return (X, y, self._queries.finished()) if self._form.query_id else (X, y)


def _format(source: Any, n_features: Any, zero_based: Any, dtype: Any, query_id: Any) -> Format:
    check_source(source)
    if n_features is not None and options.count("n_features", n_features) > MOST_COLUMNS:
        raise ValueError(f"n_features is {n_features}; the most allowed is {MOST_COLUMNS}")
    if np.dtype(dtype) not in (np.float32, np.float64):
        raise ValueError(f"dtype must be float32 or float64, got {np.dtype(dtype)}")
    auto = isinstance(zero_based, str) and options.choice("zero_based", zero_based, ["auto"])
    base = None if auto else options.flag("zero_based", zero_based)
    return Format(
        n_features and int(n_features), base, np.dtype(dtype), options.flag("query_id", query_id)
    )


def load_svmlight(
    source: Any,
    *,
    n_features: int | None = None,
    zero_based: bool | str = "auto",
    dtype: Any = np.float64,
    query_id: bool = False,
    n_jobs: int | None = None,
    verbose: bool = False,
) -> tuple[Any, ...]:
    """Read an svmlight (LIBSVM) file. Values are those of Python's `float`, to the bit.

    Parameters
    ----------
    source : path or binary file object
        A path that ends in .gz, .bz2 or .xz is decompressed.
    n_features : int, optional
        The number of columns; by default, as many as the indices need.
    zero_based : bool or "auto"
        Whether indices start at 0. "auto" says so where the index 0 occurs.
    dtype : float64 or float32
        That of X.
    query_id : bool
        Whether to return each line's `qid` too. Every line must then have one.
    n_jobs : int or None
        Threads, as in `FastHuberRegressor`. It never changes the result.
    verbose : bool
        Whether to show a progress bar. It needs the extra `fasthuber[progress]`.

    Returns
    -------
    X : csr_array
        With sorted indices, and no stored zeros.
    y : ndarray
        The targets, as float64.
    qid : ndarray
        Only with `query_id=True`.

    Raises
    ------
    ValueError
        For anything malformed, with the line's number and the word.

    Examples
    --------
    >>> import io
    >>> X, y = load_svmlight(io.BytesIO(b"1.5 1:2 3:-0.25\\n-2 2:1e-3\\n"))
    >>> X.toarray().tolist(), y.tolist()
    ([[2.0, 0.0, -0.25], [0.0, 0.001, 0.0]], [1.5, -2.0])
    """
    form = _format(source, n_features, zero_based, dtype, query_id)
    rows, has_zero, greatest, edge = _Rows(form), False, -1, None
    for piece in pieces_of(source, form, n_jobs, verbose):
        if len(piece.targets):
            rows.add(piece, 0, len(piece.targets), piece.share)
        has_zero = has_zero or piece.least == 0 <= piece.greatest
        greatest = max(greatest, piece.greatest)
        edge = edge or piece.edge
    if edge and has_zero:
        raise edge.error()
    from_zero = has_zero if form.zero_based is None else form.zero_based
    return rows.result(form.n_features or max(greatest + from_zero, 1), from_zero)


def iter_svmlight(
    source: Any,
    *,
    n_features: int,
    zero_based: bool,
    chunk_rows: int = 100_000,
    dtype: Any = np.float64,
    query_id: bool = False,
    n_jobs: int | None = None,
    verbose: bool = False,
) -> Iterator[tuple[Any, ...]]:
    """Read an svmlight file a chunk at a time, as for `partial_fit`.

    It yields what `load_svmlight` returns, and has its arguments. A chunk can't show the file's
    width or where its indices start, so `n_features` and `zero_based` must be given.

    Parameters
    ----------
    chunk_rows : int
        The rows of each chunk but the last.

    Examples
    --------
    >>> import io
    >>> file = io.BytesIO(b"1 1:2\\n2 2:1\\n3 1:5\\n")
    >>> [y.tolist() for X, y in iter_svmlight(file, n_features=2, zero_based=False, chunk_rows=2)]
    [[1.0, 2.0], [3.0]]
    """
    width = options.count("n_features", n_features)
    from_zero = options.flag("zero_based", zero_based)
    form = _format(source, width, from_zero, dtype, query_id)
    size = options.count("chunk_rows", chunk_rows)
    Pool(n_jobs)  # Options are checked now, and not at the first chunk.

    def chunks() -> Iterator[tuple[Any, ...]]:
        rows = _Rows(form)
        for piece in pieces_of(source, form, n_jobs, verbose):
            start = 0
            while start < len(piece.targets):
                stop = min(start + size - rows.count, len(piece.targets))
                rows.add(piece, start, stop, 0.0)
                start = stop
                if rows.count == size:
                    yield rows.result(width, from_zero)
                    rows = _Rows(form)
        if rows.count:
            yield rows.result(width, from_zero)

    return chunks()
