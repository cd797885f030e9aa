"""Blocks of lines as rows, or as the first fault among them."""

import re
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse as sp

from ..._kernels.arrays import Array
from ..._kernels.compiled import svmlight as kernels
from ..._kernels.compiled.decimals import powers_of_ten
from ..._kernels.compiled.svmlight import Limits, Parsed
from ..pool import Pool
from ..table import MOST_COLUMNS
from .source import MOST_LINE, LongLine, whole_lines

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
    n_features: int | None
    zero_based: bool | None  # None until an index of 0 occurs
    dtype: Any
    query_id: bool

    @property
    def limits(self) -> Limits:
        highest = (
            MOST_COLUMNS - 1 if self.n_features is None else self.n_features - bool(self.zero_based)
        )
        return Limits(int(self.zero_based is False), highest, self.query_id)

    @property
    def too_high(self) -> str:
        if self.n_features is None:
            return f"has an index above the limit of {MOST_COLUMNS - 1}"
        return f"has an index that is too high for n_features={self.n_features}"


class Fault(NamedTuple):
    line: int  # counted from 0, in its block or in the file
    word: bytes
    reason: str

    def error(self, earlier_lines: int = 0) -> ValueError:
        word = repr(self.word[:_SHOWN_BYTES])[1:] + "..." * (len(self.word) > _SHOWN_BYTES)
        binary = b"\0" in self.word or not self.word.isascii()
        hint = ". The file must be ASCII or UTF-8, and not UTF-16 or an archive" * binary
        return ValueError(f"line {earlier_lines + self.line + 1}: {word} {self.reason}{hint}")


class Piece(NamedTuple):
    """Rows with sorted indices, as the file numbers them."""

    targets: Array
    queries: Array
    ends: Array
    indices: Array
    values: Array
    least: int  # index, with explicit zeros counted
    greatest: int
    edge: Fault | None  # the first index that is too high only if they turn out to start at 0
    share: float  # the share of the file so far, or 0 if that is unknown


def _fault(text: bytes, offset: int, reason: str) -> Fault:
    line = (
        text.count(b"\n", 0, offset) + text.count(b"\r", 0, offset) - text.count(b"\r\n", 0, offset)
    )
    return Fault(line, _word(text, offset), reason)


def _word(text: bytes, offset: int) -> bytes:
    return _WORD.match(text, offset).group()  # type: ignore[union-attr]


def _finish(text: bytes, numbers: Array, offsets: Array, pairs: bool) -> int | None:
    """Convert what the kernel left. Returns the offset of the first word that is no number."""
    for k in np.flatnonzero(np.isnan(numbers)).tolist():
        word = _word(text, offsets[k])
        word = word.partition(b":")[2] if pairs else word
        if not _NUMBER.fullmatch(word):
            return int(offsets[k])
        numbers[k] = float(word)
    return None


def _sort(ends: Array, indices: Array) -> tuple[Array, Array]:
    """The order that sorts each row, and the later of each two places with one index."""
    rows = np.repeat(np.arange(len(ends) - 1), np.diff(ends))
    keys = rows << 32 | indices
    order = np.argsort(keys, kind="stable")
    return order, order[1:][np.diff(keys[order]) == 0]


def _parse(form: Format, block: tuple[bytes, float]) -> tuple[int, Piece | Fault]:
    """The block's number of lines, and its rows."""
    text, share = block
    view, sizes = np.frombuffer(text, np.uint8), np.empty(2, np.int64)
    kernels.count_bytes(view, sizes)
    lines, colons = sizes.tolist()
    by_row = (
        np.empty(lines),
        np.empty(lines, np.int64),
        np.zeros(lines + 1, np.int32),
        np.empty(lines, np.int32),
    )
    by_value = np.empty(colons, np.int32), np.empty(colons), np.empty(colons, np.int32)
    out = Parsed(*by_row, *by_value, np.empty(7, np.int64))
    code = kernels.parse(view, form.limits, powers_of_ten(), out)
    rows, stored, deferred, unsorted, least, greatest, fault_at = out.counts.tolist()
    targets, ends = out.targets[:rows], out.ends[: rows + 1]
    indices, values, offsets = (array[:stored] for array in by_value)

    faults = [
        (
            _finish(text, targets, out.row_offsets, False),
            "is no target: a line starts with one number",
        ),
        (
            _finish(text, values, offsets, True) if deferred else None,
            "has a value that is no number",
        ),
        (fault_at if code else None, _REASONS.get(code, form.too_high)),
    ]
    edge = None
    if form.zero_based is None and greatest == form.n_features:
        edge = _fault(
            text, int(offsets[indices.argmax()]), f"{form.too_high}, as indices start at 0"
        )
    if unsorted:
        order, repeats = _sort(ends, indices)
        faults.append((int(offsets[repeats].min()) if len(repeats) else None, "repeats an index"))
        indices, values = indices[order], values[order]
    if found := [(offset, reason) for offset, reason in faults if offset is not None]:
        return lines, _fault(text, *min(found, key=lambda fault: fault[0]))

    with np.errstate(over="ignore"):
        values = values.astype(form.dtype, copy=False)
    if not values.all():
        matrix = sp.csr_array((values, indices, ends), shape=(rows, greatest + 1))
        matrix.eliminate_zeros()
        values, indices, ends = matrix.data, matrix.indices, matrix.indptr
    return lines, Piece(
        targets, out.queries[:rows], ends, indices, values, least, greatest, edge, share
    )


def pieces_of(source: Any, form: Format, n_jobs: int | None, verbose: Any) -> Iterator[Piece]:
    """Yield parsed pieces in the file's order. It raises at the first fault, and if there are no
    rows.
    """
    line = rows = 0
    with Pool(n_jobs) as pool:
        try:
            for lines, piece in pool.stream(partial(_parse, form), whole_lines(source, verbose)):
                if isinstance(piece, Fault):
                    raise piece.error(line)
                yield piece._replace(
                    edge=piece.edge and piece.edge._replace(line=line + piece.edge.line)
                )
                line, rows = line + lines, rows + len(piece.targets)
        except LongLine as error:
            reason = f"starts a line that is longer than the limit of {MOST_LINE:,} bytes"
            raise Fault(line, error.args[0], reason).error() from None
    if not rows:
        raise ValueError(
            "The file is empty: it has no rows" + ", only blanks and comments" * bool(line)
        )
