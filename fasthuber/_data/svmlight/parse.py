"""Parse blocks of svmlight lines into rows, in parallel, and report the file's first fault.

A compiled kernel reads the lines. It writes NaN for any number that it can't convert itself, and
Python's `float` converts those here. A "word" is a run of text between blanks, such as `3:0.25`,
and an "offset" is a position in a block's text, in bytes.
"""

import re
from collections.abc import Generator, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse as sp

from ..._kernels.arrays import Array
from ..._kernels.compiled import svmlight as kernels
from ..._kernels.compiled.decimals import powers_of_ten
from ..._kernels.compiled.svmlight import Limits, Parsed
from ..pool import Pool
from ..progress import progress_bar
from ..table import MOST_COLUMNS
from .source import MOST_LINE, LongLine, total_bytes, whole_lines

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
