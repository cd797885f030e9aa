"""Read svmlight (LIBSVM) files, whose lines are `target [qid:N] index:value ...`.

Files are cut into blocks of whole lines, each block is parsed into rows, and the rows are appended
to the arrays of a sparse matrix.
"""

import bz2
import gzip
import lzma
import os
import re
import stat
import tempfile
import zlib
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse as sp

from .._kernels.arrays import Array
from .._kernels.compiled import svmlight as kernels
from .._kernels.compiled.svmlight import WORD_BYTES, Limits, Parsed, powers_of_ten
from . import options
from .design import BLOCK_VALUES
from .options import progress_bar
from .pool import Pool
from .table import MOST_COLUMNS

# Blocks of lines
# ---------------

MOST_LINE = 1 << 28  # A line may have this many bytes, which is room for over ten million values.
_BLOCK_BYTES = 1 << 19  # This much text takes a millisecond to parse, and stays in the cache.
# The parser reads several bytes at once, so each block needs this many blanks after its end.
_PADDING = b" " * WORD_BYTES
_DECOMPRESSORS: dict[str, Callable[..., Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
}


class LongLine(Exception):
    """A line is too long. The exception's argument is how that line starts."""


def files_of(source: Any) -> list[Any]:
    """List the paths or the file object that `source` names. A missing path is refused at once."""
    if hasattr(source, "read"):
        return [source]
    paths = list(source) if isinstance(source, list | tuple) else [source]
    for path in paths:
        if not isinstance(path, str | os.PathLike):
            raise TypeError(
                "source must be a path, a list of paths or a binary file object, "
                f"got {type(path).__name__}"
            )
    files = []
    for path in map(Path, paths):
        if not stat.S_ISDIR(path.stat().st_mode):
            files.append(path)
            continue
        # Spark and Hadoop give these prefixes to their markers and checksums.
        for part in sorted(p for p in path.iterdir() if not p.name.startswith((".", "_"))):
            if part.is_dir():
                raise ValueError(f"{part} is a folder within a folder: give a list of the files")
            files.append(part)
    if not files:
        raise ValueError(f"source has no files: {source!r}")
    return files


def total_bytes(files: list[Any]) -> int | None:
    """Return the files' size on disk, or None if that is unknown."""
    return sum(file.stat().st_size for file in files if isinstance(file, Path)) or None


def _raw_blocks(source: Any) -> Iterator[tuple[bytes, int]]:
    """Yield blocks of decompressed bytes, which may end in the middle of a line.

    Each comes with the number of bytes that have been read, before any decompression.
    """
    with ExitStack() as stack:
        file, compressed = source, None
        damage_errors = [EOFError, zlib.error, lzma.LZMAError]
        if isinstance(source, Path):
            file = stack.enter_context(source.open("rb"))
            decompressor = _DECOMPRESSORS.get(source.suffix.lower())
            if decompressor and file.peek(1):
                compressed, file = file, stack.enter_context(decompressor(file))
                damage_errors.append(OSError)  # gzip and bz2 report bad data in this way.
        done = 0
        while True:
            try:
                block = file.read(_BLOCK_BYTES)
            except tuple(damage_errors) as error:
                raise ValueError(f"The compressed file is truncated or damaged: {error}") from error
            if isinstance(block, str):
                raise TypeError("source is open as text: open it with mode 'rb'")
            if not block:
                return
            done = compressed.tell() if compressed and compressed.seekable() else done + len(block)
            yield block, done


def whole_lines(source: Any) -> Iterator[tuple[bytes, int]]:
    """Yield blocks of whole lines, each ending in a line feed and the parser's padding.

    Each comes with the number of bytes that have been read, before any decompression.
    """
    pending: list[Any] = []  # the parts of a line whose end has not been read yet
    pending_bytes = 0
    for block, done in _raw_blocks(source):
        # `end` follows the block's last line end, and is 0 if it has none. A carriage return at
        # the very end doesn't count, since its line feed may be in the next block.
        end = max(block.rfind(b"\n"), block.rfind(b"\r", 0, len(block) - 1)) + 1
        continued_bytes = len(block)  # at most this much of the block continues the pending line
        if end:
            first_feed = block.find(b"\n")
            continued_bytes = first_feed if first_feed >= 0 else end
        if pending_bytes + continued_bytes > MOST_LINE:
            raise LongLine(bytes(pending[0][:100]))
        if end:
            view = memoryview(block)
            missing_feed = b"\n" if block[end - 1 : end] == b"\r" else b""
            yield b"".join([*pending, view[:end], missing_feed, _PADDING]), done
            pending = [view[end:]] if end < len(block) else []
            pending_bytes = len(block) - end
        else:
            pending.append(block)
            pending_bytes += len(block)
    if pending_bytes:
        yield b"".join([*pending, b"\n", _PADDING]), done


# Parsing
# -------
# A compiled kernel reads the lines. It writes NaN for any number that it can't convert itself, and
# Python's `float` converts those here. A "word" is a run of text between blanks, such as `3:0.25`,
# and an "offset" is a position in a block's text, in bytes.

_WORD = re.compile(rb"[^ \t\r\n#]*")
_NUMBER = re.compile(
    rb"[+-]?(?:(?:\d++\.?\d*+|\.\d++)(?:e[+-]?\d++)?|nan|inf|infinity)", re.IGNORECASE
)
_SHOWN_BYTES = 40  # An error message shows this much of a faulty word.
_REASONS = {
    kernels.BAD_PAIR: "is not of the form index:value",
    kernels.INDEX_TOO_LOW: "has the index 0, but zero_based is False",
    kernels.BAD_QUERY: "is not of the form qid:integer",
    kernels.NO_QUERY: "is followed by no qid, which query_id=True needs",
}


class Format(NamedTuple):
    """The caller's options for reading a file."""

    n_features: int | None
    zero_based: bool | None  # None is "auto": indices start at 0 if the index 0 occurs
    dtype: Any
    query_id: bool

    @property
    def limits(self) -> Limits:
        """The range of indices that the kernel accepts. Under "auto" it allows either start."""
        lowest = 1 if self.zero_based is False else 0
        if self.n_features is None:
            highest = MOST_COLUMNS - 1
        else:
            highest = self.n_features - 1 if self.zero_based else self.n_features
        return Limits(lowest, highest, self.query_id)

    @property
    def too_high(self) -> str:
        """The reason that an error gives for an index above the limit."""
        if self.n_features is None:
            return f"has an index above the limit of {MOST_COLUMNS - 1}"
        return f"has an index that is too high for n_features={self.n_features}"


class Fault(NamedTuple):
    """A malformed word, where it stands, and what is wrong with it."""

    line: int  # counted from 0, in its block or in the file
    word: bytes
    reason: str

    def message(self, earlier_lines: int) -> str:
        word = repr(self.word[:_SHOWN_BYTES]).removeprefix("b")
        if len(self.word) > _SHOWN_BYTES:
            word += "..."
        hint = ""
        if b"\0" in self.word or not self.word.isascii():
            hint = ". The file must be ASCII or UTF-8, and not UTF-16 or an archive"
        return f"line {earlier_lines + self.line + 1}: {word} {self.reason}{hint}"


class Piece(NamedTuple):
    """The rows of one block, as CSR arrays. Indices are sorted, and numbered as in the file."""

    targets: Array
    queries: Array
    ends: Array  # row `i` has the entries from `ends[i]` up to `ends[i + 1]`
    indices: Array
    values: Array
    # The range of the indices includes those of explicit zeros, which are not stored.
    least_index: int
    greatest_index: int  # -1 if the block has no index
    # Under "auto", an index equal to `n_features` is a fault only if some file has an index 0.
    # It is a `Fault` within its block, and then the message that names its file and line.
    fault_if_zero_based: Any
    bytes_read: int  # of its file, before any decompression
    share: float = 0.0  # the share of all files that has been read, or 0 if that is unknown


def _fault(text: bytes, offset: int, reason: str) -> Fault:
    """Describe the word at `offset`. A line may end in a line feed, a carriage return or both."""
    line = (
        text.count(b"\n", 0, offset) + text.count(b"\r", 0, offset) - text.count(b"\r\n", 0, offset)
    )
    return Fault(line, _word(text, offset), reason)


def _word(text: bytes, offset: int) -> bytes:
    return _WORD.match(text, offset).group()  # type: ignore[union-attr]


def _convert_deferred(text: bytes, numbers: Array, offsets: Array, pairs: bool) -> int | None:
    """Fill in the `numbers` that the kernel left as NaN, from the words at their `offsets`.

    With `pairs`, the words are `index:value`. Return the offset of the first word that holds no
    number, or None if all do.
    """
    for k in np.flatnonzero(np.isnan(numbers)).tolist():
        word = _word(text, offsets[k])
        word = word.partition(b":")[2] if pairs else word
        if not _NUMBER.fullmatch(word):
            return int(offsets[k])
        numbers[k] = float(word)
    return None


def _sort(ends: Array, indices: Array) -> tuple[Array, Array]:
    """Return the order that sorts each row by index, and the positions of the entries that repeat
    an earlier index of their row.
    """
    rows = np.repeat(np.arange(len(ends) - 1), np.diff(ends))
    keys = rows << 32 | indices  # These sort by row, and then by index.
    order = np.argsort(keys, kind="stable")
    return order, order[1:][np.diff(keys[order]) == 0]


def _parse(form: Format, block: tuple[bytes, int]) -> tuple[int, Piece | Fault]:
    """Return the block's number of lines, and its rows or else its first fault."""
    text, bytes_read = block

    # The kernel can't allocate. A row needs a line and a value a colon, so count those first.
    view = np.frombuffer(text, np.uint8)
    counts = np.empty(2, np.int64)
    kernels.count_bytes(view, counts)
    lines, colons = counts.tolist()
    out = Parsed(
        targets=np.empty(lines),
        queries=np.empty(lines, np.int64),
        ends=np.zeros(lines + 1, np.int32),
        row_offsets=np.empty(lines, np.int32),
        indices=np.empty(colons, np.int32),
        values=np.empty(colons),
        offsets=np.empty(colons, np.int32),
        counts=np.empty(7, np.int64),
    )
    fault_code = kernels.parse(view, form.limits, powers_of_ten(), out)
    rows, stored, deferred, unsorted, least, greatest, fault_at = out.counts.tolist()
    targets, ends = out.targets[:rows], out.ends[: rows + 1]
    indices, values, offsets = out.indices[:stored], out.values[:stored], out.offsets[:stored]

    # Each kind of fault gives its first offset, or None. The earliest of them is reported.
    bad_target_at = _convert_deferred(text, targets, out.row_offsets, pairs=False)
    bad_value_at = _convert_deferred(text, values, offsets, pairs=True) if deferred else None
    faults = [
        (bad_target_at, "is no target: a line starts with one number"),
        (bad_value_at, "has a value that is no number"),
        (fault_at if fault_code else None, _REASONS.get(fault_code, form.too_high)),
    ]
    fault_if_zero_based = None
    if form.zero_based is None and greatest == form.n_features:
        fault_if_zero_based = _fault(
            text, int(offsets[indices.argmax()]), f"{form.too_high}, as indices start at 0"
        )
    if unsorted:
        order, repeats = _sort(ends, indices)
        faults.append((int(offsets[repeats].min()) if len(repeats) else None, "repeats an index"))
        indices, values = indices[order], values[order]
    if found := [(offset, reason) for offset, reason in faults if offset is not None]:
        return lines, _fault(text, *min(found, key=lambda fault: fault[0]))

    # Zeros are dropped after the cast, since a tiny value may become 0 in float32.
    with np.errstate(over="ignore"):
        values = values.astype(form.dtype, copy=False)
    if not values.all():
        matrix = sp.csr_array((values, indices, ends), shape=(rows, greatest + 1))
        matrix.eliminate_zeros()
        values, indices, ends = matrix.data, matrix.indices, matrix.indptr
    queries = out.queries[:rows]
    return lines, Piece(
        targets, queries, ends, indices, values, least, greatest, fault_if_zero_based, bytes_read
    )


def _pieces_of_file(file: Any, form: Format, pool: Pool) -> Iterator[Piece]:
    """Yield the rows of each block, in the file's order. Raise `ValueError` at the first fault."""
    earlier_lines, name = 0, f"{file}: " if isinstance(file, Path) else ""
    try:
        for lines, piece in pool.stream(partial(_parse, form), whole_lines(file)):
            if isinstance(piece, Fault):
                raise ValueError(piece.message(earlier_lines))
            fault = piece.fault_if_zero_based
            yield piece._replace(fault_if_zero_based=fault and name + fault.message(earlier_lines))
            earlier_lines += lines
    except LongLine as error:
        reason = f"starts a line that is longer than the limit of {MOST_LINE:,} bytes"
        raise ValueError(name + Fault(earlier_lines, error.args[0], reason).message(0)) from None
    except ValueError as error:
        raise ValueError(name + str(error)) from None


def pieces_of(
    files: list[Any], form: Format, n_jobs: int | None, verbose: Any
) -> Generator[Piece, None, None]:
    """Yield the rows of all files in turn. Raise `ValueError` at the end if none has any."""
    total, done, rows = total_bytes(files), 0, 0
    with Pool(n_jobs) as pool, progress_bar(verbose, total=total, unit="B", unit_scale=True) as bar:
        for file in files:
            start = done
            for piece in _pieces_of_file(file, form, pool):
                bar.update(start + piece.bytes_read - done)
                done, rows = start + piece.bytes_read, rows + len(piece.targets)
                yield piece._replace(share=min(done / total, 1.0) if total else 0.0)
    if not rows:
        what = "The file is empty: it has" if len(files) == 1 else "All files are empty: they have"
        raise ValueError(f"{what} no rows" + (", only blanks and comments" if done else ""))


# Growing arrays
# --------------
# An array of unknown length grows in memory or in a file.

# An array gets this multiple of the length that the files so far predict, so that a slightly
# denser remainder still fits.
_SPARE = 1.05
# Full arrays grow by at least this factor, so that growing costs little and wastes little.
_GROWTH = 1.25


class Growing:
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

    def finished(self, dtype: Any = None, less: int = 0) -> Array:
        """Release the unused room, and return the array as `dtype`, with `less` subtracted."""
        self._array.resize(self.size, refcheck=False)
        if less:
            self._array -= less
        return self._array.astype(dtype or self._array.dtype, copy=False)


class GrowingFile:
    """The same in a .npy file. It is written and not mapped, so a full disk raises `OSError`."""

    def __init__(self, dtype: Any, path: Path, files: ExitStack) -> None:
        self._dtype, self._path, self._files = np.dtype(dtype), path, files
        self._file = files.enter_context(path.open("w+b"))
        self.size = 0
        self._write_header()

    def _write_header(self) -> None:
        """NumPy pads a header so that its length doesn't depend on that of the array."""
        header = {"descr": self._dtype.str, "fortran_order": False, "shape": (self.size,)}
        self._file.seek(0)
        np.lib.format.write_array_header_1_0(self._file, header)

    def extend(self, values: Array, share: float) -> None:
        self._file.write(np.ascontiguousarray(values, self._dtype).data)
        self.size += len(values)

    def finished(self, dtype: Any = None, less: int = 0) -> None:
        """Complete and close the file."""
        self._write_header()  # This leaves the file at its first value.
        if less or (dtype and dtype != self._dtype):
            new = GrowingFile(dtype or self._dtype, self._path.with_suffix(".new"), self._files)
            while block := self._file.read(BLOCK_VALUES * self._dtype.itemsize):
                new.extend(np.frombuffer(block, self._dtype) - less, 0.0)
            self._file.close()
            new.finished()
            new._path.replace(self._path)
        else:
            self._file.flush()
            os.fsync(self._file.fileno())
            self._file.close()


@contextmanager
def new_files_in(folder: Path, names: list[str]) -> Iterator[Path]:
    """Yield a hidden folder, whose files `names` move to `folder` once all are whole.

    A failure or Ctrl-C leaves none of them. The last name moves last, so even a killed process
    leaves no set that looks complete.
    """
    if taken := [name for name in names if os.path.lexists(folder / name)]:
        raise ValueError(
            f"memmap's folder {folder} already holds {taken[0]}: open those arrays with "
            "numpy.load, or give another folder"
        )
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".unfinished-", dir=folder) as hidden:
        yield Path(hidden)
        with ExitStack() as undo:
            for name in names:
                if Path(hidden, name).exists():
                    undo.callback((folder / name).unlink, missing_ok=True)
                    Path(hidden, name).replace(folder / name)
            undo.pop_all()


# The public readers
# ------------------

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
