"""Parse svmlight lines: `target [qid:N] index:value ... [# comment]`.

The parser reads untrusted bytes with no bounds checks, and is safe for two reasons:

- The text ends with a line feed and `WORD_BYTES` blanks, and no loop passes a line end without
  testing the length.
- Each row that is written has its own line end and each value its own colon, and the outputs have
  room for as many of those as the text holds.
"""

from typing import NamedTuple

import numpy as np

from ..arrays import Array
from .decimals import WORD_BYTES, digit, read_digits, read_number
from .jit import at, helper, kernel, signed

_FEED, _RETURN, _SPACE, _TAB, _HASH, _COLON, _PLUS, _MINUS = b"\n\r \t#:+-"
_Q, _I, _D = b"qid"
# This is UTF-8's byte order mark. Files that were joined have it on inner lines too.
_MARK = (0xEF, 0xBB, 0xBF)
_MOST_QUERY = 2**63 - 1
# Counts over this many bytes fit in a byte themselves, and so fill the vector lanes.
_RUN_BYTES = 128

# `Parsed.counts` holds the numbers of rows, of values, of values left to Python and of indices that
# don't exceed the one before; the least and greatest index; and the position of a faulty word.
ROWS, VALUES, DEFERRED, UNSORTED, LEAST, GREATEST, FAULT_AT = range(7)
# `parse` returns one of these: `SOUND`, or the kind of the first fault.
SOUND, BAD_PAIR, INDEX_TOO_HIGH, INDEX_TOO_LOW, BAD_QUERY, NO_QUERY = range(6)


class Limits(NamedTuple):
    lowest: int  # the lowest index allowed
    highest: int  # the highest index allowed
    needs_query: bool


class Parsed(NamedTuple):
    """The parser's output. A NaN is a number left to Python, which finds it by its offset."""

    targets: Array
    queries: Array
    ends: Array  # the end of each row's values
    row_offsets: Array  # the position of each target in the text
    indices: Array
    values: Array
    offsets: Array  # the position of each `index:value` in the text
    counts: Array


@kernel
def count_bytes(text: Array, counts: Array) -> None:
    """Count the line ends and the colons. A return followed by a feed is one line end."""
    counts[0] = counts[1] = 0
    for start in range(0, len(text) - WORD_BYTES, _RUN_BYTES):
        lines = colons = np.uint8(0)
        for k in range(min(_RUN_BYTES, len(text) - WORD_BYTES - start)):
            byte, following = text[at(start + k)], text[at(start + k + 1)]
            lines = np.uint8(lines + ((byte == _FEED) | ((byte == _RETURN) & (following != _FEED))))
            colons = np.uint8(colons + (byte == _COLON))
        counts[0] += lines
        counts[1] += colons


@helper
def _is_blank(byte: int) -> bool:
    return (byte == _SPACE) | (byte == _TAB)


@helper
def _ends_row(byte: int) -> bool:
    return (byte == _FEED) | (byte == _RETURN) | (byte == _HASH)


@helper
def _after_blanks(text: Array, i: int) -> int:
    while _is_blank(text[at(i)]):
        i += 1
    return i


@helper
def _number(text: Array, i: int, powers: Array) -> tuple[float, int]:
    """Return the word at `i` as a number, or NaN if it isn't a plain one, and where it ends."""
    number, i = read_number(text, i, powers)
    while text[at(i)] != _SPACE and not (_is_blank(text[at(i)]) | _ends_row(text[at(i)])):
        number, i = np.nan, i + 1
    return number, i


@helper
def _whole(text: Array, i: int, most: int) -> tuple[int, int]:
    """Return the whole number at `i`, or -1 if it exceeds `most`, and where it ends."""
    first, count = read_digits(text, i)
    number, i = signed(first), i + count
    while count == WORD_BYTES and digit(text, i) <= at(9):
        last = signed(digit(text, i))
        # Only a number above 2⁵⁹ could overflow with one more digit, so only it needs the division.
        fits = (number >= 0) & (number <= (most - last) // 10 if number > 1 << 59 else True)
        number, i = number * 10 + last if fits else -1, i + 1
    return number if number <= most else -1, i


@helper
def _query(text: Array, i: int, out: Array, row: int) -> int:
    """Read the number after "qid:" into `out[row]`. Return where it ends, or -1 if it is bad."""
    sign = -1 if text[at(i)] == _MINUS else 1
    start = i + int((sign < 0) | (text[at(i)] == _PLUS))
    query, i = _whole(text, start, _MOST_QUERY)
    out[row] = sign * query
    return i if query >= 0 and i > start and _is_blank(text[at(i)]) | _ends_row(text[at(i)]) else -1


@kernel
def parse(text: Array, limits: Limits, powers: Array, out: Parsed) -> int:
    """Parse `text` into `out`. Return `SOUND`, or the kind of the first fault.

    On a fault, the rows before it and the earlier values of its own row have been written.
    """
    i = rows = stored = deferred = unsorted = 0
    least, greatest = limits.highest, -1
    fault, word_start = SOUND, 0
    while i < len(text) - WORD_BYTES and not fault:
        if text[at(i)] == _MARK[0] and text[at(i + 1)] == _MARK[1] and text[at(i + 2)] == _MARK[2]:
            i += 3
        word_start = i = _after_blanks(text, i)
        if not _ends_row(text[at(i)]):
            # Read the target, and the query if there is one.
            out.row_offsets[rows] = i
            out.targets[rows], i = _number(text, i, powers)
            start = word_start
            i = _after_blanks(text, i)
            previous_index = -1
            if text[at(i)] == _Q and text[at(i + 1)] == _I and text[at(i + 2)] == _D:
                word_start = i
                i = _query(text, i + 4, out.queries, rows) if text[at(i + 3)] == _COLON else -1
                fault = BAD_QUERY if i < 0 else SOUND
            elif limits.needs_query:
                fault, word_start = NO_QUERY, start
            # Read the pairs of an index and a value.
            while not fault:
                word_start = i = _after_blanks(text, i)
                if _ends_row(text[at(i)]):
                    break
                start = i + int(text[at(i)] == _PLUS)
                index, i = _whole(text, start, limits.highest)
                if i == start or text[at(i)] != _COLON:
                    fault = BAD_PAIR
                elif index < limits.lowest:
                    fault = INDEX_TOO_HIGH if index < 0 else INDEX_TOO_LOW
                else:
                    value, i = _number(text, i + 1, powers)
                    place = at(stored)
                    out.indices[place], out.values[place], out.offsets[place] = (
                        index,
                        value,
                        word_start,
                    )
                    stored += 1
                    deferred += int(value != value)  # Only NaN differs from itself.
                    unsorted += int(index <= previous_index)
                    previous_index = index
                    least, greatest = min(least, index), max(greatest, index)
            rows += 1
            out.ends[rows] = stored
        # Skip any comment, up to the line end.
        while not fault and text[at(i)] != _FEED and text[at(i)] != _RETURN:
            i += 1
        i += 1
    counts = out.counts
    counts[ROWS] = rows
    counts[VALUES] = stored
    counts[DEFERRED] = deferred
    counts[UNSORTED] = unsorted
    counts[LEAST], counts[GREATEST], counts[FAULT_AT] = least, greatest, word_start
    return fault
