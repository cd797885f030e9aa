"""Read svmlight (LIBSVM) files into a CSR matrix and targets, whole or a chunk at a time."""

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

import numpy as np
import scipy.sparse as sp

from ..._kernels.arrays import Array
from .. import options
from ..pool import Pool
from ..table import MOST_COLUMNS
from .growing import Growing, GrowingFile, new_files_in
from .parse import Format, Piece, pieces_of
from .source import files_of

_FILES = [f"{name}.npy" for name in ("data", "indices", "indptr", "y", "qid", "shape")]


class _Rows:
    """The rows that have been read so far, as the growing arrays of a CSR matrix."""

    def __init__(self, form: Format, new_array: Callable[[Any, str], Any] | None = None) -> None:
        """`new_array` takes a dtype and a name. By default the arrays are in memory."""
        dtypes = {"data": form.dtype, "indices": np.int32, "indptr": np.int64, "y": np.float64}
        dtypes |= {"qid": np.int64} if form.query_id else {}
        self._arrays = {
            name: new_array(dtype, name) if new_array else Growing(dtype)
            for name, dtype in dtypes.items()
        }
        self._arrays["indptr"].extend(np.zeros(1, np.int64), 0.0)
        self.count = 0

    def add(self, piece: Piece, start: int, stop: int, share: float) -> None:
        """Append a piece's rows from `start` up to `stop`.

        `share` is the fraction of the files that has then been read, or 0 if that is unknown.
        """
        arrays = self._arrays
        first, last = int(piece.ends[start]), int(piece.ends[stop])
        ends = piece.ends[start + 1 : stop + 1].astype(np.int64)
        arrays["indptr"].extend(ends + (arrays["data"].size - first), 0.0)
        arrays["y"].extend(piece.targets[start:stop], 0.0)
        if "qid" in arrays:
            arrays["qid"].extend(piece.queries[start:stop], 0.0)
        arrays["indices"].extend(piece.indices[first:last], share)
        arrays["data"].extend(piece.values[first:last], share)
        self.count += stop - start

    def finished(self, zero_based: bool) -> dict[str, Array]:
        # SciPy needs one type for both, and would otherwise copy them.
        index_type = np.int32 if max(self._arrays["data"].size, self.count) < 2**31 else np.int64
        changes = {"indices": (index_type, int(not zero_based)), "indptr": (index_type, 0)}
        return {name: a.finished(*changes.get(name, ())) for name, a in self._arrays.items()}


def _result(arrays: dict[str, Array], width: int) -> tuple[Any, ...]:
    """Return `(X, y)`, or `(X, y, qid)` if the query ids were asked for."""
    # The arrays are assigned to an empty matrix, so that SciPy neither checks nor copies them.
    X = sp.csr_array((len(arrays["y"]), width), dtype=arrays["data"].dtype)
    X.data, X.indices, X.indptr = arrays["data"], arrays["indices"], arrays["indptr"]
    X.has_canonical_format = True
    return (X, arrays["y"], arrays["qid"]) if "qid" in arrays else (X, arrays["y"])


def _read_all(pieces: Iterator[Piece], rows: _Rows, form: Format) -> tuple[int, bool]:
    """Add all rows. Return the width and whether indices start at 0, which only all files show."""
    has_index_zero, greatest_index, fault_if_zero_based = False, -1, None
    for piece in pieces:
        if len(piece.targets):
            rows.add(piece, 0, len(piece.targets), piece.share)
        has_index_zero |= piece.greatest_index >= 0 and piece.least_index == 0
        greatest_index = max(greatest_index, piece.greatest_index)
        fault_if_zero_based = fault_if_zero_based or piece.fault_if_zero_based
    if fault_if_zero_based and has_index_zero:
        raise ValueError(fault_if_zero_based)
    from_zero = has_index_zero if form.zero_based is None else form.zero_based
    if form.n_features is None:
        return max(greatest_index + from_zero, 1), from_zero
    if form.zero_based is None and not has_index_zero and 0 < greatest_index < form.n_features:
        raise ValueError(
            f"The file has neither the index 0 nor {form.n_features}, so it doesn't show where its "
            "indices start: give zero_based=True or False, as for the training file"
        )
    return form.n_features, from_zero


def _format(n_features: Any, zero_based: Any, dtype: Any, query_id: Any) -> Format:
    """Check the arguments that both readers share."""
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
    memmap: Any = None,
    n_features: int | None = None,
    zero_based: bool | str = "auto",
    dtype: Any = np.float64,
    query_id: bool = False,
    n_jobs: int | None = None,
    verbose: bool = False,
) -> tuple[Any, ...]:
    """Read svmlight (LIBSVM) files. Values are those of Python's `float`, to the bit.

    Parameters
    ----------
    source : path, list of paths or binary file object
        A path that ends in .gz, .bz2 or .xz is decompressed. A folder gives its files in the order
        of their names, without those that start with "." or "_". Some files may be empty.
    memmap : path, optional
        A folder, to which the arrays are written as .npy files in bounded memory. The result maps
        them. A folder that already holds such files is refused, and a failed load leaves none.
    n_features : int, optional
        The number of columns; by default, as many as the indices need.
    zero_based : bool or "auto"
        Whether indices start at 0. With "auto", they do if the index 0 occurs. With `n_features`
        too, either 0 or `n_features` must occur.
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
        For anything malformed, with the file, the line's number and the word.

    Examples
    --------
    >>> import io
    >>> X, y = load_svmlight(io.BytesIO(b"1.5 1:2 3:-0.25\\n-2 2:1e-3\\n"))
    >>> X.toarray().tolist(), y.tolist()
    ([[2.0, 0.0, -0.25], [0.0, 0.001, 0.0]], [1.5, -2.0])
    """
    form = _format(n_features, zero_based, dtype, query_id)
    pieces = pieces_of(files_of(source), form, n_jobs, verbose)
    if memmap is None:
        rows = _Rows(form)
        width, from_zero = _read_all(pieces, rows, form)
        return _result(rows.finished(from_zero), width)
    if not isinstance(memmap, str | os.PathLike):
        raise TypeError(f"memmap must be the path of a folder, got {memmap!r}")
    with new_files_in(Path(memmap), _FILES) as hidden, ExitStack() as files:
        rows = _Rows(form, lambda dtype, name: GrowingFile(dtype, hidden / f"{name}.npy", files))
        width, from_zero = _read_all(files.enter_context(closing(pieces)), rows, form)
        names = list(rows.finished(from_zero))
        np.save(hidden / "shape.npy", [rows.count, width])
    return _result({name: np.load(Path(memmap, f"{name}.npy"), "r") for name in names}, width)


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
    """Read svmlight files a chunk at a time, as for `partial_fit`.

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
    form = _format(width, from_zero, dtype, query_id)
    files, size = files_of(source), options.count("chunk_rows", chunk_rows)
    Pool(n_jobs)  # Options are checked now, and not at the first chunk.

    def chunks() -> Iterator[tuple[Any, ...]]:
        rows = _Rows(form)
        for piece in pieces_of(files, form, n_jobs, verbose):
            start = 0
            while start < len(piece.targets):
                stop = min(start + size - rows.count, len(piece.targets))
                rows.add(piece, start, stop, 0.0)
                start = stop
                if rows.count == size:
                    yield _result(rows.finished(from_zero), width)
                    rows = _Rows(form)
        if rows.count:
            yield _result(rows.finished(from_zero), width)

    return chunks()
