"""Parse the text of svmlight files."""

from functools import cache
from typing import NamedTuple

import numpy as np

from ..arrays import Array
from .intrinsics import bits_float, leading_zeros, load_word, multiply_high, trailing_zeros
from .jit import helper, kernel, signed, uint

# Numbers
# -------
# The method is that of Lemire (2021), Number Parsing at a Gigabyte per Second.
#
# Up to 19 digits are multiplied by the leading 128 bits of a power of ten. That product is a
# little low, by a known margin. It rounds as the true value does unless it lies within that margin
# of half-way between two floats; such numbers, and those that aren't normal floats, are left to
# Python.

_LEAST, _GREATEST = -327, 308  # Only the powers of ten in this range can give a normal float.
_FULL = 10**18  # Digits that have reached this value leave no room for another in 64 bits.
# Dropping the digits past the 19th lowers the product's upper word by less than 2⁶⁴/10¹⁸, or 18.4.
_DROPPED_MARGIN = 20
_LONGEST_EXPONENT = 10**6  # No line has enough digits to make up for a larger exponent.
_ZERO, _POINT, _PLUS, _MINUS, _E = b"0.+-e"
_LOWER_CASE = 32  # Setting this bit turns an ASCII capital into its small letter.
UNKNOWN = np.nan  # This result means that Python must convert the number.
# Text is read this many bytes at a time, so it needs as much padding after its last line.
WORD_BYTES = 8
_TENS = np.array([10**k for k in range(20)], np.uint64)
# Below this, the digits are exact as a float, and one division gives the result. That holds up to
# 2⁵³, but numbers of 16 digits would then make the branch unpredictable.
_SHORT = 10**10
_EXACT_TENS = np.array([float(10**k) for k in range(23)])
_BYTES = 0x0101010101010101  # Multiplying a byte by this repeats it through a 64-bit word.


@cache
def powers_of_ten() -> Array:
    """Tabulate each power of ten: its leading 128 bits, rounded down, and a binary exponent.

    The exponent is stored with 2 · 1023 added, which keeps it positive.
    """
    table = np.empty((_GREATEST - _LEAST + 1, 3), np.uint64)
    for k, power in enumerate(range(_LEAST, _GREATEST + 1)):
        shift = 2048  # This many extra bits leave more than 128 even for the least power.
        scaled = 10**power << shift if power >= 0 else (1 << shift) // 10**-power
        leading = scaled >> scaled.bit_length() - 128
        exponent = scaled.bit_length() - 1 - shift
        table[k] = leading >> 64, leading & (2**64 - 1), exponent + 2 * 1023
    return table


@helper
def digit(text: Array, i: int) -> np.uint64:
    """Return the value of the digit at `i`. It is above 9 for any other byte."""
    return uint(text[uint(i)]) - uint(_ZERO)


@helper
def read_digits(text: Array, i: int) -> tuple[np.uint64, int]:
    """Return the value and the count of up to `WORD_BYTES` digits at `i`, without a branch."""
    # Each digit's byte becomes its value, and `others` has the top bit set in every other byte.
    word = load_word(text, i) ^ uint(_ZERO * _BYTES)
    others = ((word + uint((128 - 10) * _BYTES)) | word) & uint(128 * _BYTES)
    count = trailing_zeros(others) >> uint(3)
    # Shift out the bytes after the digits, in two halves, since a shift by 64 bits is undefined.
    unused = uint(32) - uint(4) * count
    word = word << unused << unused
    # Merge neighbouring digits into pairs, the pairs into fours, and those into one number.
    word = (word * uint(10) + (word >> uint(8))) & uint(0x00FF00FF00FF00FF)
    word = (word * uint(100) + (word >> uint(16))) & uint(0x0000FFFF0000FFFF)
    return (word * uint(10_000) + (word >> uint(32))) & uint(0xFFFFFFFF), signed(count)


@helper
def _append(text: Array, i: int, digits: np.uint64) -> tuple[np.uint64, int, int]:
    """Append the run of digits at `i` to the number `digits`, for as long as they fit in 64 bits.

    Return that number, where the appended digits end, and where the whole run ends.
    """
    count = WORD_BYTES
    while count == WORD_BYTES:
        more, count = read_digits(text, i)
        if digits >= _TENS[uint(19 - count)]:
            break
        digits, i = digits * _TENS[uint(count)] + more, i + count
    else:  # The run has ended, and all of it fitted.
        return digits, i, i
    while digit(text, i) <= uint(9) and digits < uint(_FULL):
        digits, i = digits * uint(10) + digit(text, i), i + 1
    end = i
    while digit(text, end) <= uint(9):
        end += 1
    return digits, i, end


@helper
def _nearest(digits: np.uint64, power: int, dropped: bool, powers: Array) -> float:
    """Return the float nearest to `digits · 10**power`, or `UNKNOWN`.

    `dropped` says that the text had further digits, which did not fit into `digits`.
    """
    if digits < uint(_SHORT) and uint(-power) < uint(len(_EXACT_TENS)):
        return signed(digits) / _EXACT_TENS[uint(-power)]  # one rounding (Clinger, 1990)
    if digits == uint(0):
        return 0.0
    if not _LEAST <= power <= _GREATEST:
        return UNKNOWN
    # `high` and `low` are the leading two words of the normalised digits times the power of ten.
    zeros, row = leading_zeros(digits), uint(power - _LEAST)
    digits <<= zeros
    carried = multiply_high(digits, powers[row, 1])
    low = digits * powers[row, 0] + carried
    high = multiply_high(digits, powers[row, 0]) + uint(low < carried)
    spare = uint(10) + (high >> uint(63))  # bits below the float's 53
    half = uint(1) << (spare - uint(1))
    rest = high & (half + half - uint(1))
    # Give up if the product's error could carry it across half-way, or if it may be an exact tie.
    margin = uint(_DROPPED_MARGIN) if dropped else uint(low >= ~uint(1))
    if half - rest <= margin and (rest != half or low == uint(0)):
        return UNKNOWN
    exponent = np.int64(powers[row, 2]) - 1023 + 53 + np.int64(spare) - np.int64(zeros)
    if not 0 < exponent < 2046:
        return UNKNOWN
    mantissa = np.int64((high >> spare) + uint(rest >= half))  # its leading 1 adds to the exponent
    return bits_float(((exponent - 1) << 52) + mantissa)


@helper
def read_number(text: Array, i: int, powers: Array) -> tuple[float, int]:
    """Return the number at `i`, or `UNKNOWN`, and where it ends."""
    negative = text[uint(i)] == _MINUS
    i += int(negative | (text[uint(i)] == _PLUS))
    start = i
    digits, kept_end = digit(text, i), i + 1
    if digits <= uint(9) < digit(text, kept_end):  # Most have one digit before the point.
        i = kept_end
    else:
        digits, kept_end, i = _append(text, i, uint(0))
    # Each digit dropped before the point raises the power, and each one kept after it lowers it.
    power, dropped = i - kept_end, i > kept_end
    if text[uint(i)] == _POINT:
        point, start = i + 1, start + 1
        digits, kept_end, i = _append(text, point, digits)
        power, dropped = power - (kept_end - point), dropped | (i > kept_end)
    if i == start:  # There was no digit on either side of the point.
        return UNKNOWN, i
    if text[uint(i)] | _LOWER_CASE == _E:
        sign = -1 if text[uint(i + 1)] == _MINUS else 1
        i += 1 + int((sign < 0) | (text[uint(i + 1)] == _PLUS))
        start, exponent = i, 0
        while digit(text, i) <= uint(9) and exponent < _LONGEST_EXPONENT:
            exponent, i = exponent * 10 + signed(digit(text, i)), i + 1
        if i == start or exponent >= _LONGEST_EXPONENT:
            return UNKNOWN, i
        power += sign * exponent
    magnitude = _nearest(digits, power, dropped, powers)
    return -magnitude if negative else magnitude, i


# Lines
# -----
# Parse svmlight lines: `target [qid:N] index:value ... [# comment]`.
#
# The parser reads untrusted bytes with no bounds checks, and is safe for two reasons:
#
# - The text ends with a line feed and `WORD_BYTES` blanks, and no loop passes a line end without
#   testing the length.
# - Each row that is written has its own line end and each value its own colon, and the outputs have
#   room for as many of those as the text holds.

_FEED, _RETURN, _SPACE, _TAB, _HASH, _COLON = b"\n\r \t#:"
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
            byte, following = text[uint(start + k)], text[uint(start + k + 1)]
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
    while _is_blank(text[uint(i)]):
        i += 1
    return i


@helper
def _number(text: Array, i: int, powers: Array) -> tuple[float, int]:
    """Return the word at `i` as a number, or NaN if it isn't a plain one, and where it ends."""
    number, i = read_number(text, i, powers)
    while text[uint(i)] != _SPACE and not (_is_blank(text[uint(i)]) | _ends_row(text[uint(i)])):
        number, i = np.nan, i + 1
    return number, i


@helper
def _whole(text: Array, i: int, most: int) -> tuple[int, int]:
    """Return the whole number at `i`, or -1 if it exceeds `most`, and where it ends."""
    first, count = read_digits(text, i)
    number, i = signed(first), i + count
    while count == WORD_BYTES and digit(text, i) <= uint(9):
        last = signed(digit(text, i))
        # Only a number above 2⁵⁹ could overflow with one more digit, so only it needs the division.
        fits = (number >= 0) & (number <= (most - last) // 10 if number > 1 << 59 else True)
        number, i = number * 10 + last if fits else -1, i + 1
    return number if number <= most else -1, i


@helper
def _query(text: Array, i: int, out: Array, row: int) -> int:
    """Read the number after "qid:" into `out[row]`. Return where it ends, or -1 if it is bad."""
    sign = -1 if text[uint(i)] == _MINUS else 1
    start = i + int((sign < 0) | (text[uint(i)] == _PLUS))
    query, i = _whole(text, start, _MOST_QUERY)
    out[row] = sign * query
    return (
        i
        if query >= 0 and i > start and _is_blank(text[uint(i)]) | _ends_row(text[uint(i)])
        else -1
    )


@kernel
def parse(text: Array, limits: Limits, powers: Array, out: Parsed) -> int:
    """Parse `text` into `out`. Return `SOUND`, or the kind of the first fault.

    On a fault, the rows before it and the earlier values of its own row have been written.
    """
    i = rows = stored = deferred = unsorted = 0
    least, greatest = limits.highest, -1
    fault, word_start = SOUND, 0
    while i < len(text) - WORD_BYTES and not fault:
        if (
            text[uint(i)] == _MARK[0]
            and text[uint(i + 1)] == _MARK[1]
            and text[uint(i + 2)] == _MARK[2]
        ):
            i += 3
        word_start = i = _after_blanks(text, i)
        if not _ends_row(text[uint(i)]):
            # Read the target, and the query if there is one.
            out.row_offsets[rows] = i
            out.targets[rows], i = _number(text, i, powers)
            start = word_start
            i = _after_blanks(text, i)
            previous_index = -1
            if text[uint(i)] == _Q and text[uint(i + 1)] == _I and text[uint(i + 2)] == _D:
                word_start = i
                i = _query(text, i + 4, out.queries, rows) if text[uint(i + 3)] == _COLON else -1
                fault = BAD_QUERY if i < 0 else SOUND
            elif limits.needs_query:
                fault, word_start = NO_QUERY, start
            # Read the pairs of an index and a value.
            while not fault:
                word_start = i = _after_blanks(text, i)
                if _ends_row(text[uint(i)]):
                    break
                start = i + int(text[uint(i)] == _PLUS)
                index, i = _whole(text, start, limits.highest)
                if i == start or text[uint(i)] != _COLON:
                    fault = BAD_PAIR
                elif index < limits.lowest:
                    fault = INDEX_TOO_HIGH if index < 0 else INDEX_TOO_LOW
                else:
                    value, i = _number(text, i + 1, powers)
                    place = uint(stored)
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
        while not fault and text[uint(i)] != _FEED and text[uint(i)] != _RETURN:
            i += 1
        i += 1
    counts = out.counts
    counts[ROWS] = rows
    counts[VALUES] = stored
    counts[DEFERRED] = deferred
    counts[UNSORTED] = unsorted
    counts[LEAST], counts[GREATEST], counts[FAULT_AT] = least, greatest, word_start
    return fault
