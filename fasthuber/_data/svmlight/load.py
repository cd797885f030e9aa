"""Read an svmlight (LIBSVM) file into a CSR matrix and targets, whole or a chunk at a time.

The file is parsed in pieces, which are appended to arrays that grow in place.
"""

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

# An array gets this multiple of the length that the file so far predicts, so that a slightly
# denser remainder still fits.
_SPARE = 1.05
# Full arrays grow by at least this factor, so that growing costs little and wastes little.
_GROWTH = 1.25


class _Growing:
    """An array that grows in place, so that it is never held twice."""

    def __init__(self, dtype: Any) -> None:
        self._array = np.empty(0, dtype)
        self.size = 0  # the number of entries in use

    def extend(self, values: Array, share: float) -> None:
        """Append `values`. `share` estimates the fraction of the final length that the array then
        has, and is 0 if that is unknown.
        """
        size = self.size + len(values)
        if size > len(self._array):
            room = int(size * (_SPARE / share if share else _GROWTH))
            if self.size:
                self._array.resize(max(room, int(size * _GROWTH)), refcheck=False)
            else:  # Memory that is taken at once comes in large pages, which fill far faster.
                self._array = np.empty(room, self._array.dtype)
        self._array[self.size : size] = values
        self.size = size

    def finished(self) -> Array:
        """Release the unused room, and return the array."""
        self._array.resize(self.size, refcheck=False)
        return self._array


class _Rows:
    """The rows that have been read so far, as the growing arrays of a CSR matrix."""

    def __init__(self, form: Format) -> None:
        self._form = form
        self.count = 0
        self._targets = _Growing(np.float64)
        self._queries = _Growing(np.int64)
        self._ends = _Growing(np.int64)  # CSR's `indptr`
        self._indices = _Growing(np.int32)
        self._values = _Growing(form.dtype)

    def add(self, piece: Piece, start: int, stop: int, share: float) -> None:
        """Append a piece's rows from `start` up to `stop`.

        `share` is the fraction of the file that has then been read, or 0 if that is unknown.
        """
        first, last = int(piece.ends[start]), int(piece.ends[stop])
        # After the first rows, the place where these start is already stored as the last end.
        first_end = start + 1 if self.count else start
        ends = piece.ends[first_end : stop + 1].astype(np.int64)
        self._ends.extend(ends + (self._values.size - first), 0.0)
        self._targets.extend(piece.targets[start:stop], 0.0)
        if self._form.query_id:
            self._queries.extend(piece.queries[start:stop], 0.0)
        self._indices.extend(piece.indices[first:last], share)
        self._values.extend(piece.values[first:last], share)
        self.count += stop - start

    def result(self, width: int, zero_based: bool) -> tuple[Any, ...]:
        """Return `(X, y)`, or `(X, y, qid)` if the query ids were asked for."""
        index_type = np.int32 if max(self._values.size, self.count) < 2**31 else np.int64
        # The arrays are assigned to an empty matrix, so that SciPy neither checks nor copies them.
        X = sp.csr_array((self.count, width), dtype=self._form.dtype)
        X.data = self._values.finished()
        X.indptr = self._ends.finished().astype(index_type, copy=False)
        X.indices = self._indices.finished().astype(index_type, copy=False)
        if not zero_based:
            X.indices -= 1
        X.has_canonical_format = True
        y = self._targets.finished()
        return (X, y, self._queries.finished()) if self._form.query_id else (X, y)


def _format(source: Any, n_features: Any, zero_based: Any, dtype: Any, query_id: Any) -> Format:
    """Check the arguments that both readers share."""
    check_source(source)
    if n_features is not None and options.count("n_features", n_features) > MOST_COLUMNS:
        raise ValueError(f"n_features is {n_features}; the most allowed is {MOST_COLUMNS}")
    if np.dtype(dtype) not in (np.float32, np.float64):
        raise ValueError(f"dtype must be float32 or float64, got {np.dtype(dtype)}")
    if isinstance(zero_based, str):
        options.choice("zero_based", zero_based, ["auto"])
        from_zero = None
    else:
        from_zero = options.flag("zero_based", zero_based)
    width = None if n_features is None else int(n_features)
    return Format(width, from_zero, np.dtype(dtype), options.flag("query_id", query_id))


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
        Whether indices start at 0. With "auto", they do if the index 0 occurs in the file.
    dtype : float64 or float32
        The type of X's values.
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
    rows = _Rows(form)
    has_index_zero = False
    greatest_index = -1
    fault_if_zero_based = None
    for piece in pieces_of(source, form, n_jobs, verbose):
        if len(piece.targets):
            rows.add(piece, 0, len(piece.targets), piece.share)
        if piece.greatest_index >= 0 and piece.least_index == 0:
            has_index_zero = True
        greatest_index = max(greatest_index, piece.greatest_index)
        if fault_if_zero_based is None:
            fault_if_zero_based = piece.fault_if_zero_based

    # Only the whole file shows where its indices start, and how many columns it has.
    if fault_if_zero_based is not None and has_index_zero:
        raise fault_if_zero_based.error()
    from_zero = has_index_zero if form.zero_based is None else form.zero_based
    needed_columns = greatest_index + 1 if from_zero else greatest_index
    width = max(needed_columns, 1) if form.n_features is None else form.n_features
    return rows.result(width, from_zero)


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
